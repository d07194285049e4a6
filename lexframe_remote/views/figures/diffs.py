"""The picture of a diff of two models."""

from __future__ import annotations

import numpy as np

from ...results.diffs import Diff
from ..registry import picture
from ..tables.diffs import heading_of
from ..text import prompt_line
from .canvas import Picture, caption, layer_axis, line_styles, new_figure

PANEL_WIDTH = 3.3


@picture.register
def diff(result: Diff) -> Picture:
    curves = {"distance": result.distance.mean(1), "kl": result.kl.mean(1)}
    if result.recovered is not None:
        curves["recovered"] = result.recovered
    figure, order = new_figure(PANEL_WIDTH * len(curves), 3), np.argsort(result.layers)
    for axes, (name, values) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        axes.plot(result.layers[order], values[order], **next(line_styles()))
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set_ylabel(result.MEASURES[name].title, fontsize=8)
        layer_axis(axes)
    figure.suptitle(prompt_line(result.prompt.text, 70), fontsize=9)
    means = ["Curves are means over the positions."] if len(result.positions) > 1 else []
    caption(figure, *heading_of(result), " ".join([*means, result.caption_of_numbers]))
    return figure
