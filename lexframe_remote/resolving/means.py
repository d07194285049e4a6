"""The prompts of a mean ablation: checked once, however many prompts the edit serves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..backends.base import Backend
from ..engine.types import ValueSource
from ..errors import InputError
from ..support.selection import resolve_indices
from ..support.storage import digest
from ..text.positions import Positions, locate
from .prompts import Resolved, naming_origin, resolve

MOST_KEPT = 64


@dataclass(frozen=True)
class MeanPrompts:
    """With their positions. ``given`` is held so that Python's ids of them stay theirs."""

    given: tuple[Any, ...]
    ids: list[list[int]]
    positions: list[list[int]]

    @cached_property
    def pooled(self) -> ValueSource:
        return source_of(self.ids, self.positions, pooled=True, is_mean=True)

    @cached_property
    def by_position(self) -> ValueSource:
        return source_of(self.ids, self.positions, is_mean=True)


def source_of(
    ids: list[list[int]], positions: list[list[int]], pooled: bool = False, is_mean: bool = False
) -> ValueSource:
    prompts = digest(ids)
    taken: Iterable[object] = [positions] if pooled else zip(*positions, strict=True)
    names = [digest([prompts, each]) for each in taken]
    return {
        "ids": ids,
        "positions": positions,
        "pooled": pooled,
        "is_mean": is_mean,
        "prompts": prompts,
        "names": names,
        "key": digest(names),
    }


class Means:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._known: dict[tuple[tuple[int, ...], str], MeanPrompts] = {}

    def at(self, given: tuple[Any, ...], selection: Positions, appended: list[int]) -> MeanPrompts:
        """``appended`` tokens follow each, as they follow the edited prompt."""
        name = (tuple(map(id, given)), repr([selection, appended]))
        if name not in self._known:
            if len(self._known) == MOST_KEPT:
                del self._known[next(iter(self._known))]
            self._known[name] = self._resolved(given, selection, appended)
        return self._known[name]

    def _resolved(
        self, given: tuple[Any, ...], selection: Positions, appended: list[int]
    ) -> MeanPrompts:
        """They may be the prompts of a data set, so their targets and sources are no fault."""
        ids, positions = [], []
        for index, prompt in enumerate(given):
            with naming_origin(prompt, f"Prompt {index + 1} of the mean"):
                found = resolve(
                    prompt, self.backend, positions=-1, source=None, target=None, track=None
                )
                found = found.with_appended(appended, self.backend)
                ids.append(found.ids)
                positions.append(
                    _positions_in(found, selection, getattr(prompt, "positions", None))
                )
        return MeanPrompts(given, ids, positions)


def _positions_in(found: Resolved, selection: Positions, own: Positions | None) -> list[int]:
    """The edit's. A prompt's ``own`` stand only for a name that is not in it, such as a subject."""
    try:
        located = locate(selection, found.prompt, found.vocabulary)
    except InputError:
        if own is None:
            raise
        return found.positions
    return resolve_indices(located, len(found.prompt), "position")
