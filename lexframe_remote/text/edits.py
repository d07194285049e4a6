"""Edits to the model's forward pass, and the contrast of two tokens.

Every edit takes one layer or several, and a position may be a name such as ``At("Paris")``.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ..errors import InputError
from ..support.records import storable
from ..support.selection import PATCH_PARTS, WRITE_PARTS, Indices, one_of
from .places import At

Positions: TypeAlias = Indices | At | Sequence[int | At]


@storable
@dataclass(frozen=True)
class Contrast:
    """A target: the logit of ``token`` minus that of ``against``."""

    token: Any
    against: Any


@storable
@dataclass(frozen=True)
class Ablate:
    """Remove a write: the whole "layer"'s, the "attention"'s, the "mlp"'s or some heads'.

    The write is subtracted after the layer, as attribution does. With ``propagate`` it is
    zeroed where it is made, so the layer's MLP sees the change. With ``mean``, it becomes the mean
    write of those prompts at the same ``position``, or for "all" over all of their tokens.

    With ``sources``, attention loses only what it read at those positions, and its other weights
    stay as they are. The MLP sees that, as it does in the ledger, unless ``propagate`` is off.
    """

    layer: Indices
    part: str = "layer"
    _: KW_ONLY
    position: Positions = -1
    head: int | Sequence[int] | None = None
    propagate: bool | None = None
    mean: Sequence[Any] | None = field(default=None, repr=False)
    sources: Positions | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        one_of(self.part, WRITE_PARTS, "part")
        if self.propagate is None:
            object.__setattr__(self, "propagate", self.sources is not None)
        if self.sources is not None and (self.part != "attention" or self.mean is not None):
            raise InputError(
                'Sources are what attention reads. Give the part "attention", and no mean.'
            )
        _require_attention_for_head(self)
        if self.mean is not None:
            is_list = isinstance(self.mean, Iterable) and not isinstance(self.mean, str)
            object.__setattr__(self, "mean", tuple(self.mean) if is_list else ())
            if not self.mean:
                raise InputError("A mean is over a list of prompts. Give at least one, in a list.")


@storable
@dataclass(frozen=True, eq=False)
class Patch:
    """Put the "state" or a write of the prompt ``source`` in place of this prompt's.

    ``source_position`` is ``position`` unless given. The layer's MLP sees a patched attention
    write, unless ``propagate`` is off.
    """

    layer: Indices
    source: Any
    _: KW_ONLY
    part: str = "state"
    position: Positions = -1
    source_position: Positions | None = None
    head: int | Sequence[int] | None = None
    propagate: bool = True

    def __post_init__(self) -> None:
        one_of(self.part, PATCH_PARTS, "part")
        _require_attention_for_head(self)


class VectorEdit:
    """Its fields between the layer and the position are arrays, and are shown by their norms."""

    layer: Indices
    position: Positions

    def __post_init__(self) -> None:
        for name in self._arrays():
            object.__setattr__(self, name, as_vectors(getattr(self, name)))

    def __repr__(self) -> str:
        norms = ", ".join(
            f"{name}=<norm {np.linalg.norm(getattr(self, name)):.6g}>" for name in self._arrays()
        )
        return f"{type(self).__name__}(layer={self.layer}, {norms}, position={self.position!r})"

    def _arrays(self) -> list[str]:
        return [name for name in vars(self) if name not in ("layer", "position")]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Add(VectorEdit):
    """Add a vector to the state after a layer: [d], or one for each layer."""

    layer: Indices
    vector: Any
    _: KW_ONLY
    position: Positions = -1


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Remove(VectorEdit):
    """The state loses its part in a span: of [d], [vector, d] or [layer, vector, d]."""

    layer: Indices
    vectors: Any
    _: KW_ONLY
    position: Positions = -1


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Swap(VectorEdit):
    """The state's coordinates along two vectors change places. Each is [d], or one for each layer.

    They are held at the unedited pass's values, swapped, since live swaps would undo each other.
    """

    layer: Indices
    first: Any
    second: Any
    _: KW_ONLY
    position: Positions = -1


Declared: TypeAlias = Ablate | Patch | Add | Remove | Swap
Edit: TypeAlias = Declared | Callable[[Any], Any]


def as_vectors(vectors: Any) -> np.ndarray:
    """A read-only float32 copy of an array, a tensor or a list of them."""

    def from_tensor(item: Any) -> Any:
        return item.detach().cpu().float().numpy() if hasattr(item, "detach") else item

    try:
        items = list(map(from_tensor, vectors)) if isinstance(vectors, list | tuple) else vectors
        array = np.array(from_tensor(items), dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError("A vector must hold numbers. Give an array or a tensor.") from None
    if not np.isfinite(array).all():
        raise InputError("A vector holds NaN or infinity. Give finite numbers.")
    array.flags.writeable = False
    return array


def listed_edits(edits: Any) -> list[Edit]:
    edits = list(edits) if isinstance(edits, Iterable) else [] if edits is None else [edits]
    for edit in edits:
        if isinstance(edit, type) or not (isinstance(edit, Declared) or callable(edit)):
            raise InputError(
                f"{edit!r} is no edit. Give an Ablate, Patch, Add, Remove or Swap, or a function."
            )
    return list(edits)


def describe_edit(edit: Edit) -> str:
    if isinstance(edit, Ablate) and edit.mean is not None:
        return f"{edit!r} to the mean of {len(edit.mean)} prompts"
    if isinstance(edit, Ablate) and edit.sources is not None:
        return f"{edit!r} of what it read at {edit.sources!r}"
    if isinstance(edit, Declared):
        return repr(edit)
    return f"function {getattr(edit, '__qualname__', type(edit).__name__)}"


def _require_attention_for_head(edit: Ablate | Patch) -> None:
    if edit.head is not None and edit.part != "attention":
        raise InputError(f"A head is part of the attention, not the {edit.part}. Give that part.")
