"""The table of operations. Stored jobs name its rows, so none can be renamed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from . import attribution, directions, generation, ledger, patching, reading, scoring, vectors
from .many import Many
from .plan import Outcome
from .spelling import warn_of_likelier_twins


class Operation(NamedTuple):
    """``title`` heads its progress, and ``assemble`` turns the engine's answers into its result."""

    title: str
    assemble: Callable[[Outcome], Any]


def _single(assemble: Callable[[Outcome], list[Any]]) -> Callable[[Outcome], Any]:
    return lambda outcome: assemble(outcome)[0]


OPERATIONS = {
    "read": Operation("Reading", _single(reading.assemble_readings)),
    "compare": Operation("Reading", _single(reading.assemble_comparisons)),
    "read_many": Operation("Reading", reading.assemble_readings),
    "compare_many": Operation("Reading", reading.assemble_comparisons),
    "states": Operation("Reading states", reading.assemble_states),
    "attribute": Operation("Attributing", _single(attribution.assemble_attributions)),
    "attribute_many": Operation("Attributing", attribution.assemble_attributions),
    "patch": Operation("Patching", _single(patching.assemble_patchings)),
    "patch_many": Operation("Patching", patching.assemble_patchings),
    "ledger": Operation("Tracing", _single(ledger.assemble_ledgers)),
    "ledger_many": Operation("Tracing", ledger.assemble_ledgers),
    "score": Operation("Scoring", _single(scoring.assemble_scores)),
    "score_many": Operation("Scoring", scoring.assemble_scores),
    "directions": Operation("", directions.assemble_directions),
    "steer": Operation("", directions.assemble_steering),
    "read_vectors": Operation("Reading vectors", vectors.assemble_vector_reading),
    "generate": Operation("Generating", generation.assemble_generation),
}
# Those that take any number of prompts, each as what checks its options.
MANY: dict[str, Callable[..., Many[Any]]] = {
    "read": reading.by_one_method,
    "compare": reading.Reader,
    "attribute": attribution.Attributor,
    "patch": patching.Patcher,
    "ledger": ledger.Bookkeeper,
    "score": scoring.Scorer,
}


def assemble(kind: str, outcome: Outcome, doubts: list[dict[str, Any]]) -> Any:
    """The answers to the doubts come after the operation's own results."""
    count = len(outcome.results) - len(doubts)
    warn_of_likelier_twins(doubts, outcome.results[count:], outcome.vocabulary)
    return OPERATIONS[kind].assemble(replace(outcome, results=outcome.results[:count]))
