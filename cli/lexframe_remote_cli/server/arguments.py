"""A call as JSON. An object with a "kind" stands for one of ours, such as an edit."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import lexframe_remote as lfr
from lexframe_remote import edits
from lexframe_remote.errors import InputError, first_line
from lexframe_remote.operations.calls import calls_of
from lexframe_remote.support.records import JsonObject
from lexframe_remote.support.selection import one_of
from lexframe_remote.text.prompts import PromptLike

Made = TypeVar("Made")

MOST_NESTING = 32
WITHOUT_JSON = ("states", "states_by_position")  # they give plain arrays
# None of them takes a file, an address or a function. A Prompt could carry a chat template.
CLASSES = [*edits.__all__, "At", "Contrast", "Answer", "Word", "AnyOf"]


def spelt(prompt: PromptLike, text: str) -> None:
    """The form of a question for the token with which a text would continue a prompt."""


def continued(prompt: PromptLike, ids: list[int]) -> None:
    """The form of a prompt that is followed by more tokens."""


def operations() -> dict[str, inspect.Signature]:
    """The frame's calls on one prompt, and some that give the page its tokens and a calibration."""
    calls = calls_of(lfr.LexFrame)
    served = (name for name in calls if not calls[name].is_many and name not in WITHOUT_JSON)
    found = {name: calls[name].signature() for name in served}
    prompt = inspect.Parameter("prompt", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    found |= {"tokenize": inspect.Signature([prompt]), "token": inspect.signature(spelt)}
    return found | {"calibration": inspect.Signature()}


def kinds() -> dict[str, inspect.Signature]:
    """A "Steer" is the edit that ``steer`` finds with those arguments."""
    classes = {name: inspect.signature(getattr(lfr, name)) for name in CLASSES}
    return classes | {"Steer": OPERATIONS["steer"], "Continued": inspect.signature(continued)}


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
        return [rebuilt(each, make, depth + 1) for each in value]
    if not isinstance(value, dict):
        return value
    fields = {name: rebuilt(each, make, depth + 1) for name, each in value.items()}
    if not isinstance(value.get("kind"), str):
        return fields
    kind = one_of(fields.pop("kind"), KINDS, "kind")
    require_arguments(kind, KINDS[kind], fields)
    return make(kind, fields, {name: value[name] for name in fields})
