"""How the field that holds the prompts is found by name, in any format."""

from __future__ import annotations

from collections.abc import Collection

from ...errors import InputError
from ..prompts import Prompt

# A bad row is handed on, so that the rows after it can still be read.
Row = Prompt | InputError

PROMPT_NAMES = ("prompt", "text", "messages")


def matching_fields(names: Collection[str], column: str | None) -> list[str]:
    wanted = PROMPT_NAMES if column is None else (column.strip().casefold(),)
    found = [name for name in names if name.strip().casefold() in wanted]
    return [column] if column in found else found


def named_field(names: Collection[str], column: str | None, origin: str) -> str:
    """Two that could be meant are never chosen between."""
    found = matching_fields(names, column)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(repr(name[:30]) for name in list(names)[:10]) or "nothing"
    cause = f"nothing is named {repr(column) if column else 'prompt or text'}; there is {listed}"
    if found:
        cause = f"both {found[0]!r} and {found[1]!r} could hold the prompt"
    raise InputError(f"{origin}: {cause}. Name the prompts with --column.")
