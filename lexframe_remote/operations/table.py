"""The table of operations. Stored jobs name its rows, so none can be renamed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from . import attribution, directions, generation, patching, reading
from .plan import Outcome
from .spelling import warn_of_likelier_twins


class Operation(NamedTuple):
    """``title`` heads its progress, and ``assemble`` turns the engine's answers into its result."""

    title: str
    assemble: Callable[[Outcome], Any]


OPERATIONS = {
    "read": Operation("Reading", lambda outcome: reading.assemble_readings(outcome)[0]),
    "compare": Operation("Reading", lambda outcome: reading.assemble_comparisons(outcome)[0]),
    "read_many": Operation("Reading", reading.assemble_readings),
    "compare_many": Operation("Reading", reading.assemble_comparisons),
    "states": Operation("Reading states", reading.assemble_states),
    "attribute": Operation("Attributing", attribution.assemble_attribution),
    "patch": Operation("Patching", patching.assemble_patching),
    "directions": Operation("", directions.assemble_directions),
    "steer": Operation("", directions.assemble_steering),
    "read_vectors": Operation("", directions.assemble_vector_reading),
    "generate": Operation("Generating", generation.assemble_generation),
}


def assemble(kind: str, outcome: Outcome, doubts: list[dict[str, Any]]) -> Any:
    """The answers to the doubts come after the operation's own results."""
    count = len(outcome.results) - len(doubts)
    warn_of_likelier_twins(doubts, outcome.results[count:], outcome.vocabulary)
    return OPERATIONS[kind].assemble(replace(outcome, results=outcome.results[:count]))
