"""A call as JSON. An object with a "kind" stands for one of ours, such as an edit."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from .. import edits
from ..errors import InputError, first_line
from ..frame import LexFrame
from ..operations.calls import calls_of
from ..support.records import JsonObject
from ..support.selection import finite_number, one_of, whole_number
from ..text.answers import Answer
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.targets import AnyOf, Contrast, Word
from .spelling import Speller

Made = TypeVar("Made")

MOST_NESTING = 32
# They give plain arrays, or take a second frame.
WITHOUT_JSON = ("states", "states_by_position", "diff")
SPELLING = ("tokenize", "search")
# None of them takes a file, an address or a function. A Prompt could carry a chat template.
CLASSES: dict[str, Any] = {name: getattr(edits, name) for name in edits.__all__} | {
    each.__name__: each for each in (At, Contrast, Answer, Word, AnyOf)
}
# Of the bundled text, for the page's means. Less their first, these are 256 tokens.
TYPICAL_TEXT: dict[str, Any] = {"most": 16, "length": 17}
STRONGEST = 100


class Spliced(list[Any]):
    """Several values that stand in a list where one was sent."""


@dataclass
class ChosenMoves:
    """Some of the ``edits`` that ``steer`` finds with the arguments ``steering``.

    Each is multiplied by the ``strength``, and with ``onward`` acts at every later position too.
    """

    steering: JsonObject
    start: int = 0
    stop: int | None = None
    strength: float = 1
    onward: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.steering, dict):
            raise InputError("Moves are of a steering. Give the arguments of steer.")
        require_arguments("steer", OPERATIONS["steer"], self.steering)
        self.start = whole_number(self.start, "start", 0)
        self.stop = None if self.stop is None else whole_number(self.stop, "stop", 0)
        self.strength = finite_number(self.strength, "The strength", -STRONGEST, STRONGEST)


def continued(prompt: PromptLike, ids: list[int]) -> None:
    """The form of a prompt that is followed by more tokens."""


def operations() -> dict[str, inspect.Signature]:
    """The frame's calls on one prompt, a circuit, and the page's tokens and calibration."""
    calls = calls_of(LexFrame)
    served = (name for name in calls if not calls[name].is_many and name not in WITHOUT_JSON)
    found = {name: calls[name].signature() for name in served}
    methods = {"circuit": LexFrame.circuit} | {name: getattr(Speller, name) for name in SPELLING}
    for name, method in methods.items():
        found[name] = inspect.Signature(list(inspect.signature(method).parameters.values())[1:])
    return found | {"calibration": inspect.Signature()}


def kinds() -> dict[str, inspect.Signature]:
    """A "Steer" is the edit that ``steer`` finds with those arguments. The last are the page's."""
    classes = {name: inspect.signature(kind) for name, kind in CLASSES.items()}
    return classes | {
        "Steer": OPERATIONS["steer"],
        "Continued": inspect.signature(continued),
        "Moves": inspect.signature(ChosenMoves),
        "TypicalText": inspect.Signature(),
    }


OPERATIONS = operations()
KINDS = kinds()


def parse(body: bytes) -> JsonObject:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a finite number")

    try:
        arguments = json.loads(body, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON: {first_line(error)}. Send an object.") from None
    if not isinstance(arguments, dict):
        raise InputError('The body is no object. Send one such as {"prompt": "It is"}.')
    return arguments


def require_arguments(name: str, signature: inspect.Signature, given: JsonObject) -> None:
    known = signature.parameters
    for option in given.keys() - known.keys():
        raise InputError(f"{name} has no option {option!r}. Choose from {', '.join(known)}.")
    for each in known.values():
        if each.default is each.empty and each.name not in given:
            raise InputError(f"{name} lacks its {each.name!r}. Add that to the object.")


def rebuilt(value: Any, make: Callable[[str, JsonObject, JsonObject], Made], depth: int = 0) -> Any:
    """With each object of a kind replaced, innermost first, by ``make(kind, fields, as_sent)``."""
    if depth > MOST_NESTING:
        raise InputError(f"The arguments are nested more than {MOST_NESTING} deep. Flatten them.")
    if isinstance(value, list):
        made = (rebuilt(each, make, depth + 1) for each in value)
        return [one for each in made for one in (each if isinstance(each, Spliced) else [each])]
    if not isinstance(value, dict):
        return value
    fields = {name: rebuilt(each, make, depth + 1) for name, each in value.items()}
    if not isinstance(value.get("kind"), str):
        return fields
    kind = one_of(fields.pop("kind"), KINDS, "kind")
    require_arguments(kind, KINDS[kind], fields)
    return make(kind, fields, {name: value[name] for name in fields})
