"""Pictures of readings."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D

from ...context import warn
from ...errors import InputError
from ...results.readings import Comparison, Reading
from ...support.selection import PLOT_KINDS, one_of
from ..registry import picture, picture_of_kind
from ..text import (
    appended_note,
    band_title,
    edit_lines,
    has_probabilities,
    is_about_words,
    method_title,
    prompt_line,
    shorten,
    visible,
)
from .canvas import (
    MOST_LABELS,
    Picture,
    caption,
    kl_scale,
    label_positions,
    layer_axis,
    legend,
    line_styles,
    new_figure,
    rank_scale,
)

# More columns than this cannot be read at the width of a page.
MOST_POSITIONS = 24
CELL_WIDTH, CELL_HEIGHT = 0.62, 0.17
SHADES = "Blues"
WORST_RANK = 10_000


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
    if len(shown) < len(first.positions):
        figure.supxlabel(f"The last {len(shown)} of {len(first.positions)} positions", fontsize=8)
    label = "probability\n(bold: the model's answer)"
    figure.colorbar(
        image, ax=axes, label=label, shrink=min(1, 1.5 / len(panels)), aspect=40, pad=0.01
    )
    return _titled(figure, first)


def tracked(comparison: Comparison) -> Picture:
    """At the last position that was read."""
    first = comparison.first
    _require_tracked(first)
    figure = new_figure(max(5, 1.2 + 2.4 * len(comparison)), 3)
    are_alike = all(has_probabilities(reading.info) for reading in comparison.values())
    axes = figure.subplots(1, len(comparison), sharey=are_alike, squeeze=False)[0]
    for each, (method, reading) in zip(axes, comparison.items(), strict=True):
        is_ranked = not has_probabilities(reading.info)
        values = reading.tracked_rank if is_ranked else reading.tracked_probability
        lines = [
            _over_depth(each, reading, curve, style)
            for curve, style in zip(values[:, -1].T, line_styles(), strict=False)
        ]
        each.set_title(method_title(method))
        if is_ranked:
            rank_scale(each)
        else:
            each.set_ylim(-0.02, 1.02)
        if each is axes[0] or not are_alike:
            each.set_ylabel(
                f"{'rank' if is_ranked else 'probability'} at position {first.positions[-1]}"
            )
    legend(figure, zip(map(visible, first.tracked_tokens), lines, strict=True))
    return _titled(figure, first)


def rank(comparison: Comparison) -> Picture:
    """Each tracked token's rank by layer and position, for each method. All positions are shown."""
    first = comparison.first
    _require_tracked(first)
    count, tokens = len(first.positions), first.tracked_tokens
    width, height = max(3.0, 0.6 + 0.16 * min(count, MOST_LABELS)), 1.3 + 0.06 * len(first.layers)
    panels = [(method, column) for column in range(len(tokens)) for method in comparison]
    across = len(comparison) if width * len(comparison) < 13 else 1
    figure = new_figure(1.5 + width * across, 1 + height * len(panels) / across)
    axes = figure.subplots(len(panels) // across, across, sharex=True, sharey=True, squeeze=False)
    for each, (method, column) in zip(axes.flat, panels, strict=True):
        ranks = comparison[method].tracked_rank[..., column]
        each.set_facecolor("#bbbbbb")
        image = each.imshow(
            ranks, "viridis_r", "log", aspect="auto", vmin=1, vmax=WORST_RANK, origin="lower"
        )
        each.set_title(
            f"{shorten(visible(tokens[column]), 24)}, {method_title(method)}", fontsize=9
        )
        label_positions(each, first.prompt, first.positions)
    rows = range(0, len(first.layers), -(-len(first.layers) // 8))
    for each in axes[:, 0]:
        each.set_yticks(rows, first.layers[rows], fontsize=7)
        each.set_ylabel("layer")
    figure.colorbar(image, ax=axes, label="rank", extend="max", format="{x:g}").ax.invert_yaxis()
    return _titled(figure, first)


def words(comparison: Comparison) -> Picture:
    """A row for each position, with the words that stand out there."""
    first, count = comparison.first, 5
    height = 0.6 + 0.2 * len(first.positions)
    figure = new_figure(7.5, 0.8 + len(comparison) * height)
    axes = figure.subplots(len(comparison), squeeze=False)[:, 0]
    for each, (method, reading) in zip(axes, comparison.items(), strict=True):
        weights = np.zeros((len(first.positions), count))
        for j, found in enumerate(reading.standing_out(count=count)):
            for k, (word, weight, _) in enumerate(found):
                weights[j, k], colour = weight, "white" if weight > 0.6 else "black"
                style = {"ha": "center", "va": "center", "fontsize": 8, "color": colour}
                each.text(k, j, shorten(visible(word), 16), in_layout=False, **style)
        image = each.imshow(weights, cmap=SHADES, vmin=0, vmax=1, aspect="auto")
        labels = [f"{shorten(visible(first.prompt.tokens[t]), 14)} {t}" for t in first.positions]
        each.set_yticks(range(len(labels)), labels, fontsize=8)
        each.set_xticks([])
        each.set_title(f"{band_title(reading)}, {method_title(method)}", fontsize=9)
    figure.colorbar(image, ax=axes, label="mean of 1 / place", aspect=40, pad=0.01)
    return _titled(figure, first)


def kl(comparison: Comparison) -> Picture:
    readings = {name: each for name, each in comparison.items() if has_probabilities(each.info)}
    if not readings:
        raise InputError(
            "A state in another text has no KL to this output. Plot its rank or words."
        )
    figure = new_figure(5, 3.2)
    axes = figure.subplots()
    for (method, reading), style in zip(readings.items(), line_styles(), strict=False):
        _over_depth(axes, reading, reading.kl.mean(1), style).set_label(method_title(method))
    kl_scale(axes)
    axes.set_ylabel("mean KL from the output (nats)")
    axes.legend(frameon=False, fontsize=8)
    return _titled(figure, comparison.first)


def _require_tracked(reading: Reading) -> None:
    if not len(reading.tracked_ids):
        raise InputError("No token was tracked. Read again with --track (track=).")


def _draw_grid(axes: Axes, columns: list[tuple[Reading, int, str]], room: int) -> AxesImage:
    probs = np.stack([each.probs[:, j, 0] for each, j, _ in columns], axis=1)
    probs[:, [not has_probabilities(each.info) for each, _, _ in columns]] = 0
    image = axes.imshow(probs, cmap=SHADES, vmin=0, vmax=1, aspect="auto", origin="lower")
    for i, x in np.ndindex(probs.shape):
        reading, j, _ = columns[x]
        font = {
            "color": "white" if probs[i, x] > 0.6 else "black",
            "weight": "bold" if reading.ids[i, j, 0] == reading.output_ids[j, 0] else "normal",
        }
        token = shorten(visible(reading.tokens[i, j, 0]), room)
        axes.text(x, i, token, font, ha="center", va="center", fontsize=6.5, in_layout=False)
    axes.set_xticks(range(len(columns)), [label for _, _, label in columns], fontsize=7)
    axes.set_yticks(range(len(probs)), columns[0][0].layers, fontsize=7)
    axes.set_ylabel("layer")
    return image


def _over_depth(axes: Axes, reading: Reading, values: np.ndarray, style: dict[str, Any]) -> Line2D:
    order = [i for i in np.argsort(reading.layers) if not np.isnan(values[i])]
    layer_axis(axes)
    return axes.plot(reading.layers[order], values[order], **style)[0]


def _titled(figure: Picture, reading: Reading) -> Picture:
    figure.suptitle(prompt_line(reading.prompt.text, int(12 * figure.get_figwidth())), fontsize=9)
    caption(
        figure, figure.get_supxlabel(), *appended_note(reading.prompt), *edit_lines(reading.info)
    )
    return figure


KINDS = {"grid": grid, "tracked": tracked, "rank": rank, "kl": kl, "words": words}


@picture_of_kind.register
def of_kind(result: Reading | Comparison, kind: str) -> Picture:
    return KINDS[one_of(kind, PLOT_KINDS, "plot")](result.as_comparison())


@picture.register
def of_usual_kind(result: Reading | Comparison) -> Picture:
    comparison = result.as_comparison()
    is_wide = len(comparison.first.positions) > 1
    if len(comparison.first.tracked_ids):
        return rank(comparison) if is_wide else tracked(comparison)
    if is_wide and all(map(is_about_words, comparison.values())):
        return words(comparison)
    return grid(comparison)
