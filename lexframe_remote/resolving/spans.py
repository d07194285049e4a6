"""The positions at which an edit acts, in a prompt and in what follows it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ..backends.base import Backend
from ..edits import Ablate, Add, Patch
from ..engine.passes.steps import Place, PlacePart, StepAt
from ..errors import InputError
from ..support.selection import resolve_index, resolve_indices, whole_number
from ..text import positions as places
from ..text.positions import Positions
from ..text.prompts import Tokenized
from .means import Means


@dataclass(frozen=True)
class Extent:
    """Names and negative positions count within ``prompt``; others may go up to ``reach``.

    The model runs on the first ``length`` positions at most. Where a generation is read, it had
    run on the first ``generated_on``, so its edits need have no value for a later one.
    """

    prompt: Tokenized
    reach: int
    length: int
    means: Means
    generated_on: int | None = None

    @property
    def needed(self) -> int:
        """The positions for which an edit of them all must have a value."""
        return min(self.length, self.generated_on or self.length)


@dataclass(frozen=True)
class Span:
    """Some positions, and all from ``onward`` on."""

    positions: list[int]
    onward: int | None = None

    def at(self, layer: int, part: PlacePart = "state", head: int | None = None) -> StepAt:
        place = Place(layer=layer, part=part, head=head)
        return {"place": place, "sequence": 0, "positions": self.positions, "onward": self.onward}

    def listed(self, stop: int) -> list[int]:
        return sorted([*self.positions, *(() if self.onward is None else range(self.onward, stop))])


def span_of(position: Positions, extent: Extent, backend: Backend) -> Span:
    """Where tokens follow the prompt, a range with an open end covers them too."""
    if isinstance(position, str) and position in ("all", "generated"):
        return Span([], 0 if position == "all" else len(extent.prompt) - 1)
    located = places.locate(position, extent.prompt, backend.vocabulary)
    found: list[int] = []
    onward: list[int] = []
    has_open_end = runs_past_prompt(located, extent)
    items: Iterable[Any] = places.parsed(located) if has_open_end else [located]
    for item in items:
        if not (has_open_end and runs_past_prompt(item, extent)):
            found += resolve_indices(item, len(extent.prompt), "position", extent.reach)
            continue
        start = resolve_index(item.start or 0, len(extent.prompt), "position", extent.reach)
        if item.step in (None, 1):
            onward.append(start)
        else:
            found += range(start, extent.length, whole_number(item.step, "A range's step"))
    is_covered = any(t >= start for start in onward for t in found) or len(onward) > 1
    if is_covered or len(set(found)) < len(found):
        raise InputError(f"An edit names a position twice in {position!r}. Name each once.")
    return Span(found, onward[0] if onward else None)


def within_prompt(edit: Add | Ablate | Patch, extent: Extent, backend: Backend) -> Span:
    """For an edit with an open end, which has values for the prompt's positions alone."""
    backend.reporter.say_once(
        f"This {type(edit).__name__} has no values for positions past the prompt, so it ends there."
    )
    return span_of(edit.position, replace(extent, reach=len(extent.prompt)), backend)


def runs_past_prompt(position: Positions, extent: Extent) -> bool:
    """Whether it has a range with an open end, and tokens may follow the prompt."""
    is_word = isinstance(position, str) and position in ("all", "generated")
    items = () if is_word or extent.reach == len(extent.prompt) else places.parsed(position)
    return any(isinstance(item, slice) and item.stop is None for item in items)
