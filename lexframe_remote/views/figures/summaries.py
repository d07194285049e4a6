"""Pictures of summaries and scores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ...errors import InputError
from ...results.base import Label
from ...results.score import Score
from ...results.summary import Summary
from ...support.metrics import unit_of
from ..registry import picture
from ..tables.summaries import (
    Curve,
    about_models,
    counted,
    curves,
    score_title,
    shown_positions,
    title_of,
)
from ..text import (
    block_label,
    edit_lines,
    inert,
    method_title,
    noise_notes,
    position_title,
    prompt_line,
    shorten,
)
from .canvas import (
    COLOURS,
    DASHES,
    Picture,
    caption,
    layer_axis,
    legend,
    line_styles,
    new_figure,
    noise_band,
    rank_scale,
)
from .circuits import attention_summary, sweep_summary
from .effects import (
    BAND,
    BAND_AND_CROSSES,
    CROSSES,
    label_layers,
    left_out_note,
    signed_image,
    strongest_positions,
)

# With more positions than this, a patching's curves become a map.
MOST_CURVES = 4
MOST_POSITION_LABELS, MOST_LAYER_TICKS = 16, 12
PANEL_WIDTH, LEGEND_WIDTH = 4.2, 2.2

Parts = list[tuple[str | None, Summary]]


@picture.register
def summary(result: Summary) -> Picture:
    """Curves with their 95% bands, and maps of the means that have a second axis."""
    leaves = [(group, part) for group, part in result.leaves() if part.count]
    parts = [leaf for leaf in leaves if leaf[0] is not None] or leaves
    if result.kind == "Sweep":
        return sweep_summary(result, parts)
    if result.kind == "Attention":
        return attention_summary(leaves[0][1])
    is_wide = result.kind == "Patching" and len(result.positions) > MOST_CURVES
    panels = (
        [] if is_wide else list(dict.fromkeys(name for _, part in parts for name in curves(part)))
    )
    maps, note = _maps(leaves[0][1], is_wide)
    if not panels and not maps:
        raise InputError("This summary has only words to show. Track a token, to plot its rank.")
    width = 1 + PANEL_WIDTH * len(panels) + 3.6 * len(maps) + (LEGEND_WIDTH if panels else 0)
    figure = new_figure(width, max(3.8, 1.8 + 0.1 * len(result.layers)) if maps else 3.8)
    axes = figure.subplots(1, len(panels) + len(maps), squeeze=False)[0]
    lines: dict[str, Any] = {}
    styles = Styles()
    for panel, name in zip(axes, panels, strict=False):
        lines |= _curves(panel, name, parts, styles)
    for panel, (values, across, labels) in zip(axes[len(panels) :], maps, strict=True):
        alike = np.array([each for each, title, _ in maps if title[:4] == across[:4]])
        _map(panel, leaves[0][1], values, across, labels, scaled_by=alike)
    if lines:
        legend(figure, lines.items(), fontsize=8)
    method = "" if len(result.methods) > 1 else f"{title_of(result)}, "
    models = inert(" and ".join(result.models) or result.info.model)
    figure.suptitle(f"{models}: {method}{counted(result)}", fontsize=10)
    means = "Curves are means over prompts, with 95% intervals. " if panels else ""
    if maps:
        over = "all prompts" if leaves[0][0] is None else inert(leaves[0][0])
        means += f"Maps are means over {over}.{note} "
    edits = dict.fromkeys(line for _, part in parts for line in edit_lines(part.info))
    marks = BAND_AND_CROSSES if panels and maps else BAND if panels else CROSSES
    noise = noise_notes(leaves[0][1].noise, result.info, f"{marks} mean")
    if noise and panels and len(parts) > 1:
        noise.append("A band is that of the noisiest group.")
    words = means + " ".join([*shown_positions(parts[0][1]), result.caption])
    caption(figure, *(about_models(result) if result.models else ()), words, *noise, *edits)
    return figure


@picture.register
def score(result: Score) -> Picture:
    figure = new_figure(5, 3.2)
    axes, order = figure.subplots(), np.argsort(result.layers)
    axes.plot(result.layers[order], result.log_probability[order], **next(line_styles()))
    axes.axhline(result.output_log_probability, color="black", linewidth=0.6)
    layer_axis(axes)
    axes.set_ylabel("nats")
    figure.suptitle(
        f"{prompt_line(result.prompt.text, 50)} ({method_title(result.info.method)})", fontsize=9
    )
    caption(
        figure, f"{score_title(result)}. The line is the model's own.", *edit_lines(result.info)
    )
    return figure


class Styles:
    """A colour for each group and method, and a dash for each of its curves."""

    def __init__(self) -> None:
        self._colours: dict[str, int] = {}
        self._dashes: dict[str, int] = {}

    def of(self, owner: str, curve: Curve) -> dict[str, Any]:
        # With one owner, its curves take the colours.
        coloured, dashed = (owner, curve.label) if owner else (curve.name, curve.label)
        colour = self._colours.setdefault(coloured, len(self._colours))
        dash = self._dashes.setdefault(dashed, len(self._dashes))
        return {"color": COLOURS[colour % len(COLOURS)], "linestyle": DASHES[dash % len(DASHES)]}


def _curves(axes: Axes, name: str, parts: Parts, styles: Styles) -> dict[str, Any]:
    """Returns the lines, by their labels."""
    has_methods = len({part.info.method for _, part in parts}) > 1
    lines = {}
    for group, part in parts:
        order = np.argsort(part.layers)
        words = [group, method_title(part.info.method) if has_methods else None]
        owner = inert(", ".join(filter(None, words)))
        for curve in curves(part).get(name, []):
            mean, low, high = (
                getattr(curve.statistic, key)[(order, *curve.at)] for key in ("mean", "low", "high")
            )
            style = styles.of(owner, curve)
            label = shorten(", ".join(filter(None, [owner, curve.label])) or "mean", 40)
            (lines[label],) = axes.plot(part.layers[order], mean, marker=".", markersize=4, **style)
            axes.fill_between(
                part.layers[order], low, high, color=style["color"], alpha=0.18, linewidth=0
            )
    layer_axis(axes)
    noise_band(axes.axhspan, max(part.noise for _, part in parts))
    if parts[0][1].of.IS_BY_BLOCK:  # as the maps beside it are numbered
        layers = np.sort(parts[0][1].layers)
        ticks = layers[:: -(-len(layers) // MOST_LAYER_TICKS)]
        axes.set_xticks(ticks, [f"{k}\n({block_label(k)})" for k in ticks], fontsize=7)
        axes.set_xlabel("layer (block)")
    axes.set_ylabel(name if name.startswith("share") else f"mean {name}")
    if name == "rank":
        rank_scale(axes)
    return lines


def _maps(
    part: Summary, has_many_positions: bool
) -> tuple[list[tuple[np.ndarray, str, Sequence[Label]]], str]:
    """Each map's values [layer, column], the title and labels of its columns; and a note."""
    maps: list[tuple[np.ndarray, str, Sequence[Label]]] = []
    if has_many_positions:
        maps.append((part["effects"].mean, "position", part.positions))
    for name, across in part.of.MAPS.items():
        maps.append((part[name].mean, across, part.positions))
    if "head_effects" not in part.statistics:
        return maps, ""
    means = part["head_effects"].mean
    heads = range(means.shape[-1])
    if means.ndim == 2:
        return [*maps, (means, "head", heads)], ""
    shown = strongest_positions(means)
    maps += [(means[:, j], f"head, {position_title(part.positions[j])}", heads) for j in shown]
    return maps, left_out_note(shown, means.shape[1])


def _map(
    axes: Axes,
    result: Summary,
    values: np.ndarray,
    across: str,
    labels: Sequence[Label],
    scaled_by: np.ndarray,
) -> None:
    signed_image(
        axes,
        values,
        "mean (nats)" if result.kind == "Ledger" else f"mean effect ({unit_of(result.metric)})",
        scaled_by,
        result.noise,
    )
    label_layers(axes, range(len(values)), result.layers)
    ticks = range(len(labels) - 1, -1, -max(1, -(-len(labels) // MOST_POSITION_LABELS)))
    texts = [shorten(inert(str(labels[j])), 16) for j in ticks]
    axes.set_xticks(ticks, texts, fontsize=7, rotation=90 if max(map(len, texts)) > 2 else 0)
    axes.set_xlabel(across)
