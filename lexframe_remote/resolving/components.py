"""Components and windows of layers, checked against a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..backends.base import Backend
from ..engine.types import HeadInput, Receiver
from ..errors import InputError
from ..support.components import Component, Kind, component, listed_names
from ..support.selection import plain, whole_number

HEAD_INPUTS: dict[str, HeadInput] = {"q": "query", "k": "key", "v": "value"}
OUTPUT = "output"


def components_of(
    names: object, backend: Backend, *kinds: Kind, besides: str = ""
) -> list[Component]:
    found = [component(name, *kinds, besides=besides) for name in listed_names(names)]
    for each in found:
        if each.layer > backend.depth:
            raise InputError(
                f"This model has no {each.name}: its blocks are 0 to {backend.depth - 1}. Name a "
                f'component by its block from 0, as in "{backend.depth - 1}.mlp".'
            )
        count = count_of(backend, each.layer, "neuron" if each.kind == "neuron" else "head")
        if each.number is not None and each.number >= count:
            what, block = "neurons" if each.kind == "neuron" else "heads", each.layer - 1
            last = each.name.replace(f".{each.number}", f".{count - 1}", 1)
            has = f'{count} {what}, of which the last is "{last}"' if count else f"no {what}"
            raise InputError(f"This model has no {each.name}: block {block} has {has}.")
    return found


def count_of(backend: Backend, layer: int, unit: str) -> int:
    shape = backend.architecture["layers"][layer - 1]
    if unit == "head":
        return shape["heads"]
    return shape["neurons"]["count"] if shape["neurons"] else 0


def units_of(
    chosen: int | Sequence[int] | None, layer: int, backend: Backend, unit: str = "head"
) -> list[int]:
    """Some of a layer's heads or neurons. None chooses all."""
    if not (count := count_of(backend, layer, unit)):
        raise InputError(f"Layer {layer} of this model has no {unit}s. Edit its whole write.")
    given = range(count) if chosen is None else plain(chosen)
    units = given if isinstance(given, Iterable) else [given]  # a huge range is never listed
    return sorted({whole_number(each, f"The {unit}", 0, count - 1) for each in units or [[]]})


def receivers_of(names: object, backend: Backend) -> tuple[tuple[str, ...], list[Receiver]]:
    """Their names, and the receivers themselves, of which the output has none."""
    listed = listed_names(names)
    if not listed:
        raise InputError('A path needs a receiver. Give to=, such as "9.9.q", "9.mlp" or "output".')
    if OUTPUT in listed:
        if set(map(str, listed)) != {OUTPUT}:
            raise InputError(
                "The output would take its whole input from the unpatched pass, so the other "
                "receivers could do nothing. Ask for it alone."
            )
        return (OUTPUT,), []
    found = dict.fromkeys(components_of(listed, backend, "head input", "mlp", besides='"output"'))
    receivers = [
        Receiver(layer=each.layer, head=each.number, input=HEAD_INPUTS.get(each.input or ""))
        for each in found
    ]
    return tuple(each.name for each in found), receivers
