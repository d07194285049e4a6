"""Which tables show which result."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from ..results.interventions import Attribution, Generation, Patching, Steering
from ..results.ledger import Ledger
from ..results.readings import Comparison, Reading
from ..results.score import Score
from ..results.study import Study
from ..results.summary import Summary
from ..results.vectors import Directions, VectorReading
from . import intervention_sheets as interventions
from .ledger_sheets import ledger_sheets
from .reading_sheets import reading_sheets
from .sheet import Sheet
from .study_sheets import study_sheets
from .summary_sheets import score_sheets, summary_sheets

MAKERS: dict[type, Callable[[Any, int], Iterable[Sheet]]] = {
    Attribution: interventions.attribution_sheets,
    Directions: interventions.directions_sheets,
    Generation: interventions.generation_sheets,
    Ledger: ledger_sheets,
    Patching: interventions.patching_sheets,
    Steering: interventions.steering_sheets,
    Score: score_sheets,
    Study: study_sheets,
    Summary: summary_sheets,
    VectorReading: interventions.vector_sheets,
}


def sheets_of(result: Any, width: int, top_k: int = 1) -> list[Sheet]:
    if isinstance(result, Reading | Comparison):
        return reading_sheets(result.as_comparison(), width, top_k)
    return [result] if isinstance(result, Sheet) else list(MAKERS[type(result)](result, width))
