"""Where a circuit's nodes stand and how its edges run, by Graphviz's dot. Sizes are in points."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np

from ..errors import import_extra
from ..results.edges import Circuit
from ..support.graph import OUTPUT
from .graph_files import Arc
from .text import shorten, visible

POINTS = 72
NODE_GAP, ROW_GAP = 0.09, 0.26  # inches
NAME_SIZE, TOKEN_SIZE = 9, 7.5
NODE_HEIGHT, LEAST_NODE_WIDTH = 25, 40
CHARACTER_WIDTH = 0.64  # of the font's size


class Box(NamedTuple):
    row: int
    width: float
    height: float


class Spline(NamedTuple):
    """Cubic Bézier pieces [1 + 3 n, 2], and the tip of an arrow after them."""

    controls: np.ndarray
    tip: np.ndarray


class Layout(NamedTuple):
    size: np.ndarray
    centres: dict[str, np.ndarray]
    splines: list[Spline]


def drawing_of(circuit: Circuit, arcs: list[Arc]) -> tuple[dict[str, str], dict[str, Box], Layout]:
    """Each node's token and its box, and where all of it stands."""
    labels = _token_labels(circuit, arcs)
    boxes = {name: _box(circuit, name, label) for name, label in labels.items()}
    return labels, boxes, _laid_out(boxes, [(arc.sender, arc.node) for arc in arcs])


def _token_labels(result: Circuit, arcs: list[Arc]) -> dict[str, str]:
    """For each node, in the model's order."""
    senders, tokens = {arc.sender for arc in arcs}, result.example.tokens
    labels = {
        name: f"{shorten(visible(tokens[position]), 10)} ({position})"
        for name, position in result.positions().items()
        if name in senders
    }
    return labels | {OUTPUT: ""}


def _box(result: Circuit, name: str, label: str) -> Box:
    """A block's MLP stands above its heads."""
    layer, part, _ = (result.graph.senders | result.graph.receivers)[name]
    text_width = CHARACTER_WIDTH * max(NAME_SIZE * len(name), TOKEN_SIZE * len(label))
    return Box(2 * layer + (part == "mlp"), max(LEAST_NODE_WIDTH, text_width + 8), NODE_HEIGHT)


def _laid_out(boxes: dict[str, Box], links: list[tuple[str, str]]) -> Layout:
    """Row 0 is at the bottom, and each link goes up."""
    graph = import_extra("pygraphviz", "plot").AGraph(
        directed=True, strict=False, rankdir="BT", nodesep=NODE_GAP, ranksep=ROW_GAP
    )
    rows = sorted({box.row for box in boxes.values()})
    for name, box in boxes.items():
        size = {"width": box.width / POINTS, "height": box.height / POINTS}
        graph.add_node(name, shape="box", fixedsize=True, label="", **size)
    members = [[name for name, box in boxes.items() if box.row == row] for row in rows]
    for names in members:
        graph.add_subgraph(names, rank="same")
    for lower, upper in itertools.pairwise(members):  # or dot would put some rows side by side
        graph.add_edge(lower[0], upper[0], key="rows", style="invis", weight=0)
    for key, link in enumerate(links):
        graph.add_edge(*link, key=str(key), arrowsize=0.45)
    graph.layout("dot")
    centres = {name: _points(graph.get_node(name).attr["pos"])[0] for name in boxes}
    splines = []
    for key, link in enumerate(links):
        points = _points(graph.get_edge(*link, key=str(key)).attr["pos"].removeprefix("e,"))
        splines.append(Spline(points[1:], points[0]))
    return Layout(_points(graph.graph_attr["bb"])[1], centres, splines)


def _points(text: str) -> np.ndarray:
    return np.array(text.replace(",", " ").split(), float).reshape(-1, 2)
