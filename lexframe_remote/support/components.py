"""Components as papers name them, by their block from 0: 9.9, 9.mlp, 9.mlp.1234 and 9.9.q."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..errors import InputError
from .selection import plain

Kind = Literal["head", "attention", "mlp", "neuron", "neurons", "state", "head input"]

ARROW = "->"  # between the two ends of an edge
SPELLINGS: dict[Kind, tuple[str, str]] = {
    "head": (r"([0-9]{1,4})\.([0-9]{1,4})", "9.9"),
    "attention": (r"([0-9]{1,4})\.(attention)", "9.attention"),
    "mlp": (r"([0-9]{1,4})\.(mlp)", "9.mlp"),
    "neuron": (r"([0-9]{1,4})\.mlp\.([0-9]{1,7})", "9.mlp.1234"),
    "neurons": (r"([0-9]{1,4})\.(neurons)", "9.neurons"),
    "state": (r"([0-9]{1,4})\.(state)", "9.state"),
    "head input": (r"([0-9]{1,4})\.([0-9]{1,4})\.([qkv])", "9.9.q"),
}


class Component(NamedTuple):
    """``number`` is a head's or a neuron's, and ``input`` is q, k or v."""

    name: str
    kind: Kind
    layer: int
    number: int | None = None
    input: str | None = None


def head_name(layer: int, head: int) -> str:
    return f"{layer - 1}.{head}"


def neuron_name(layer: int, neuron: int) -> str:
    return f"{layer - 1}.mlp.{neuron}"


def is_a_name(layer: object) -> bool:
    """Whether what stands for a layer is meant as a component's name."""
    return isinstance(layer, float) or (isinstance(layer, str) and "." in layer)


def is_an_edge(name: object) -> bool:
    return isinstance(name, str) and ARROW in name


def listed_names(names: object) -> list[object]:
    """One name, several with commas between them, or a list."""
    names = plain(names)
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return list(names) if isinstance(names, Iterable) else [names]


def component(name: object, *kinds: Kind, besides: str = "") -> Component:
    """``besides`` is one more name that the caller would have taken."""
    for kind in kinds if isinstance(name, str) else ():
        if found := re.fullmatch(SPELLINGS[kind][0], str(name).strip()):
            block, index, letter = [*found.groups(), ""][:3]
            number = int(index) if index.isdigit() else None
            spelt = re.sub(r"\b0+(?=[0-9])", "", found[0])
            return Component(spelt, kind, int(block) + 1, number, letter or None)
    forms = " or ".join([*(f'"{SPELLINGS[kind][1]}"' for kind in kinds), *filter(None, [besides])])
    guess = _guess(str(name), kinds)
    meant = f' Did you mean "{guess}"?' if guess else ""
    raise InputError(
        f"Unknown component {name!r}.{meant} Write it as text, by its block from 0, such as "
        f"{forms}."
    )


def _guess(name: str, kinds: tuple[Kind, ...]) -> str | None:
    """From the ways of other tools, such as L9H9, mlp9 and (9, 9)."""
    numbers, words = re.findall(r"[0-9]+", name), re.findall(r"[a-z]+", name.lower())
    letter = next(
        (word[0] for word in words if re.fullmatch("q|k|v|quer.*|keys?|values?", word)), "q"
    )
    is_mlp = any(re.fullmatch("m|mlp|n|neuron|ffn?", word) for word in words)
    guesses = [[*numbers[:1], "mlp", *numbers[1:]]] if is_mlp else [numbers, [*numbers, letter]]
    if any(word.startswith("att") for word in words):
        guesses.append([*numbers, "attention"])
    spelt = map(".".join, guesses)
    return next((g for g in spelt for kind in kinds if re.fullmatch(SPELLINGS[kind][0], g)), None)
