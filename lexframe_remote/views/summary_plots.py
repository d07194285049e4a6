"""Pictures of summaries and scores."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..results.score import Score
from ..results.summary import Summary
from .canvas import Picture, layer_axis, line_styles, new_figure
from .effect_plots import caption, label_layers, signed_image
from .summary_sheets import counted, curves, title_of
from .text import inert, method_title, prompt_line, visible

# With more positions than this, a patching's curves become a map.
MOST_CURVES = 4


def summary(result: Summary) -> Picture:
    """Curves with their 95% bands, and where there are heads a map of blocks by heads."""
    parts = [
        (group, part) for group, part in result.leaves() if group is not None or not result.groups
    ]
    panels, has_heads = list(curves(parts[0][1])), "head_effects" in result.statistics
    count = len(panels) + (has_heads or result.kind == "Ledger")
    figure = new_figure(
        1 + 4.2 * count, max(3.8, 1.8 + 0.12 * len(result.layers) * (count > len(panels)))
    )
    axes = figure.subplots(1, count, squeeze=False)[0]
    for panel, name in zip(axes, panels, strict=False):
        if result.kind == "Patching" and result["effects"].mean.shape[1] > MOST_CURVES:
            _map(
                panel,
                result,
                result["effects"].mean,
                "position, from the end",
                -result["effects"].mean.shape[1],
            )
        else:
            _curves(panel, name, parts, len(result.methods) > 1)
    if has_heads:
        means = result["head_effects"].mean
        is_last = means.ndim == 3 and means.shape[1] > 1
        _map(
            axes[-1],
            result,
            means[:, -1] if means.ndim == 3 else means,
            "head" + ", at the last position" * is_last,
            0,
        )
    if result.kind == "Ledger":
        means = result["sources"].mean
        _map(axes[-1], result, means, "source, from the end", -means.shape[1])
    method = "" if len(result.methods) > 1 else f"{title_of(result)}, "
    figure.suptitle(f"{inert(result.info.model)}: {method}{counted(result)}", fontsize=10)
    is_cut = result.kind == "Reading" and parts[0][1]["kl"].mean.shape[1] > 1
    where = " at the last position read" * is_cut
    caption(figure, f"Means{where}, with 95% intervals over prompts. {result.caption}")
    return figure


def score(result: Score) -> Picture:
    figure = new_figure(5, 3.2)
    axes, order = figure.subplots(), np.argsort(result.layers)
    axes.plot(result.layers[order], result.log_probability[order], **next(line_styles()))
    axes.axhline(result.output_log_probability, color="black", linewidth=0.6)
    layer_axis(axes)
    axes.set_ylabel(f"log-probability of {visible(''.join(result.tokens))}")
    figure.suptitle(
        f"{prompt_line(result.prompt.text, 50)} ({method_title(result.info.method)})", fontsize=9
    )
    return figure


def _curves(
    axes: Any, name: str, parts: list[tuple[str | None, Summary]], names_methods: bool
) -> None:
    styles = line_styles()
    for group, part in parts:
        order, lines = np.argsort(part.layers), curves(part).get(name, {})
        for label, (statistic, at) in lines.items():
            mean, low, high = (
                getattr(statistic, key)[(order, *at)] for key in ("mean", "low", "high")
            )
            words: list[Any] = [
                group,
                names_methods and method_title(part.info.method),
                len(lines) > 1 and label,
            ]
            style = next(styles)
            axes.plot(
                part.layers[order],
                mean,
                label=inert(", ".join(filter(None, words))) or label,
                **style,
            )
            axes.fill_between(
                part.layers[order], low, high, color=style["color"], alpha=0.18, linewidth=0
            )
    layer_axis(axes)
    axes.set_ylabel(f"mean {name}")
    if name == "rank":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=8)


def _map(axes: Any, result: Summary, values: np.ndarray, across: str, first: int) -> None:
    extent = (first - 0.5, first + values.shape[1] - 0.5, -0.5, len(values) - 0.5)
    label = "mean share (nats)" if result.kind == "Ledger" else "mean effect (logits)"
    signed_image(axes, values, label, extent=extent)
    label_layers(axes, range(len(values)), result.layers)
    axes.set_xlabel(across)
    axes.xaxis.get_major_locator().set_params(integer=True, nbins=16)
