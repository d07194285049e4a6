"""Results: immutable objects of NumPy arrays, which need neither the model nor torch."""

from ..support.records import load, save_result
from . import (  # each makes its classes storable
    circuits,
    diffs,
    edges,
    examples,
    interventions,
    ledger,
    readings,
    score,
    shards,
    steering,
    study,
    summary,
    vectors,
)

__all__ = [
    "circuits",
    "diffs",
    "edges",
    "examples",
    "interventions",
    "ledger",
    "load",
    "readings",
    "save_result",
    "score",
    "shards",
    "steering",
    "study",
    "summary",
    "vectors",
]
