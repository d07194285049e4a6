"""Attribution, patching, steering, generation and vectors as tables."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from ...directions import DIRECTIONS
from ...results.interventions import Attribution, Generation, Generations, Patching
from ...results.steering import Steering
from ...results.vectors import Directions, VectorReading
from ...support.components import head_name
from ..registry import Room, tables
from ..text import (
    block_label,
    edit_lines,
    heading,
    inert,
    measured_title,
    method_title,
    noise_mark,
    noise_notes,
    number,
    prompt_line,
    target_title,
    visible,
)
from .readings import LAYER_WIDTH, position_header
from .sheet import Cell, Sheet, full_scale, pages

HALF_BAR = 8
VALUE_COLUMN = 8
STRONGEST_HEADS = 12
MOST_LISTED = 200


@tables.register
def attribution_sheets(result: Attribution, room: Room) -> Iterator[Sheet]:
    largest = full_scale(result.effects)
    half = max(
        1, min(HALF_BAR, ((room.width - 2 * LAYER_WIDTH) // 3 - 9 - (result.noise > 0)) // 2)
    )
    rows = [
        [
            *_layer_cells(layer),
            *(Cell(bar(effect, largest, half, result.noise)) for effect in effects),
        ]
        for layer, effects in zip(result.layers, result.effects, strict=True)
    ]
    form = "linear form" if result.linear else "difference"
    how = f"{method_title(result.info.method)}, {form}"
    notes = [result.caption, *noise_notes(result.noise, result.info)]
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
    if result.added is not None:
        notes.append(f"The edits of later states add {result.added:+z.2f}.")
    made = f"{result.base:+.2f} in the prediction made at position {result.position}"
    what = f"Effect on {target_title(result.target)} ({made})"
    above = [*_heading(result), f"{what}, {how}"]
    header = ["layer", "block", "whole layer", "attention", "MLP"]
    yield Sheet(above, header, rows, notes, left=(2, 3, 4))
    if result.head_effects is not None:
        yield _strongest_heads(result.head_effects, {"layer": result.layers}, result.noise)
    if result.neurons:
        yield strongest_sheet(
            "The strongest neurons", "neuron", result.effects_by_neuron(), result.noise
        )


@tables.register
def patching_sheets(result: Patching, room: Room) -> Iterator[Sheet]:
    target = measured_title(result)
    ends = f"{target} is {result.base:+.2f} here, and {result.source:+.2f} in the source"
    source = f"source: {prompt_line(result.source_prompt.text)}"
    source += f" (paired by {result.alignment})" if result.alignment else ""
    yield Sheet(
        [*_heading(result), source, ends, result.caption, *noise_notes(result.noise, result.info)]
    )
    changed = "target" if result.metric is None else "metric"
    measures = {
        f"Change in the {changed} when the {result.part} is patched": (
            result.effects,
            "+z.2f",
            result.noise,
        ),
        "KL from the unpatched output": (result.kl, ".2f", 0.0),
    }
    for title, (values, form, noise) in measures.items():
        largest = full_scale(values)
        for page in pages(len(result.positions), (room.width - 2 * LAYER_WIDTH) // VALUE_COLUMN):
            header = [
                position_header(result.prompt.tokens, result.positions[j], VALUE_COLUMN - 1)
                for j in page
            ]
            rows = [
                [
                    *_layer_cells(layer),
                    *(
                        Cell(
                            f"{number(each[j], form) + noise_mark(each[j], noise):>7}",
                            each[j] / largest,
                        )
                        for j in page
                    ),
                ]
                for layer, each in zip(result.layers, values, strict=True)
            ]
            yield Sheet([title], ["layer", "block", *header], rows)
    if result.head_effects is not None:
        yield _strongest_heads(
            result.head_effects,
            {"layer": result.layers, "position": result.positions},
            result.noise,
        )


@tables.register
def steering_sheets(result: Steering, room: Room) -> Iterator[Sheet]:
    how = f"{method_title(result.info.method)} {result.direction}"
    how += f" ({result.solver})" if result.solver else ""
    what = "Stated changes" if len(result.changes) else target_title(result.target)
    what = what if result.phrase is None else f"Toward {visible(result.phrase)}"
    above = [*_heading(result), f"{what} at layer {result.layer}, by the {how}"]
    above.append(inert(result.verdict))
    if result.moves:
        yield _phrase_sheet(result, above)
        return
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
    if len(result.changes):
        changes = [
            [
                Cell(visible(row["token"])),
                Cell(f"{row['asked']:+.2f}"),
                Cell(f"{row['change']:+.2f}"),
            ]
            for row in result.rows()
        ]
        yield Sheet(above, ["centred logit", "asked", "achieved"], changes, left=(0,))
        harm = f"The KL among the other tokens is {result.kl:.3f} nats."
        yield Sheet([], ["before", "", "after", ""], rows, [harm], left=(0, 2))
        return
    old_top = visible(result.target.tokens[1])
    notes = [
        "Side is the KL among the other tokens, with these two left out"
        + (
            "."
            if DIRECTIONS[result.direction].spares_others
            else f": the direction lowers {old_top} on purpose."
        )
    ]
    if not np.isnan(result.kl):
        fall = f"{result.probs[0, 0]:.2g} to {result.old_top_probability:.2g}"
        notes.append(
            f"{old_top} goes from {fall}. With it counted, the KL is {result.kl:.3f} nats."
        )
    yield Sheet(above, ["before", "", "after", ""], rows, notes, left=(0, 2))


def _phrase_sheet(result: Steering, above: list[str]) -> Sheet:
    moves, rows = {move.position: move for move in result.moves}, []
    for place, token in enumerate(result.phrase_tokens):
        position = result.position + place
        if (move := moves.get(position)) is None:
            cells = ["no move needed" if place < result.reached else "not reached", "", "", ""]
        else:
            outcome = "in place of" if move.flipped else "does not pass"
            numbers = [number(each, ".3f") for each in (move.step, move.side, move.kl)]
            cells = [f"{outcome} {visible(move.target.tokens[1])}", *numbers]
        rows.append([Cell(str(position)), Cell(visible(token), strong=True), *map(Cell, cells)])
    note = (
        "A move acts at the position before its token. Side is the KL among all tokens but that "
        "and the one that it passes; the last column counts that one too."
    )
    return Sheet(above, ["position", "token", "", "step", "side", "KL"], rows, [note], left=(1, 2))


@tables.register
def generation_sheets(result: Generation, room: Room) -> Iterator[Sheet]:
    rows = [[Cell(line), Cell("")] for line in edit_lines(result.info)]
    rows.append([Cell("continuation"), Cell(prompt_line(result.text, 10_000))])
    yield Sheet(_heading(result)[:2], ["", ""], rows, left=(0, 1))


@tables.register
def reply_sheets(result: Generations, room: Room) -> Iterator[Sheet]:
    for above, replies in groupby(result, key=_heading):
        rows = [[Cell(str(each.sample)), Cell(prompt_line(each.text, 10_000))] for each in replies]
        yield Sheet(above, ["sample", "continuation"], rows, left=(1,))


@tables.register
def directions_sheets(result: Directions, room: Room) -> Iterator[Sheet]:
    norms = np.linalg.norm(result.vectors, axis=-1)
    title = f"Norm of each {result.kind} vector, {method_title(result.info.method)}"
    yield Sheet(_heading(result))
    for page in pages(len(result.ids), (room.width - LAYER_WIDTH) // 12):
        rows = [
            [Cell(str(layer)), *(Cell(number(each[j], ".3g")) for j in page)]
            for layer, each in zip(result.layers, norms, strict=True)
        ]
        yield Sheet([title], ["layer", *(visible(result.tokens[j]) for j in page)], rows)


@tables.register
def vector_sheets(result: VectorReading, room: Room) -> Iterator[Sheet]:
    count, where = len(result.kl), " before its MLP" if result.before_mlp else ""
    place = "their own layers" if result.layer is None else f"layer {result.layer}"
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
    more = (
        [f"The first {MOST_LISTED} of {count}; files and JSON have all."]
        if count > MOST_LISTED
        else []
    )
    above = [
        *_heading(result),
        f"Vectors at {place}{where}, {method_title(result.info.method)}",
    ]
    yield Sheet(above, ["vector", "promoted", "suppressed"], rows, more, left=(1, 2))


def strongest_sheet(title: str, column: str, effects: dict[str, float], noise: float) -> Sheet:
    largest, listed = max(map(abs, effects.values()), default=0) or 1, list(effects.items())
    rows = [
        [Cell(name), Cell(bar(effect, largest, HALF_BAR, noise))]
        for name, effect in listed[:MOST_LISTED]
    ]
    return Sheet([title], [column, "effect"], rows, left=(0, 1))


def _heading(result: Any) -> list[str]:
    return heading(result.prompt, result.info)


def _layer_cells(layer: int) -> list[Cell]:
    return [Cell(str(layer)), Cell(block_label(layer))]


def bar(effect: float, largest: float, half: int, noise: float) -> str:
    if np.isnan(effect):
        return "-"
    blocks = "█" * round(abs(effect) / largest * half)
    left, right = (blocks, "") if effect < 0 else ("", blocks)
    return f"{effect:+z7.2f}{noise_mark(effect, noise)} {left:>{half}}│{right:<{half}}"


def _strongest_heads(effects: np.ndarray, axes: dict[str, np.ndarray], noise: float) -> Sheet:
    defined = min(STRONGEST_HEADS, np.isfinite(effects).sum())
    order = np.argsort(-np.abs(effects), axis=None)[:defined]
    rows = []
    for *place, head in zip(*np.unravel_index(order, effects.shape), strict=True):
        labels = [each[index] for each, index in zip(axes.values(), place, strict=True)]
        drawn = bar(effects[(*place, head)], full_scale(effects), HALF_BAR, noise)
        name = head_name(labels[0], head)
        rows.append([*(Cell(str(label)) for label in (*labels, name)), Cell(drawn)])
    title = "The strongest heads, named block.head as in papers"
    return Sheet([title], [*axes, "head", "effect"], rows, left=(len(axes) + 1,))
