"""What the operations share that measure a target."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..backends.base import Backend
from ..resolving.prompts import Resolved, resolve_source
from ..results.interventions import Effects, Target
from ..results.noise import warn_if_mostly_noise
from ..text import positions as places
from ..text.positions import Positions
from ..text.tokens import Vocabulary
from .operation import Checked
from .spelling import SpellingCheck, spelling_checks

if TYPE_CHECKING:
    from ..engine.targets import OfTargets

Measured = TypeVar("Measured", bound=Effects)


@dataclass(frozen=True)
class Pairing:
    """A source prompt, its position for each of the prompt's, and how those were found."""

    source: Resolved
    positions: list[int]
    alignment: str


def pairing_of(prompt: Resolved, backend: Backend, positions: Positions | None) -> Pairing:
    appended = prompt.prompt.appended_ids()
    source, chosen = resolve_source(prompt.source, backend, positions, appended, edits=())
    paired = places.pair(prompt.prompt, prompt.selection, source.prompt, chosen, backend.vocabulary)
    return Pairing(source, *paired)


def target_of(
    vocabulary: Vocabulary, sets: list[list[int]], first_of: tuple[str | None, ...] = ()
) -> Target:
    names = np.array([vocabulary.name_of(members) for members in sets], dtype=object)
    return Target([members[0] for members in sets], names, tuple(map(tuple, sets)), first_of)


def verdict_of(answer: OfTargets, row: int) -> bool | None:
    return answer["correct"][row] if "correct" in answer else None


def spelling_of_targets(entries: Iterable[Checked], at_end: bool = False) -> list[SpellingCheck]:
    prompts = (entry.resolved for entry in entries)
    return spelling_checks(
        (each, len(each.prompt) - 1 if at_end else each.position, each.target) for each in prompts
    )


def absent_heads(backend: Backend, layers: list[int]) -> np.ndarray:
    """[layer, head]: in a hybrid, layers differ in how many heads they have."""
    counts = [0, *(shape["heads"] for shape in backend.architecture["layers"])]
    return np.arange(backend.architecture["heads"]) >= np.array(counts)[layers, None]


def noise_of(answer: Mapping[str, Any], row: int) -> float:
    """A job of format version 3 or earlier measured none."""
    return float(answer["noise"][row]) if "noise" in answer else math.nan


def with_notice_of_noise(results: list[Measured]) -> list[Measured]:
    effects = ((each.pooled(each.measures()), each.noise) for each in results if each.noise > 0)
    warn_if_mostly_noise(effects, results[0].info.dtype, "effects")
    return results
