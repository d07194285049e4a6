"""The picture of a circuit, and the curve of its faithfulness."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, PathPatch, Polygon
from matplotlib.path import Path

from ...errors import InputError
from ...results.edges import Circuit, Faithfulness, pairs_of
from ...support.graph import EMBEDDING, OUTPUT
from ...support.metrics import words_of
from ..circuit_layout import NAME_SIZE, POINTS, TOKEN_SIZE, Box, Spline, drawing_of
from ..graph_files import Arc, arcs_of
from ..registry import picture, picture_of_kind
from ..tables.edges import numbers_of
from ..text import edit_lines, inert, prompt_line
from .canvas import COLOURS, Picture, caption, colour_by_sign, kl_scale, legend, new_figure

MOST_EDGES = 400
THINNEST, THICKEST = 0.45, 3.6
MARGIN, LEGEND_WIDTH = 6, 1.7  # points, and inches
# By a head's input. An edge into an MLP, a whole mixer or the output is drawn as one into a value.
DASHES: dict[str, Any] = {"q": (0, (3.5, 1.6)), "k": (0, (1, 1.3))}
FILLS = {"head": "#ffffff", "mlp": "#e8e8e8", "end": "#fbf0cf"}


@picture_of_kind.register
def circuit(result: Circuit, count: int) -> Picture:
    arcs = arcs_of(result, count)
    if not arcs:
        raise InputError(
            f"The top {count} edges hold no way from the embedding to the output. Draw more."
        )
    if len(arcs) > MOST_EDGES:
        raise InputError(f"A picture holds {MOST_EDGES} edges at most. Draw fewer, or export them.")
    labels, boxes, layout = drawing_of(result, arcs)
    width, height = (layout.size + 2 * MARGIN) / POINTS
    figure = new_figure(max(width, 4) + LEGEND_WIDTH, height + 0.6)
    axes = figure.subplots()
    axes.set(xlim=(-MARGIN, layout.size[0] + MARGIN), ylim=(-MARGIN, layout.size[1] + MARGIN))
    axes.set_axis_off()
    largest = max(abs(arc.score) for arc in arcs) or 1
    for arc, spline in sorted(
        zip(arcs, layout.splines, strict=True), key=lambda e: abs(e[0].score)
    ):
        _draw_edge(axes, arc, spline, abs(arc.score) / largest)
    for name, label in labels.items():
        _draw_node(axes, name, label, boxes[name], layout.centres[name])
    legend(figure, _legend(largest), fontsize=8, handlelength=2.6)
    figure.suptitle(f"{inert(result.info.model)}: a circuit of {len(arcs)} edges", fontsize=11)
    caption(
        figure,
        f"The top {count} of {len(result.graph):,} edges, less dead ends. Depth goes upward. "
        f"{inert(result.caption)} Under each node is the token, with its position, at which its "
        f"write matters most, over the {pairs_of(result.alike)} as long as "
        f"“{prompt_line(result.example.text, 120)}”.",
        *edit_lines(result.info),
    )
    return figure


@picture.register
def faithfulness(result: Faithfulness) -> Picture:
    order = np.argsort(result.sizes)
    sizes, figure = result.sizes[order], new_figure(7.5, 3.2)
    of_metric, of_kl = figure.subplots(1, 2)
    style: dict[str, Any] = {"color": COLOURS[0], "marker": "."}
    of_metric.plot(sizes, result.faithfulness[order], **style)
    bounds = (result.low[order], result.high[order])
    if len(sizes) > 1:
        of_metric.fill_between(sizes, *bounds, color=COLOURS[0], alpha=0.18, linewidth=0)
    else:
        of_metric.vlines(sizes, *bounds, color=COLOURS[0])
    of_kl.plot(sizes, result.kl[order], **style)
    for axes, level in ((of_metric, 0), (of_metric, 1), (of_kl, result.empty_kl)):
        axes.axhline(level, color="black", linewidth=0.6)
    kl_scale(of_kl)
    of_kl.set_ylim(top=2 * max(result.empty_kl, *result.kl) or None)
    for axes, label in ((of_metric, "faithfulness"), (of_kl, "KL (nats)")):
        axes.set_xscale("log" if sizes[0] else "symlog")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        axes.set(xlabel=f"top edges, of {len(result.graph):,}", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
    title = f"{result.info.model}: the {words_of(result.metric).title}, {pairs_of(result.count)}"
    figure.suptitle(inert(title), fontsize=10)
    caption(
        figure,
        f"{inert(result.caption)} The band is a 95% interval.",
        *numbers_of(result),
        *edit_lines(result.info),
    )
    return figure


def _draw_node(axes: Axes, name: str, label: str, box: Box, centre: np.ndarray) -> None:
    kind = "end" if name in (EMBEDDING, OUTPUT) else "mlp" if name.endswith("mlp") else "head"
    x, y = centre
    corner = (x - box.width / 2, y - box.height / 2)
    shape = f"round,pad=0,rounding_size={1 if kind == 'mlp' else 6}"
    style: dict[str, Any] = {"facecolor": FILLS[kind], "edgecolor": "#333333", "linewidth": 0.7}
    axes.add_patch(FancyBboxPatch(corner, box.width, box.height, shape, zorder=3, **style))
    text: dict[str, Any] = {"ha": "center", "va": "center", "zorder": 4}
    axes.text(x, y + 4.5 * bool(label), name, size=NAME_SIZE, weight="bold", **text)
    axes.text(x, y - 6, label, size=TOKEN_SIZE, **text)


def _draw_edge(axes: Axes, arc: Arc, spline: Spline, strength: float) -> None:
    (colour,) = colour_by_sign([arc.score])
    codes = [Path.MOVETO, *[Path.CURVE4] * (len(spline.controls) - 1)]
    line = _line(strength, arc.input)
    axes.add_patch(PathPatch(Path(spline.controls, codes), fill=False, color=colour, **line))
    base = spline.controls[-1]
    along = (spline.tip - base) / (np.linalg.norm(spline.tip - base) or 1)
    across = np.array([-along[1], along[0]]) * (1.2 + 0.6 * line["linewidth"])
    corners = np.array([base + across, spline.tip, base - across])
    axes.add_patch(Polygon(corners, color=colour, linewidth=0, alpha=line["alpha"]))


def _line(strength: float, head_input: str = "") -> dict[str, Any]:
    """The width grows with the root of the score, so that weak edges can still be told apart."""
    return {
        "linewidth": max(THINNEST, THICKEST * strength**0.5),
        "linestyle": DASHES.get(head_input, "solid"),
        "alpha": 0.6 + 0.35 * strength**0.5,
    }


def _legend(largest: float) -> list[tuple[str, Artist]]:
    def sample(strength: float, head_input: str = "", colour: str = "#333333") -> Artist:
        return Line2D([], [], color=colour, **_line(strength, head_input))

    positive, negative = colour_by_sign([1, -1])
    return [
        ("head", Patch(facecolor=FILLS["head"], edgecolor="#333333", linewidth=0.7)),
        ("MLP", Patch(facecolor=FILLS["mlp"], edgecolor="#333333", linewidth=0.7)),
        ("to a query", sample(0.15, "q")),
        ("to a key", sample(0.15, "k")),
        ("to a value,\nor no head", sample(0.15)),
        ("positive", sample(0.3, colour=positive)),
        ("negative", sample(0.3, colour=negative)),
        *((f"score ±{largest * share:.2g}", sample(share)) for share in (1, 0.25, 0.04)),
    ]
