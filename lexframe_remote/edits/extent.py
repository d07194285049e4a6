"""The text that an edit is to act on, and the positions and layers that it names there."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from ..context import warn
from ..engine.edits.steps import Step, step_at
from ..errors import InputError
from ..support.selection import Indices, resolve_index, resolve_indices, whole_number
from ..text import positions as places
from ..text.positions import Positions
from ..text.prompts import PromptLike, Tokenized
from .model import Model

if TYPE_CHECKING:
    from ..engine.types import Part, StepAt, ValueSource


@dataclass(frozen=True)
class Span:
    """Some positions, and all from ``onward`` on."""

    positions: list[int]
    onward: int | None = None

    def at(self, layer: int, part: Part = "state", head: int | None = None) -> StepAt:
        """Where a step acts that has these positions."""
        return {**step_at(layer, part, self.positions, head), "onward": self.onward}

    def listed(self, stop: int) -> list[int]:
        return sorted([*self.positions, *(() if self.onward is None else range(self.onward, stop))])


class Sources(Protocol):
    """Finds the values of other prompts. Each method also gives the span that they serve."""

    def of_patch(
        self,
        extent: Extent,
        source: PromptLike | None,
        position: Positions,
        source_position: Positions | None,
    ) -> tuple[Span, ValueSource]: ...

    def from_other_model(self, frame: object, step: Step) -> Step:
        """The step, with its source's values to be taken from that frame's model."""

    def of_mean(
        self,
        extent: Extent,
        mean: Sequence[PromptLike],
        position: Positions,
        pool: bool | str | None,
        can_pool: bool = True,
    ) -> tuple[Span, ValueSource]: ...


@dataclass(frozen=True)
class Extent:
    """Names and negative positions count within ``prompt``; others may go up to ``reach``.

    The model runs on the first ``length`` positions at most. Where a generation is read, it had
    run on the first ``generated_on``, so its edits need have no value for a later one.
    """

    prompt: Tokenized
    reach: int
    length: int
    model: Model
    sources: Sources
    generated_on: int | None = None

    @property
    def needed(self) -> int:
        """The positions for which an edit of them all must have a value."""
        return min(self.length, self.generated_on or self.length)

    def layers(self, named: Indices, are_writes: bool = False) -> list[int]:
        layers = resolve_indices(named, self.model.depth + 1, "layer")
        if len(set(layers)) < len(layers):
            raise InputError(f"An edit names a layer twice in {named!r}. Name each once.")
        if are_writes and 0 in layers:
            raise InputError(
                f"Layer 0 is the embedding, which no part writes. Choose from 1 to "
                f"{self.model.depth}."
            )
        return layers

    def span(self, position: Positions) -> Span:
        """Where tokens follow the prompt, a range with an open end covers them too."""
        if isinstance(position, str) and position in ("all", "generated"):
            return Span([], 0 if position == "all" else len(self.prompt) - 1)
        located = places.locate(position, self.prompt, self.model.vocabulary)
        found: list[int] = []
        onward: list[int] = []
        has_open_end = self.runs_past_prompt(located)
        items: Iterable[Any] = places.parsed(located) if has_open_end else [located]
        for item in items:
            if not (has_open_end and self.runs_past_prompt(item)):
                found += resolve_indices(item, len(self.prompt), "position", self.reach)
                continue
            start = resolve_index(item.start or 0, len(self.prompt), "position", self.reach)
            if item.step in (None, 1):
                onward.append(start)
            else:
                found += range(start, self.length, whole_number(item.step, "A range's step"))
        is_covered = any(t >= start for start in onward for t in found) or len(onward) > 1
        if is_covered or len(set(found)) < len(found):
            raise InputError(f"An edit names a position twice in {position!r}. Name each once.")
        return Span(found, onward[0] if onward else None)

    def runs_past_prompt(self, position: Positions) -> bool:
        """Whether it has a range with an open end, and tokens may follow the prompt."""
        is_word = isinstance(position, str) and position in ("all", "generated")
        items = () if is_word or self.reach == len(self.prompt) else places.parsed(position)
        return any(isinstance(item, slice) and item.stop is None for item in items)

    def within_prompt(self, position: Positions, kind: str) -> Span:
        """For an edit with an open end, which has values for the prompt's positions alone."""
        if self.reach > len(self.prompt):
            self.model.reporter.say_once(
                f"This {kind} has no values for positions past the prompt, so it ends there."
            )
        return self.in_prompt(position)

    def in_prompt(self, position: Positions) -> Span:
        """With any open end closed at the prompt's."""
        is_open = self.runs_past_prompt(position)
        span = (replace(self, reach=len(self.prompt)) if is_open else self).span(position)
        return span if span.onward is None else Span(span.listed(len(self.prompt)))

    def sources_read(self, sources: Positions, readers: Span) -> list[int]:
        """The positions that some readers are not to read."""
        read_at = self.span(sources).listed(self.reach)
        if readers.onward is None and min(read_at) > max(readers.positions):
            raise InputError(
                f"Position {max(readers.positions)} cannot read the later position {min(read_at)}. "
                "Give sources at or before the edit's position."
            )
        return read_at

    def warn_if_unedited(self, count: int) -> None:
        """For an edit of all positions that has values for the first ``count``."""
        if count < self.length:
            warn(
                f"An edit of this generation has no values from position {count} on, which it "
                'never ran on, so that stays unedited. Read positions="generated".'
            )
