"""A plan is what to run, and what is needed to turn the reply into a result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import InputError, LexFrameError
from ..prompts import Prompt, content_of, warn_of_trailing_space
from ..results.base import Info, Tokenized
from ..results.interventions import Generation, Target
from ..subjects.base import Subject
from ..tokens import Vocabulary


@dataclass(frozen=True)
class Plan:
    """``context`` can be stored, so that another process can assemble a job's result."""

    kind: str
    programs: list[tuple[str, dict[str, Any]]]
    context: dict[str, Any]
    methods: list[str]
    layers: list[int]


@dataclass(frozen=True)
class Outcome:
    """The programs' results, with ``notes`` on what served each method."""

    results: list[dict[str, Any]]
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

    def target(self, ids: list[int]) -> Target:
        return Target(ids, self.vocabulary.texts(ids))

    def numbers(self, tensor: Any) -> np.ndarray:
        """NaN means "undefined" in a result, so an overflow must not pass for it."""
        array = tensor.float().numpy()
        if np.isnan(array).any():
            raise LexFrameError(
                f"The model gave NaN in {self.base_info.dtype}. Use float32, or a smaller edit."
            )
        return array


def as_asked(layers: list[int]) -> np.ndarray:
    """The engine answers for sorted, distinct layers. This indexes that in the caller's order."""
    return np.searchsorted(np.unique(layers), layers)


def ids_of(prompt: Tokenized) -> list[int]:
    return list(prompt.ids.tolist())


def unedited(prompt: Any, subject: Subject) -> Tokenized:
    """For operations that take no edits, which must not drop a prompt's own in silence."""
    inner = content_of(prompt)
    if any(isinstance(own, Prompt | Generation) and own.edits for own in (prompt, inner)):
        raise InputError(
            "This prompt carries edits, and this call takes none. Give its text alone."
        )
    warn_of_trailing_space(prompt)
    return subject.tokenize(prompt)
