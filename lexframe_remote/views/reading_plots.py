"""Pictures of readings."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import InputError, warn
from ..results.readings import Comparison, Reading
from .canvas import Picture, kl_scale, layer_axis, line_styles, new_figure
from .text import method_title, prompt_line, shorten, visible

# More columns than this cannot be read at the width of a page.
MOST_POSITIONS = 24
CELL_WIDTH, CELL_HEIGHT = 0.62, 0.17
SHADES = "Blues"


def grid(comparison: Comparison) -> Picture:
    """Layers by positions for each method; for a single position, layers by methods."""
    first = comparison.first
    if len(first.positions) > MOST_POSITIONS:
        warn(
            f"The grid shows the last {MOST_POSITIONS} of {len(first.positions)} positions. Read "
            "fewer to choose them, or use the HTML page, which has all."
        )
    shown = range(len(first.positions))[-MOST_POSITIONS:]
    if len(shown) == 1:
        panels = {
            "": [(reading, 0, method_title(method)) for method, reading in comparison.items()]
        }
    else:
        inputs = first.prompt.tokens[first.positions]
        panels = {
            method_title(method): [
                (reading, j, f"{shorten(visible(inputs[j]), 9)}\n{first.positions[j]}")
                for j in shown
            ]
            for method, reading in comparison.items()
        }
    columns = len(next(iter(panels.values())))
    width = max(5.0, 1.5 + CELL_WIDTH * columns * (1.8 if len(shown) == 1 else 1))
    figure = new_figure(
        width, max(2.6, 0.5 + len(panels) * (0.8 + CELL_HEIGHT * len(first.layers)))
    )
    axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for each, (title, content) in zip(axes, panels.items(), strict=True):
        image = _draw_grid(each, content, 16 if len(shown) == 1 else 9)
        each.set_title(title, fontsize=9)
    label = "probability\n(bold: the model's answer)"
    figure.colorbar(
        image, ax=axes, label=label, shrink=min(1, 1.5 / len(panels)), aspect=40, pad=0.01
    )
    return _titled(figure, first)


def tracked(comparison: Comparison) -> Picture:
    """At the last position that was read."""
    first = comparison.first
    if not len(first.tracked_ids):
        raise InputError("No token was tracked. Read again with --track (track=).")
    figure = new_figure(max(5, 1.2 + 2.4 * len(comparison)), 3)
    axes = figure.subplots(1, len(comparison), sharey=True, squeeze=False)[0]
    for each, (method, reading) in zip(axes, comparison.items(), strict=True):
        lines = [
            _over_depth(each, reading, probability, style)
            for probability, style in zip(
                reading.tracked_probability[:, -1].T, line_styles(), strict=False
            )
        ]
        each.set(title=method_title(method), ylim=(-0.02, 1.02))
    axes[0].set_ylabel(f"probability at position {first.positions[-1]}")
    figure.legend(
        lines, list(map(visible, first.tracked_tokens)), loc="outside right center", frameon=False
    )
    return _titled(figure, first)


def kl(comparison: Comparison) -> Picture:
    figure = new_figure(5, 3.2)
    axes = figure.subplots()
    for (method, reading), style in zip(comparison.items(), line_styles(), strict=False):
        _over_depth(axes, reading, reading.kl.mean(1), style).set_label(method_title(method))
    kl_scale(axes)
    axes.set_ylabel("mean KL from the output (nats)")
    axes.legend(frameon=False, fontsize=8)
    return _titled(figure, comparison.first)


def _draw_grid(axes: Any, columns: list[tuple[Reading, int, str]], room: int) -> Any:
    probs = np.stack([each.probs[:, j, 0] for each, j, _ in columns], axis=1)
    image = axes.imshow(probs, cmap=SHADES, vmin=0, vmax=1, aspect="auto", origin="lower")
    for i, x in np.ndindex(probs.shape):
        reading, j, _ = columns[x]
        style = {
            "color": "white" if probs[i, x] > 0.6 else "black",
            "weight": "bold" if reading.ids[i, j, 0] == reading.output_ids[j, 0] else "normal",
        }
        token = shorten(visible(reading.tokens[i, j, 0]), room)
        axes.text(x, i, token, ha="center", va="center", fontsize=6.5, in_layout=False, **style)
    axes.set_xticks(range(len(columns)), [label for _, _, label in columns], fontsize=7)
    axes.set_yticks(range(len(probs)), columns[0][0].layers, fontsize=7)
    axes.set_ylabel("layer")
    return image


def _over_depth(axes: Any, reading: Reading, values: np.ndarray, style: dict[str, Any]) -> Any:
    order = [i for i in np.argsort(reading.layers) if not np.isnan(values[i])]
    layer_axis(axes)
    return axes.plot(reading.layers[order], values[order], **style)[0]


def _titled(figure: Picture, reading: Reading) -> Picture:
    figure.suptitle(prompt_line(reading.prompt.text, int(12 * figure.get_figwidth())), fontsize=9)
    return figure
