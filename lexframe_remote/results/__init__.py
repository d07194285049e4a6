"""Results: immutable objects of NumPy arrays, which need neither the model nor torch."""

from ..support.records import load, save_result
from . import (  # each makes its classes storable
    interventions,
    ledger,
    readings,
    score,
    study,
    summary,
    vectors,
)

__all__ = [
    "interventions",
    "ledger",
    "load",
    "readings",
    "save_result",
    "score",
    "study",
    "summary",
    "vectors",
]
