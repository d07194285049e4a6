"""Edits that move the residual stream after a layer, along vectors."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np

from ..engine.edits.steps import AddVector, Project, Step
from ..errors import InputError
from ..support.records import storable
from ..support.selection import Indices, finite_number, list_iterators, whole_number
from ..text.positions import Positions
from ..text.prompts import Array
from .base import Declared
from .extent import Extent, Span

VectorsLike: TypeAlias = Array | Sequence[float] | Sequence["VectorsLike"]
# Its draws must fit float32.
LARGEST_DEVIATION = 1e37
# Of the largest singular value: a direction below this is rounding, not part of a span.
SMALLEST_DIRECTION = 1e-5


@storable
@dataclass(frozen=True)
class Noise(Declared):
    """Add Gaussian noise to the state after a layer, as causal tracing does to the embedding.

    Args:
        layer: One layer or several. Layer 0 is the embedding.
        std: The standard deviation.
        position: Where it acts.
        seed: The draw depends on the seed, the layer and the position alone.
    """

    layer: Indices
    std: float
    _: KW_ONLY
    position: Positions = -1
    seed: int = 0

    BY_PROMPT = ("position", "seed")

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position")
        std = finite_number(self.std, "The standard deviation", 0, LARGEST_DEVIATION)
        vars(self).update(std=std, seed=whole_number(self.seed, "seed", 0))

    def steps(self, extent: Extent) -> list[Step]:
        span = extent.span(self.position)
        span = Span(span.listed(max(extent.length, (span.onward or 0) + 1)))
        steps: list[Step] = []
        for layer in extent.layers(self.layer):
            randoms = (np.random.default_rng([self.seed, layer, t]) for t in span.positions)
            draws = np.stack(
                [each.standard_normal(extent.model.width, np.float32) for each in randoms]
            )
            steps.append(AddVector(span.at(layer), extent.model.tensor(self.std * draws)))
        return steps

    def experiment(self, step: Step) -> dict[str, Any]:
        found = super().experiment(step)
        del found["value"]
        return found | {"name": f"noise {self.std}"}


class VectorEdit(Declared):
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
        return self.text()

    def shown(self) -> dict[str, str]:
        arrays = {name: f"<{self._about(name)}>" for name in self._arrays()}
        return {"layer": str(self.layer), **arrays, "position": repr(self.position)}

    def _about(self, name: str) -> str:
        about = about_array(getattr(self, name))
        return f"{self.label}; {about}" if self.label else about

    def _arrays(self) -> list[str]:
        return [name for name in vars(self) if name not in ("layer", "position")]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Add(VectorEdit):
    """Add a steering vector to the state after a layer.

    Args:
        layer: One layer or several.
        vector: [d], or one for each layer.
        position: Where it acts. While generating, -1 stays at the prompt's last token, and
            "generated" goes on from there to every new one.
        by_position: In place of a vector, one for each position: [position, d] or
            [layer, position, d].
        label: What tables and files call it.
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

    def steps(self, extent: Extent) -> list[Step]:
        span = extent.span(self.position)
        layers = extent.layers(self.layer)
        width = extent.model.width
        if self.by_position is None:
            vectors = _for_each_layer(self.vector, 1, len(layers), width)
        else:
            span = self._with_vectors(span, extent)
            if self.by_position.shape[-2:-1] != (len(span.positions),):
                raise InputError(
                    f"by_position has shape {self.by_position.shape}, and the edit acts at "
                    f"{len(span.positions)} positions. Give [{len(span.positions)}, {width}]."
                )
            vectors = _for_each_layer(self.by_position, 2, len(layers), width)
        return [
            AddVector(span.at(layer), extent.model.tensor(vector))
            for layer, vector in zip(layers, vectors, strict=True)
        ]

    def _with_vectors(self, span: Span, extent: Extent) -> Span:
        """The positions of ``by_position``, in its order."""
        count = self.by_position.shape[-2] if self.by_position.ndim > 1 else 0
        if extent.runs_past_prompt(self.position):
            in_prompt = [t for t in span.listed(len(extent.prompt)) if t < len(extent.prompt)]
            if count == len(in_prompt) < len(span.listed(extent.generated_on or extent.length)):
                return extent.within_prompt(self.position, "Add")
        if span.onward is None:
            return span
        stop = extent.length
        if extent.generated_on is not None:  # it may have ended before its vectors did
            stop = max(extent.generated_on, span.onward + count - len(span.positions))
        return Span([*span.positions, *range(span.onward, stop)])

    def _arrays(self) -> list[str]:
        return ["vector" if self.by_position is None else "by_position"]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Remove(VectorEdit):
    """Directional ablation: the state after a layer loses its projection on some vectors' span.

    Args:
        layer: One layer or several.
        vectors: [d], [vector, d] or [layer, vector, d].
        position: Where it acts.
    """

    layer: Indices
    vectors: Any
    _: KW_ONLY
    position: Positions = -1

    def steps(self, extent: Extent) -> list[Step]:
        layers = extent.layers(self.layer)
        bases = _for_each_layer(np.atleast_2d(self.vectors), 2, len(layers), extent.model.width)
        return _projections(extent, self.position, layers, bases, swaps=False)


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Swap(VectorEdit):
    """Exchange two concepts: the state gets as much of each vector as it had of the other.

    With x = a first + b second + the rest, it becomes b first + a second + the rest. a and b are
    those of the unedited pass, since over several layers live swaps would undo each other.

    Args:
        layer: One layer or several.
        first: [d], or one for each layer.
        second: Likewise.
        position: Where it acts.
    """

    layer: Indices
    first: Any
    second: Any
    _: KW_ONLY
    position: Positions = -1

    def steps(self, extent: Extent) -> list[Step]:
        layers = extent.layers(self.layer)
        width = extent.model.width
        pair = [_for_each_layer(each, 1, len(layers), width) for each in (self.first, self.second)]
        return _projections(extent, self.position, layers, np.stack(pair, axis=1), swaps=True)


def about_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(array.tobytes()).hexdigest()[:6]
    return f"norm {np.linalg.norm(array):.6g}, hash {digest}"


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


def _for_each_layer(vectors: np.ndarray, axes: int, count: int, width: int) -> np.ndarray:
    fits_layers = vectors.ndim <= axes or vectors.shape[:-axes] == (count,)
    if vectors.shape[-1:] != (width,) or not vectors.size or not fits_layers:
        raise InputError(
            f"The vector has shape {vectors.shape}, and this model's states have ({width},). "
            f"Give one of that size, or one for each of the {count} layers."
        )
    return np.broadcast_to(vectors, (count, *vectors.shape[-axes:]))


def _projections(
    extent: Extent, position: Positions, layers: list[int], bases: np.ndarray, swaps: bool
) -> list[Step]:
    span = extent.span(position)
    steps: list[Step] = []
    for layer, basis in zip(layers, bases.astype(float), strict=True):
        lengths = np.linalg.norm(basis, axis=1, keepdims=True)
        if not lengths.all():
            raise InputError("A vector is zero, and has no direction. Leave it out.")
        dual = np.linalg.pinv(basis / lengths, SMALLEST_DIRECTION) / lengths.T
        if swaps and not np.allclose(basis @ dual, np.eye(2), atol=1e-3):
            raise InputError("The two vectors of a Swap are parallel. Give different directions.")
        tensors = [extent.model.tensor(each).float() for each in (basis, dual)]
        steps.append(Project(span.at(layer), tensors[0], tensors[1], swaps))
    return steps
