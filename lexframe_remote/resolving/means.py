"""The prompts of a mean ablation: checked once, however many prompts the edit serves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..backends.base import Backend
from ..support.storage import digest
from ..text.positions import Positions
from .prompts import naming_origin, resolve

MOST_KEPT = 16


@dataclass(frozen=True)
class MeanPrompts:
    """``key`` names them with their positions. ``given`` is held so that their ids stay theirs."""

    given: tuple[Any, ...]
    ids: list[list[int]]
    positions: list[list[int]]
    key: str


class Means:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._known: dict[tuple[tuple[int, ...], str], MeanPrompts] = {}

    def at(self, given: tuple[Any, ...], selection: Positions) -> MeanPrompts:
        name = (tuple(map(id, given)), repr(selection))
        if name not in self._known:
            if len(self._known) == MOST_KEPT:
                del self._known[next(iter(self._known))]
            self._known[name] = self._resolved(given, selection)
        return self._known[name]

    def _resolved(self, given: tuple[Any, ...], selection: Positions) -> MeanPrompts:
        """They may be the prompts of a data set, so their targets and sources are no fault."""
        ids, positions = [], []
        for index, prompt in enumerate(given):
            with naming_origin(prompt, f"Prompt {index + 1} of the mean"):
                found = resolve(
                    prompt, self.backend, positions=selection, source=None, target=None, track=None
                )
            ids.append(found.ids)
            positions.append(found.positions)
        return MeanPrompts(given, ids, positions, digest([ids, positions]))
