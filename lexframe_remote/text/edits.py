"""Edits to the model's forward pass, and the contrast of two tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from ..errors import InputError
from ..support.records import storable
from ..support.selection import PATCH_PARTS, WRITE_PARTS, Indices, one_of
from .tokens import Token


@dataclass(frozen=True)
class Contrast:
    """A target: the logit of ``token`` minus that of ``against``."""

    token: Token
    against: Token


@storable
@dataclass(frozen=True)
class Ablate:
    """Remove a write: the whole "layer"'s, the "attention"'s, the "mlp"'s or one head's.

    The write is subtracted after the layer, as attribution does. With ``propagate`` it is
    zeroed where it is made, so the layer's MLP sees the change.
    """

    layer: int
    part: str = "layer"
    _: KW_ONLY
    position: Indices = -1
    head: int | None = None
    propagate: bool = False

    def __post_init__(self) -> None:
        one_of(self.part, WRITE_PARTS, "part")
        _require_attention_for_head(self)


@storable
@dataclass(frozen=True, eq=False)
class Patch:
    """Put the "state" or a write of the prompt ``source`` in place of this prompt's.

    ``source_position`` is ``position`` unless given. The layer's MLP sees a patched attention
    write, unless ``propagate`` is off.
    """

    layer: int
    source: Any
    _: KW_ONLY
    part: str = "state"
    position: Indices = -1
    source_position: Indices | None = None
    head: int | None = None
    propagate: bool = True

    def __post_init__(self) -> None:
        one_of(self.part, PATCH_PARTS, "part")
        _require_attention_for_head(self)


@storable
@dataclass(frozen=True, eq=False)
class Add:
    """Add a vector to the state after a layer."""

    layer: int
    vector: Any
    _: KW_ONLY
    position: Indices = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "vector", as_vectors(self.vector))

    def __repr__(self) -> str:
        norm = np.linalg.norm(self.vector)
        return f"Add(layer={self.layer}, vector=<norm {norm:.6g}>, position={self.position!r})"


Edit: TypeAlias = Ablate | Patch | Add | Callable[[Any], Any]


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
        if isinstance(edit, type) or not (isinstance(edit, Ablate | Patch | Add) or callable(edit)):
            raise InputError(f"{edit!r} is no edit. Give an Ablate, a Patch, an Add or a function.")
    return list(edits)


def describe_edit(edit: Edit) -> str:
    if isinstance(edit, Ablate | Patch | Add):
        return repr(edit)
    return f"function {getattr(edit, '__qualname__', type(edit).__name__)}"


def _require_attention_for_head(edit: Ablate | Patch) -> None:
    if edit.head is not None and edit.part != "attention":
        raise InputError(f"A head is part of the attention, not the {edit.part}. Give that part.")
