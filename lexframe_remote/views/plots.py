"""Which picture shows which result. matplotlib is optional, and is imported on first use."""

from __future__ import annotations

from typing import Any

from ..errors import InputError, import_extra
from ..results.interventions import Attribution, Patching
from ..results.readings import Comparison, Reading
from ..results.study import Study
from ..support.selection import PLOT_KINDS, one_of


def figure_of(result: Any, kind: str | None) -> Any:
    import_extra("matplotlib", "plot")
    from . import canvas, effect_plots, reading_plots

    if isinstance(result, Reading | Comparison):
        comparison = result.as_comparison()
        follows_tokens = len(comparison.first.tracked_ids) and len(comparison.first.positions) == 1
        kind = one_of(kind or ("tracked" if follows_tokens else "grid"), PLOT_KINDS, "plot")
        return canvas.finish(getattr(reading_plots, kind)(comparison))
    if kind is not None:
        raise InputError("Only readings have several kinds of plot. Leave the kind out.")
    draw: dict[type, Any] = {
        Attribution: effect_plots.attribution,
        Patching: effect_plots.patching,
        Study: effect_plots.study,
    }
    return canvas.finish(draw[type(result)](result))
