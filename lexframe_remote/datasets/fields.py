"""How a field is found by name, in any format: in any letter case, and with dots to go inside."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from ..errors import InputError

if TYPE_CHECKING:
    from ..text.prompts import Prompt

# A bad row is handed on, so that the rows after it can still be read.
Row: TypeAlias = "Prompt | InputError"

PROMPT_NAMES = ("prompt", "text", "messages")


class NoSuchField(InputError):
    """Nothing has the name under which the prompts were looked for."""


def matching_fields(names: Collection[str], column: str | None) -> list[str]:
    wanted = PROMPT_NAMES if column is None else (column.strip().casefold(),)
    found = [name for name in names if name.strip().casefold() in wanted]
    return [column] if column in found else found


def cells_named(record: Any, name: str) -> list[Any]:
    """All that the name could mean. A field's own name may have a dot, and is tried first."""
    if isinstance(record, list):
        record = {str(index): item for index, item in enumerate(record)}
    if not isinstance(record, Mapping):
        return []
    if fields := matching_fields(record, name):
        return [record[field] for field in fields]
    dots = [index for index, character in enumerate(name) if character == "."]
    return [
        cell
        for dot in dots
        for field in matching_fields(record, name[:dot])
        for cell in cells_named(record[field], name[dot + 1 :])
    ]


def names_in(record: Mapping[str, Any]) -> list[str]:
    """With the dotted names of what lies inside."""
    names = []
    for name, value in record.items():
        inner = names_in(value) if isinstance(value, Mapping) else []
        names += [f"{name}.{each}" for each in inner] or [name]
    return names


def cell_of(record: Mapping[str, Any], name: str, origin: str) -> Any:
    if len(cells := cells_named(record, name)) != 1:
        known = ", ".join(map(repr, names_in(record)[:20])) or "no other"
        raise InputError(f"{origin}: no one column is named {name!r}; there is {known}. Name one.")
    return cells[0]


def named_field(names: Collection[str], column: str | None, origin: str) -> str:
    """Two that could be meant are never chosen between."""
    found = matching_fields(names, column)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(repr(name[:30]) for name in list(names)[:10]) or "nothing"
    cause = f"nothing is named {repr(column) if column else 'prompt or text'}; there is {listed}"
    if found:
        cause = f"both {found[0]!r} and {found[1]!r} could hold the prompt"
    kind = InputError if found else NoSuchField
    raise kind(f"{origin}: {cause}. Name the prompts with --column.")
