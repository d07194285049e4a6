"""Which function turns each kind of plan into its result. Stored jobs name these kinds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import directions, effects, generation, reading
from .plan import Outcome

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
