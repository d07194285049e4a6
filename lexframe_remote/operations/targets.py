"""What attribution, patching and the ledger share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.base import Subject
from ..results.interventions import Target
from ..text.resolving import Resolved
from .many import Entry
from .plan import Outcome


@dataclass(frozen=True)
class Pair(Entry):
    """A prompt with its source, and the source's position for each of its own."""

    source: Resolved | None
    source_positions: list[int]
    alignment: str | None


def target_of(outcome: Outcome, sets: list[list[int]], first_of: tuple[Any, ...] = ()) -> Target:
    names = np.array([outcome.vocabulary.name_of(members) for members in sets], dtype=object)
    return Target([members[0] for members in sets], names, tuple(map(tuple, sets)), first_of)


def absent_heads(subject: Subject, layers: list[int]) -> np.ndarray:
    """[layer, head]: in a hybrid, layers differ in how many heads they have."""
    counts = [0, *(shape["heads"] for shape in subject.architecture["layers"])]
    return np.arange(subject.architecture["heads"]) >= np.array(counts)[layers, None]


def as_one_batch(outcome: Outcome) -> None:
    """A job of format version 1 holds one prompt, and its answer has no axis of prompts."""
    context, answer = outcome.context, outcome.results[0]
    if "batches" in context:
        return
    context |= {"batches": [[0]], "prompts": [{"fields": context["fields"]}], "absent_heads": False}
    context["layers"] = context["fields"].pop("layers", None)
    answer |= {"targets": [[[token] for token in answer["target"]]], "top": [None]}
    batched = ("base", "source") if "kl" in answer else ("base", "effects")
    answer |= {name: answer[name][None] for name in batched}
