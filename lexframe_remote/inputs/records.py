"""What the readers of each format hand back, and how a field is found by name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import InputError

PROMPT_NAMES = ("prompt", "text", "messages")


@dataclass(frozen=True)
class Record:
    """``prompt`` is text, ids or chat messages."""

    origin: str
    prompt: Any
    columns: dict[str, Any]


def same_name(one: str, other: str) -> bool:
    return one.strip().casefold() == other.strip().casefold()


def prompt_field(names: Iterable[str], column: str | None, origin: str) -> str | None:
    """The field that holds the prompt. Two that could are never chosen between."""
    names = list(names)
    if column in names:
        return column
    wanted = PROMPT_NAMES if column is None else (column,)
    found = [name for name in names if any(same_name(name, own) for own in wanted)]
    if len(found) > 1:
        raise InputError(
            f"{origin}: both {found[0]!r} and {found[1]!r} could hold the prompt. "
            "Name one with --column."
        )
    return found[0] if found else None


def missing_field(names: Iterable[str], column: str | None, origin: str) -> InputError:
    wanted = "prompt or text" if column is None else repr(column)
    listed = ", ".join(repr(name[:30]) for name in list(names)[:10]) or "nothing"
    return InputError(
        f"{origin}: nothing is named {wanted}; there is {listed}. Name the prompts with --column."
    )
