"""Results: immutable objects of NumPy arrays, which need neither the model nor torch."""

from ..support.records import load, save_result
from . import interventions, readings, study, vectors  # each makes its classes storable

__all__ = ["interventions", "load", "readings", "save_result", "study", "vectors"]
