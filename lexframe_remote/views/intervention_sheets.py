"""Attribution, patching, steering, generation and vectors as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..results.interventions import Attribution, Generation, Patching, Steering, head_name
from ..results.vectors import Directions, VectorReading
from .reading_sheets import LAYER_WIDTH, position_header
from .sheet import Cell, Sheet, full_scale, pages
from .text import (
    block_label,
    edit_line,
    inert,
    method_title,
    number,
    prompt_line,
    provenance,
    target_title,
    visible,
)

HALF_BAR = 8
VALUE_COLUMN = 8
STRONGEST_HEADS = 12
MOST_LISTED = 200


def attribution_sheets(result: Attribution, width: int) -> Iterator[Sheet]:
    largest = full_scale(result.effects)
    half = max(1, min(HALF_BAR, ((width - 2 * LAYER_WIDTH) // 3 - 9) // 2))
    rows = [
        [*_layer_cells(layer), *(Cell(_bar(effect, largest, half)) for effect in effects)]
        for layer, effects in zip(result.layers, result.effects, strict=True)
    ]
    form = "linear form" if result.linear else "difference"
    how = f"{method_title(result.info.method)}, {form}"
    notes = [result.caption]
    if result.source is not None and result.alignment:
        notes.append(
            f"Position {result.position} is paired with the source's {result.source_position}, "
            f"by {result.alignment}."
        )
    if result.embedding is not None:
        how = "direct attribution"
        notes.append(
            f"The embedding adds {result.embedding:+z.2f}, and the biases {result.bias:+z.2f}."
        )
    what = f"Effect on {target_title(result.target)} ({result.base:+.2f} at the output)"
    above = [*_heading(result), f"{what}, {how}"]
    header = ["layer", "block", "whole layer", "attention", "MLP"]
    yield Sheet(above, header, rows, notes, left=(2, 3, 4))
    if result.head_effects is not None:
        yield _strongest_heads(result.head_effects, {"layer": result.layers})


def patching_sheets(result: Patching, width: int) -> Iterator[Sheet]:
    target = target_title(result.target)
    ends = f"{target} is {result.base:+.2f} here, and {result.source:+.2f} in the source"
    source = f"source: {prompt_line(result.source_prompt.text)}"
    source += f" (paired by {result.alignment})" if result.alignment else ""
    yield Sheet([*_heading(result), source, ends, result.caption])
    tables = {
        f"Change in the target when the {result.part} is patched": (result.effects, "+z.2f"),
        "KL from the unpatched output": (result.kl, ".2f"),
    }
    for title, (values, form) in tables.items():
        largest = full_scale(values)
        for page in pages(len(result.positions), (width - 2 * LAYER_WIDTH) // VALUE_COLUMN):
            header = [
                position_header(result.prompt.tokens, result.positions[j], VALUE_COLUMN - 1)
                for j in page
            ]
            rows = [
                [
                    *_layer_cells(layer),
                    *(Cell(f"{number(each[j], form):>7}", each[j] / largest) for j in page),
                ]
                for layer, each in zip(result.layers, values, strict=True)
            ]
            yield Sheet([title], ["layer", "block", *header], rows)
    if result.head_effects is not None:
        yield _strongest_heads(
            result.head_effects, {"layer": result.layers, "position": result.positions}
        )


def steering_sheets(result: Steering, width: int) -> Iterator[Sheet]:
    how = f"{method_title(result.info.method)} {result.direction}"
    how += f" ({result.solver})" if result.solver else ""
    above = [
        *_heading(result),
        f"{target_title(result.target)} at layer {result.layer}, by the {how}",
    ]
    if result.flipped:
        above.append(
            f"Flipped at a step of {result.step:.3f} |x|, with side {result.side:.3f} nats."
        )
    else:
        above.append("It did not flip at any step up to |x|. The closest step is shown.")
    rows = [
        [
            cell
            for when in (0, 1)
            for cell in (
                Cell(
                    visible(result.tokens[when, k]),
                    strong=result.ids[when, k] == result.target.ids[0],
                ),
                Cell(f"{result.probs[when, k]:.3f}", result.probs[when, k]),
            )
        ]
        for k in range(result.ids.shape[1])
    ]
    note = "Side is the KL among the other tokens, with these two left out."
    yield Sheet(above, ["before", "", "after", ""], rows, [note], left=(0, 2))


def generation_sheets(result: Generation, width: int) -> Iterator[Sheet]:
    rows = [[Cell(f"with {edit_line(edit)}"), Cell("")] for edit in result.info.edits]
    rows.append([Cell("continuation"), Cell(prompt_line(result.text, 10_000))])
    yield Sheet(_heading(result), ["", ""], rows, left=(0, 1))


def directions_sheets(result: Directions, width: int) -> Iterator[Sheet]:
    norms = np.linalg.norm(result.vectors, axis=-1)
    title = f"Norm of each {result.kind} vector, {method_title(result.info.method)}"
    yield Sheet(_heading(result))
    for page in pages(len(result.ids), (width - LAYER_WIDTH) // 12):
        rows = [
            [Cell(str(layer)), *(Cell(number(each[j], ".3g")) for j in page)]
            for layer, each in zip(result.layers, norms, strict=True)
        ]
        yield Sheet([title], ["layer", *(visible(result.tokens[j]) for j in page)], rows)


def vector_sheets(result: VectorReading, width: int) -> Iterator[Sheet]:
    count = len(result.kl)
    rows = [
        [
            Cell(inert(result.names[i])),
            *(
                Cell(" ".join(map(visible, each.tokens[i])))
                for each in (result.promoted, result.suppressed)
            ),
        ]
        for i in range(min(count, MOST_LISTED))
    ]
    more = [f"The first {MOST_LISTED} of {count}; files and JSON have all."] * (count > MOST_LISTED)
    above = [
        *_heading(result),
        f"Vectors at layer {result.layer}, {method_title(result.info.method)}",
    ]
    yield Sheet(above, ["vector", "promoted", "suppressed"], rows, more, left=(1, 2))


def _heading(result: Any) -> list[str]:
    return [prompt_line(result.prompt.text), provenance(result.info)]


def _layer_cells(layer: int) -> list[Cell]:
    return [Cell(str(layer)), Cell(block_label(layer))]


def _bar(effect: float, largest: float, half: int) -> str:
    if np.isnan(effect):
        return "-"
    bar = "█" * round(abs(effect) / largest * half)
    left, right = (bar, "") if effect < 0 else ("", bar)
    return f"{effect:+z7.2f} {left:>{half}}│{right:<{half}}"


def _strongest_heads(effects: np.ndarray, axes: dict[str, np.ndarray]) -> Sheet:
    defined = min(STRONGEST_HEADS, np.isfinite(effects).sum())
    order = np.argsort(-np.abs(effects), axis=None)[:defined]
    rows = []
    for *place, head in zip(*np.unravel_index(order, effects.shape), strict=True):
        labels = [each[index] for each, index in zip(axes.values(), place, strict=True)]
        bar = _bar(effects[(*place, head)], full_scale(effects), HALF_BAR)
        name = head_name(labels[0], head)
        rows.append([*(Cell(str(label)) for label in (*labels, name)), Cell(bar)])
    title = "The strongest heads, named block.head as in papers"
    return Sheet([title], [*axes, "head", "effect"], rows, left=(len(axes) + 1,))
