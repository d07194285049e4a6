"""Which picture shows which result. matplotlib is optional, and is imported on first use."""

from __future__ import annotations

from typing import Any

from ..errors import InputError, import_extra
from ..results.interventions import Attribution, Patching
from ..results.ledger import Ledger
from ..results.readings import Comparison, Reading
from ..results.score import Score
from ..results.study import Study
from ..results.summary import Summary
from ..support.selection import PLOT_KINDS, one_of
from .text import is_about_words


def figure_of(result: Any, kind: str | None) -> Any:
    import_extra("matplotlib", "plot")
    from . import canvas, effect_plots, reading_plots, summary_plots

    if isinstance(result, Reading | Comparison):
        comparison = result.as_comparison()
        following = "tracked" if len(comparison.first.positions) == 1 else "rank"
        is_wide = len(comparison.first.positions) > 1
        usual = "words" if is_wide and all(map(is_about_words, comparison.values())) else "grid"
        usual = following if len(comparison.first.tracked_ids) else usual
        kind = one_of(kind or usual, PLOT_KINDS, "plot")
        return canvas.finish(getattr(reading_plots, kind)(comparison))
    if kind is not None:
        raise InputError("Only readings have several kinds of plot. Leave the kind out.")
    draw: dict[type, Any] = {
        Attribution: effect_plots.attribution,
        Ledger: effect_plots.ledger,
        Patching: effect_plots.patching,
        Score: summary_plots.score,
        Summary: summary_plots.summary,
        Study: effect_plots.study,
    }
    return canvas.finish(draw[type(result)](result))
