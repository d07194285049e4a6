"""What an edit may ask of the model that it is for, and components checked against that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ..errors import InputError
from ..support.components import Component, Kind, component, listed_names
from ..support.selection import plain, whole_number

if TYPE_CHECKING:
    import torch

    from ..engine.types import Architecture
    from ..support.graph import EdgeGraph
    from ..support.progress import Reporter
    from ..text.tokens import Vocabulary


class Model(Protocol):
    """A backend is one. Edits name no more of it, so that importing them needs no torch."""

    architecture: Architecture
    depth: int
    width: int
    reporter: Reporter

    @property
    def vocabulary(self) -> Vocabulary: ...

    def graph(self) -> EdgeGraph: ...

    def tensor(self, array: np.ndarray) -> torch.Tensor: ...


def components_of(names: object, model: Model, *kinds: Kind, besides: str = "") -> list[Component]:
    found = [component(name, *kinds, besides=besides) for name in listed_names(names)]
    for each in found:
        if each.layer > model.depth:
            raise InputError(
                f"This model has no {each.name}: its blocks are 0 to {model.depth - 1}. Name a "
                f'component by its block from 0, as in "{model.depth - 1}.mlp".'
            )
        unit = "neuron" if each.kind in ("neuron", "neurons") else "head"
        count = count_of(model, each.layer, unit)
        if (each.number is not None or each.kind == "neurons") and (each.number or 0) >= count:
            what, block = f"{unit}s", each.layer - 1
            last = each.name.replace(f".{each.number}", f".{count - 1}", 1)
            has = f'{count} {what}, of which the last is "{last}"' if count else f"no {what}"
            raise InputError(f"This model has no {each.name}: block {block} has {has}.")
    return found


def count_of(model: Model, layer: int, unit: str) -> int:
    shape = model.architecture["layers"][layer - 1]
    if unit == "head":
        return shape["heads"]
    return shape["neurons"]["count"] if shape["neurons"] else 0


def units_of(
    chosen: int | Sequence[int] | str | None, layer: int, model: Model, unit: str = "head"
) -> list[int]:
    """Some of a layer's heads or neurons. None chooses all, as "all" does."""
    if not (count := count_of(model, layer, unit)):
        raise InputError(f"Layer {layer} of this model has no {unit}s. Edit its whole write.")
    is_all = chosen is None or (isinstance(chosen, str) and chosen == "all")
    given = range(count) if is_all else plain(chosen)
    units = given if isinstance(given, Iterable) else [given]  # a huge range is never listed
    return sorted({whole_number(each, f"The {unit}", 0, count - 1) for each in units or [[]]})
