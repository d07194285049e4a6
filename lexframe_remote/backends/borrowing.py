"""Finding the patches that take from another model, among the arguments of a request."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from ..engine.types import SentEdits, SentStep


def sent_edits_in(value: Any) -> Iterator[SentEdits]:
    """All edits among some programs' arguments, however deep, as in a sweep's variants."""
    if isinstance(value, dict) and value.keys() == SentEdits.__annotations__.keys():
        yield cast(SentEdits, value)
    elif isinstance(value, dict):
        yield from sent_edits_in(list(value.values()))
    elif isinstance(value, list):
        for item in (each for each in value if isinstance(each, dict | list)):
            yield from sent_edits_in(item)


def steps_by_lender(arguments: Any) -> dict[Any, list[SentStep]]:
    """Those that still lack their values, by the backend that is to give them."""
    found: dict[Any, list[SentStep]] = {}
    for kind, fields in (step for sent in sent_edits_in(arguments) for step in sent["steps"]):
        if lender := (fields.get("source") or {}).get("lender"):
            found.setdefault(lender, []).append((kind, fields))
    return found


def without_lender(fields: dict[str, Any]) -> dict[str, Any]:
    """A step's fields, as they can travel."""
    source = {name: value for name, value in fields["source"].items() if name != "lender"}
    return fields | {"source": source}
