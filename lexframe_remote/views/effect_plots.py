"""Pictures of attribution, patching, ledgers and studies."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from ..results.interventions import Attribution, Patching
from ..results.ledger import Ledger
from ..results.study import Study
from .canvas import (
    COLOURS,
    MOST_LABELS,
    Picture,
    kl_scale,
    label_positions,
    layer_axis,
    line_styles,
    new_figure,
)
from .ledger_sheets import measure_of
from .sheet import full_scale
from .text import block_label, inert, method_title, target_title

SIGNED_SHADES = "RdBu"


def attribution(result: Attribution) -> Picture:
    has_heads = result.head_effects is not None
    figure = new_figure(7 + 3 * has_heads, max(3.2, 1.6 + 0.13 * len(result.layers)))
    axes = figure.subplots(1, 3 + has_heads, sharey=True)
    limit = 1.05 * full_scale(result.effects)
    for each, title, effects in zip(
        axes, ("whole layer", "attention", "MLP"), result.effects.T, strict=False
    ):
        each.barh(result.layers, effects, color=[COLOURS[int(effect < 0)] for effect in effects])
        each.axvline(0, color="black", linewidth=0.6)
        each.set(title=title, xlabel="effect (logits)", xlim=(-limit, limit))
        each.spines[["top", "right"]].set_visible(False)
    if result.head_effects is not None:
        extent = (-0.5, result.head_effects.shape[1] - 0.5, 0.5, len(result.layers) + 0.5)
        signed_image(axes[3], result.head_effects, "effect (logits)", extent=extent)
        axes[3].set(title="heads", xlabel="head")
        axes[3].xaxis.get_major_locator().set_params(integer=True)
    label_layers(axes[0], result.layers, result.layers)
    caption(figure, result.caption)
    figure.suptitle(f"Effect on {target_title(result.target)}, {method_title(result.info.method)}")
    return figure


def patching(result: Patching) -> Picture:
    count, has_heads = len(result.positions), result.head_effects is not None
    width = max(4.5, 2 + 0.2 * min(count, MOST_LABELS))
    figure = new_figure(width + 3 * has_heads, max(3.8, 2.3 + 0.13 * len(result.layers)))
    ratios = [width, 3][: 1 + has_heads]
    axes = figure.subplots(1, len(ratios), sharey=True, squeeze=False, width_ratios=ratios)[0]
    signed_image(axes[0], result.effects, "change (logits)")
    label_positions(axes[0], result)
    label_layers(axes[0], range(len(result.layers)), result.layers)
    caption(figure, result.caption)
    if result.head_effects is not None:
        signed_image(axes[1], result.head_effects[:, -1], "change (logits)")
        axes[1].set_xlabel(f"head, at position {result.positions[-1]}")
        axes[1].xaxis.get_major_locator().set_params(integer=True)
    figure.suptitle(f"Patching the {result.part}: {target_title(result.target)}", fontsize=10)
    return figure


def ledger(book: Ledger) -> Picture:
    """Layers by sources, beside the steps. An unsplit layer is grey."""
    count, has_sinks = book.position + 1, bool((np.abs(book.sinks) > 0.005).any())
    width = max(3.5, 1.5 + 0.2 * min(count, MOST_LABELS))
    figure = new_figure(width + 3, max(3.8, 2.3 + 0.13 * len(book.layers)))
    steps, sources = figure.subplots(1, 2, sharey=True, width_ratios=[2, width])
    signed_image(sources, np.c_[book.sources, book.sinks][:, : count + has_sinks], "share (nats)")
    label_positions(sources, book, np.arange(count))
    if has_sinks:
        sources.set_xticks([count], ["sink"], minor=True, rotation=90, fontsize=7)
    label_layers(steps, range(len(book.layers)), book.layers)
    steps.barh(book.layers - 1, book.steps, color=[COLOURS[int(step < 0)] for step in book.steps])
    steps.axvline(0, color="black", linewidth=0.6)
    steps.set_xlabel("step (nats)")
    steps.spines[["top", "right"]].set_visible(False)
    caption(figure, book.caption + " Grey layers are unsplit." * bool(book.unsplit.any()))
    figure.suptitle(measure_of(book), fontsize=10)
    return figure


def study(result: Study) -> Picture:
    """A panel for each statistic that varies by layer, with its 95% band."""
    panels: dict[str, dict[str, Any]] = {}
    for method, statistics in result.methods.items():
        for name, statistic in statistics.items():
            if "by_layer" in statistic:
                panels.setdefault(name, {})[method] = statistic["by_layer"]
    figure = new_figure(2 + 3 * len(panels), 3.3)
    styles, lines = dict(zip(result.methods, line_styles(), strict=False)), {}
    every_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (name, curves) in zip(every_axes, panels.items(), strict=True):
        for method, curve in curves.items():
            table = np.array([result.layers, curve["mean"], curve["low"], curve["high"]], float)
            layers, mean, low, high = table[:, ~np.isnan(table[1])]
            lines[inert(method)] = axes.plot(layers, mean, **styles[method])[0]
            axes.fill_between(
                layers, low, high, color=styles[method]["color"], alpha=0.15, linewidth=0
            )
        if name == "kl":
            kl_scale(axes)
        layer_axis(axes)
        axes.set_ylabel(name)
    figure.legend(lines.values(), lines, loc="outside right center", frameon=False, fontsize=8)
    figure.suptitle(f"{result.name}: {inert(result.info.model)}", fontsize=10)
    return figure


def label_layers(axes: Any, places: Any, layers: np.ndarray) -> None:
    axes.set_yticks(places, [f"{layer} ({block_label(layer)})" for layer in layers], fontsize=7)
    axes.set_ylabel("layer (block)")


def caption(figure: Picture, text: str) -> None:
    figure.supxlabel(textwrap.fill(text, int(15 * figure.get_figwidth())), fontsize=8)


def signed_image(axes: Any, values: np.ndarray, label: str, **options: Any) -> None:
    limit = full_scale(values)
    options |= {"vmin": -limit, "vmax": limit, "aspect": "auto", "origin": "lower"}
    axes.set_facecolor("#bbbbbb")  # shows through undefined cells
    axes.figure.colorbar(axes.imshow(values, cmap=SIGNED_SHADES, **options), ax=axes, label=label)
