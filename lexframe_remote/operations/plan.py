"""A plan is what to run, and what is needed to turn the answers into results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeAlias

import numpy as np
import torch

from ..backends.base import Returned, Task
from ..engine.types import Feature
from ..fitting.settings import MethodNotes, Settings
from ..results.base import Info
from ..text.tokens import Vocabulary
from .spelling import SpellingCheck

# What assembling needs to know of a call. A job stores it, so that another process can assemble.
Facts: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Plan(Generic[Returned]):
    """``settings`` and ``layers`` say which maps must be supplied, and ``needs`` what the model
    must have. ``keep`` takes from the answers what later calls use.
    """

    tasks: list[Task[Returned]]
    facts: Facts
    settings: Settings = field(default_factory=Settings)
    layers: list[int] = field(default_factory=list)
    needs: list[Feature] = field(default_factory=list)
    spelling: list[SpellingCheck] = field(default_factory=list)
    keep: Callable[[list[Returned]], None] | None = None


@dataclass(frozen=True)
class Outcome(Generic[Returned]):
    """The answer to each task of a plan, with ``notes`` on what served each method."""

    answers: list[Returned]
    facts: Facts
    vocabulary: Vocabulary
    base_info: Info
    notes: dict[str, MethodNotes]

    def info(
        self,
        prompt: Facts | None = None,
        method: str | None = None,
        derivatives: Sequence[str] = (),
    ) -> Info:
        """``prompt`` has the facts of one prompt, among them its edits."""
        method, prompt = method or self.facts.get("method"), prompt or {}
        return replace(
            self.base_info,
            method=method,
            derivatives=" and ".join(derivatives) or None,
            edits=tuple(prompt.get("edits", ())),
            experiment=prompt.get("experiment"),
            through_edits=prompt.get("through_edits"),
            **self.notes.get(method or "", MethodNotes()),
        )

    def by_prompt(self) -> list[tuple[Facts, Returned, int]]:
        """Where each task is a batch of prompts: each one's facts, its answer and its row there."""
        found = {
            index: (self.facts["prompts"][index], answer, row)
            for batch, answer in zip(self.facts["batches"], self.answers, strict=True)
            for row, index in enumerate(batch)
        }
        return [found[index] for index in range(len(found))]


def numbers(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().numpy()


def as_asked(layers: list[int]) -> np.ndarray:
    """The engine answers for sorted, distinct layers. This indexes that in the caller's order."""
    return np.searchsorted(np.unique(layers), layers)
