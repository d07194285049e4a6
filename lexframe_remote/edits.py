"""Edits to the model's forward pass, and the contrast of two tokens.

Every edit takes one layer or several, and a position may be a name such as ``At("Paris")``.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from .errors import InputError
from .support.components import component, listed_names
from .support.records import storable
from .support.selection import (
    PATCH_PARTS,
    WRITE_PARTS,
    Indices,
    finite_number,
    list_iterators,
    listed,
    one_of,
    plain,
    whole_number,
)
from .text.positions import Positions
from .text.prompts import Array, PromptLike
from .text.targets import Tracked

VectorsLike: TypeAlias = Array | Sequence[float] | Sequence["VectorsLike"]
# Its draws must fit float32.
LARGEST_DEVIATION = 1e37
BY_PROMPT = (
    r"(, source=).*(?=, part=)",
    r"(, sources=).*(?=, position=)",
    r"(, position=).*(?=, (head|seed)=)",
    r"^(Keep\().*(?=\))",
    r"(>, position=).*(?=\)$)",
    r"( of what it read at ).*",
)


@storable
@dataclass(frozen=True)
class Contrast:
    """A target: the logit of ``token`` minus that of ``against``."""

    token: Tracked | Sequence[Tracked]
    against: Tracked | Sequence[Tracked]

    def __post_init__(self) -> None:
        list_iterators(self, "token", "against")


TargetLike: TypeAlias = Tracked | Contrast


@storable
@dataclass(frozen=True)
class Ablate:
    """Remove a write: the whole "layer"'s, the "attention"'s, the "mlp"'s or some heads'.

    The write is subtracted after the layer, as attribution does. With ``propagate`` it is
    zeroed where it is made, as by a hook, so the layer's MLP sees the change.

    With ``mean``, it becomes the mean write of those prompts: each position's own if ``pool`` is
    False, and one over all their tokens if it is True. Left unsaid, only "all" pools.

    With ``sources``, attention loses only what it read at those positions, and its other weights
    stay as they are. The MLP sees that, as it does in the ledger, unless ``propagate`` is off.

    A ``neuron``'s activation is set where it is made. In place of a layer and a part, a name such
    as "9.9" or "9.mlp.1234" will do.
    """

    layer: Indices
    part: str = "layer"
    _: KW_ONLY
    position: Positions = -1
    head: int | Sequence[int] | None = None
    propagate: bool | None = None
    mean: Sequence[PromptLike] | None = field(default=None, repr=False)
    sources: Positions | None = field(default=None, repr=False)
    pool: bool | None = field(default=None, repr=False)
    neuron: int | Sequence[int] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position", "head", "sources", "neuron")
        _spell_out(self, "layer")
        one_of(self.part, WRITE_PARTS, "part")
        if self.propagate is None:
            object.__setattr__(self, "propagate", self.sources is not None)
        if self.sources is not None and (self.part != "attention" or self.mean is not None):
            raise InputError(
                'Sources are what attention reads. Give the part "attention", and no mean.'
            )
        _require_their_parts(self)
        if self.pool is not None and self.mean is None:
            raise InputError("pool says how a mean is made. Give mean= too.")
        _list_the_mean(self)


@storable
@dataclass(frozen=True, eq=False)
class Patch:
    """Put the "state" or a write of the prompt ``source`` in place of this prompt's.

    ``source_position`` is ``position`` unless given. The layer's MLP sees a patched attention
    write, unless ``propagate`` is off. Without a ``source``, it takes that of its prompt.
    """

    layer: Indices
    source: PromptLike | None = None
    _: KW_ONLY
    part: str = "state"
    position: Positions = -1
    source_position: Positions | None = None
    head: int | Sequence[int] | None = None
    propagate: bool = True
    neuron: int | Sequence[int] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position", "source_position", "head", "neuron")
        _spell_out(self, "state")
        one_of(self.part, PATCH_PARTS, "part")
        _require_their_parts(self)


@storable
@dataclass(frozen=True, eq=False)
class Keep:
    """Keep a circuit: every other head is replaced, at every position, where it is made.

    ``heads`` maps names such as "9.9" to the positions at which each is kept, or lists those that
    are kept everywhere. The others get that position's mean over the prompts ``mean``, or else
    their output on the ``source``, by default the prompt's own. MLPs stay, and respond.
    """

    heads: Mapping[str, Positions] | Sequence[str]
    _: KW_ONLY
    mean: Sequence[PromptLike] | None = field(default=None, repr=False)
    source: PromptLike | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        names = [component(name, "head").name for name in listed_names(self.heads)]
        if isinstance(self.heads, Mapping):
            places = [
                listed(at, "positions") if isinstance(at, Iterator) else at
                for at in self.heads.values()
            ]
            object.__setattr__(self, "heads", dict(zip(names, places, strict=True)))
        else:
            object.__setattr__(self, "heads", tuple(names))
        if self.mean is not None and self.source is not None:
            raise InputError("Keep has both a mean and a source. Give one.")
        _list_the_mean(self)

    def positions_by_head(self) -> dict[str, Positions]:
        if isinstance(self.heads, Mapping):
            return dict(self.heads)
        return dict.fromkeys(self.heads, "all")


@storable
@dataclass(frozen=True)
class Mask:
    """Attention knock-out: the scores from ``position`` to ``sources`` are minus infinity.

    The other weights are renormalised. Under "all" or "generated", a position that would be left
    with nothing to read is not masked.
    """

    layer: Indices
    sources: Positions
    _: KW_ONLY
    position: Positions = -1
    head: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "sources", "position", "head")
        if _is_a_name(self.layer) and self.head is None:
            named = component(self.layer, "head", "attention")
            vars(self).update(layer=named.layer, head=named.number)


@storable
@dataclass(frozen=True)
class Noise:
    """Add Gaussian noise with the standard deviation ``std`` to the state after a layer.

    The draw depends on the seed, the layer and the position alone.
    """

    layer: Indices
    std: float
    _: KW_ONLY
    position: Positions = -1
    seed: int = 0

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position")
        std = finite_number(self.std, "The standard deviation", 0, LARGEST_DEVIATION)
        vars(self).update(std=std, seed=whole_number(self.seed, "seed", 0))


class VectorEdit:
    """Its fields between the layer and the position are arrays.

    Each is shown by its norm and a short hash, which tells a vector from its opposite.
    """

    layer: Indices
    position: Positions
    label: str | None = None

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position")
        for name in self._arrays():
            object.__setattr__(self, name, as_vectors(getattr(self, name)))

    def __repr__(self) -> str:
        arrays = ", ".join(f"{name}=<{self._about(name)}>" for name in self._arrays())
        return f"{type(self).__name__}(layer={self.layer}, {arrays}, position={self.position!r})"

    def _about(self, name: str) -> str:
        array = getattr(self, name)
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:6]
        size = f"norm {np.linalg.norm(array):.6g}, hash {digest}"
        return f"{self.label}; {size}" if self.label else size

    def _arrays(self) -> list[str]:
        return [name for name in vars(self) if name not in ("layer", "position")]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Add(VectorEdit):
    """Add a vector to the state after a layer: [d], or one for each layer.

    ``by_position`` is in its place one for each position: [position, d] or [layer, position, d].
    Tables and files show its ``label``.
    """

    layer: Indices
    vector: Any = None
    _: KW_ONLY
    position: Positions = -1
    by_position: Any = None
    label: str | None = None

    def __post_init__(self) -> None:
        if (self.vector is None) == (self.by_position is None):
            raise InputError("Add takes a vector, or else by_position=. Give one of the two.")
        super().__post_init__()

    def _arrays(self) -> list[str]:
        return ["vector" if self.by_position is None else "by_position"]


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


Declared: TypeAlias = Ablate | Patch | Keep | Mask | Noise | Add | Remove | Swap
Edit: TypeAlias = Declared | Callable[[Any], Any]


def as_vectors(vectors: Any) -> np.ndarray:
    """A read-only float32 copy of an array, a tensor or a list of them."""

    def from_tensor(item: Any) -> Any:
        return item.detach().cpu().float().numpy() if hasattr(item, "detach") else item

    try:
        items = list(map(from_tensor, vectors)) if isinstance(vectors, list | tuple) else vectors
        with np.errstate(over="ignore"):
            array = np.array(from_tensor(items), dtype=np.float32)
    except OverflowError:
        array = np.array(np.inf)
    except (TypeError, ValueError):
        raise InputError("A vector must hold numbers. Give an array or a tensor.") from None
    if not np.isfinite(array).all():
        raise InputError("A vector holds NaN or infinity. Give finite numbers.")
    array.flags.writeable = False
    return array


def listed_edits(edits: Any) -> list[Edit]:
    edits = (
        listed(edits, "edits") if isinstance(edits, Iterable) else [] if edits is None else [edits]
    )
    for edit in edits:
        if isinstance(edit, type) or not (isinstance(edit, Declared) or callable(edit)):
            raise InputError(
                f"{edit!r} is no edit. Give an Ablate, Patch, Keep, Mask, Noise, Add, Remove or "
                "Swap, or a function."
            )
    return list(edits)


def lacks_source(edit: Edit) -> bool:
    takes_one = isinstance(edit, Patch) or (isinstance(edit, Keep) and edit.mean is None)
    return takes_one and getattr(edit, "source", None) is None


def with_source(edits: list[Edit], source: PromptLike | None) -> list[Edit]:
    """Those that have no source of their own take their prompt's."""
    if source is None and (edit := next(filter(lacks_source, edits), None)):
        other = "mean=" if isinstance(edit, Keep) else "its own"
        raise InputError(
            f"This {type(edit).__name__} takes from the prompt's source, and there is none. Give "
            f"the Prompt a source, or the edit {other}."
        )
    return [
        replace(edit, source=source)
        if isinstance(edit, Patch | Keep) and lacks_source(edit)
        else edit
        for edit in edits
    ]


def positions_named(edit: Edit) -> list[Positions]:
    if isinstance(edit, Keep):
        return list(edit.positions_by_head().values())
    return [getattr(edit, "position", -1), getattr(edit, "sources", None) or -1]


def describe_edit(edit: Edit) -> str:
    if isinstance(edit, Ablate | Patch) and edit.neuron is not None:
        return f"{describe_edit(replace(edit, neuron=None))}, of the neurons {plain(edit.neuron)}"
    if isinstance(edit, Keep):
        others = (
            "as on the source" if edit.mean is None else f"at the mean of {len(edit.mean)} prompts"
        )
        return f"{edit!r}, with the other heads {others}"
    if isinstance(edit, Ablate) and edit.mean is not None:
        how = {None: "", True: ", pooled over their tokens", False: ", at each position"}
        pool = None if edit.pool is None else bool(edit.pool)
        return f"{edit!r} to the mean of {len(edit.mean)} prompts{how[pool]}"
    if isinstance(edit, Ablate) and edit.sources is not None:
        return f"{edit!r} of what it read at {edit.sources!r}"
    if isinstance(edit, Declared):
        return repr(edit)
    return f"function {getattr(edit, '__qualname__', type(edit).__name__)}"


def without_places(description: str) -> str:
    """An edit's description, less its positions and source, which may differ by prompt."""
    if description.startswith("function "):
        return description
    for pattern in BY_PROMPT:
        description = re.sub(pattern, r"\1<each prompt's own>", description, count=1, flags=re.S)
    return description


def _is_a_name(layer: object) -> bool:
    return isinstance(layer, float) or (isinstance(layer, str) and "." in layer)


def _spell_out(edit: Ablate | Patch, default_part: str) -> None:
    """A component's name stands for its layer, its part and its head or neuron."""
    if not _is_a_name(edit.layer):
        return
    named = component(edit.layer, "head", "attention", "mlp", "neuron")
    part = "mlp" if named.kind in ("mlp", "neuron") else "attention"
    if edit.part not in (default_part, part) or edit.head is not None or edit.neuron is not None:
        raise InputError(f"{named.name!r} names its part already. Give it alone, or give a layer.")
    unit = "neuron" if part == "mlp" else "head"
    vars(edit).update({"layer": named.layer, "part": part, unit: named.number})


def _list_the_mean(edit: Ablate | Keep) -> None:
    if edit.mean is not None:
        is_list = isinstance(edit.mean, Iterable) and not isinstance(edit.mean, str)
        object.__setattr__(edit, "mean", tuple(edit.mean) if is_list else ())
        if not edit.mean:
            raise InputError("A mean is over a list of prompts. Give at least one, in a list.")


def _require_their_parts(edit: Ablate | Patch) -> None:
    if edit.neuron is not None and edit.part != "mlp":
        raise InputError(f"A neuron is part of the mlp, not the {edit.part}. Give that part.")
    if edit.head is not None and edit.part != "attention":
        raise InputError(f"A head is part of the attention, not the {edit.part}. Give that part.")
