"""A plan is what to run, and what is needed to turn the reply into a result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np

from ..backends.base import Task
from ..engine.types import Answer, Feature
from ..fitting.settings import Settings
from ..results.base import Info
from ..text.tokens import Vocabulary

Result = TypeVar("Result")


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """``kind`` is a row of the table of operations.

    ``context`` can be stored, so that another process can assemble a job's result. ``methods``,
    their ``settings`` and ``layers`` say what must be supplied, and ``needs`` what the model must
    have. ``doubts`` are about the spelling of the caller's tokens. ``keep`` takes from the answers
    what later calls use.
    """

    kind: str
    tasks: list[Task]
    context: dict[str, Any]
    methods: list[str] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    needs: list[Feature] = field(default_factory=list)
    doubts: list[dict[str, Any]] = field(default_factory=list)
    keep: Callable[[list[Answer]], None] | None = None
    settings: Settings | None = None


@dataclass(frozen=True)
class Outcome:
    """The programs' answers, with ``notes`` on what served each method."""

    results: list[Answer]
    context: dict[str, Any]
    vocabulary: Vocabulary
    base_info: Info
    notes: dict[str, dict[str, Any]]

    def info(self, method: str | None = None, **more: Any) -> Info:
        method = method or self.context.get("method")
        routes = self.results[0].get("derivatives")
        derivatives = " and ".join(routes) if routes else None
        notes = self.notes.get(method or "", {})
        return replace(self.base_info, method=method, derivatives=derivatives, **notes, **more)

    def numbers(self, tensor: Any) -> np.ndarray:
        return tensor.float().numpy()


def as_asked(layers: list[int]) -> np.ndarray:
    """The engine answers for sorted, distinct layers. This indexes that in the caller's order."""
    return np.searchsorted(np.unique(layers), layers)
