"""Which function turns each kind of plan into its result. Stored jobs name these kinds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from . import directions, effects, generation, reading
from .plan import Outcome
from .spelling import warn_of_likelier_twins

ASSEMBLERS: dict[str, Callable[[Outcome], Any]] = {
    "read": lambda outcome: reading.assemble_comparisons(outcome)[0].first,
    "compare": lambda outcome: reading.assemble_comparisons(outcome)[0],
    "read_many": lambda outcome: [own.first for own in reading.assemble_comparisons(outcome)],
    "compare_many": reading.assemble_comparisons,
    "states": reading.assemble_states,
    "attribute": effects.assemble_attribution,
    "patch": effects.assemble_patching,
    "directions": directions.assemble_directions,
    "steer": directions.assemble_steering,
    "read_vectors": directions.assemble_vector_reading,
    "generate": generation.assemble_generation,
}


def assemble(kind: str, outcome: Outcome, doubts: list[dict[str, Any]]) -> Any:
    """The answers to the doubts come after the operation's own results."""
    count = len(outcome.results) - len(doubts)
    warn_of_likelier_twins(doubts, outcome.results[count:], outcome.vocabulary)
    return ASSEMBLERS[kind](replace(outcome, results=outcome.results[:count]))
