"""Readings as tables: methods side by side for one position, a grid for several."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from rich.cells import set_cell_size

from ...results.readings import Comparison, Reading
from ..registry import Room, tables
from ..text import (
    band_title,
    has_probabilities,
    heading,
    inert,
    is_about_words,
    method_title,
    notes_on,
    number,
    shorten,
    visible,
)
from .sheet import Cell, Sheet, full_scale, pages

LAYER_WIDTH = 6
NARROWEST_METHOD, WIDEST_METHOD = 24, 32
GRID_COLUMN = 10
MOST_TOKENS_SHOWN = 500
BARS = "▁▂▃▄▅▆▇█"


@tables.register
def reading_sheets(result: Reading | Comparison, room: Room) -> list[Sheet]:
    comparison, (width, top_k) = result.as_comparison(), room
    first = comparison.first
    above = heading(first.prompt, comparison.info)
    above[2:2] = [inert(f"{name}: {value}") for name, value in first.prompt.columns.items()]
    shows_numbers = any(has_probabilities(reading.info) for reading in comparison.values())
    if len(first.positions) == 1:
        sheets = list(_side_by_side(comparison, width, top_k))
        answer = f"{visible(first.output_tokens[0, 0])} {first.output_probs[0, 0]:.2f}"
        key = f"* the model's answer, {answer}."
        numbers = " KL runs from its output to the reading."
    else:
        sheets = [each for reading in comparison.values() for each in _grids(reading, width)]
        key = "* the model's answer at that position."
        numbers = f" {BARS[0]} to {BARS[-1]} is the probability."
    for column in range(len(first.tracked_ids)):
        sheets += _tracked(comparison, column, width)
    for index in range(len(first.contrasts)):
        sheets += _contrast(comparison, index, width)
    sheets += map(_words, filter(is_about_words, comparison.values()))
    notes = [key + numbers if shows_numbers else key, *notes_on(comparison)]
    notes += filter(None, [first.caption])
    if top_k > MOST_TOKENS_SHOWN and len(first.positions) == 1:
        notes.append(f"The table shows {MOST_TOKENS_SHOWN} tokens of each state; files have all.")
    sheets[0] = replace(sheets[0], above=above + sheets[0].above)
    sheets[-1] = replace(sheets[-1], below=notes)
    return sheets


def brief_sheets(comparison: Comparison, files: list[str]) -> list[Sheet]:
    """For a grid that these files show."""
    first = comparison.first
    size = f"{len(first.layers)} layers at {len(first.positions)} positions"
    above = [*heading(first.prompt, comparison.info), inert(f"{size}: see {' and '.join(files)}")]
    return [Sheet(above), *map(_words, filter(is_about_words, comparison.values()))]


def _side_by_side(comparison: Comparison, width: int, top_k: int) -> Iterator[Sheet]:
    first, readings = comparison.first, list(comparison.values())
    position = int(first.positions[0])
    where = f"at position {position}, {visible(first.prompt.tokens[position])}"
    for page in pages(len(readings), (width - LAYER_WIDTH) // NARROWEST_METHOD):
        shown = [readings[index] for index in page]
        room = max(16, min(WIDEST_METHOD, (width - LAYER_WIDTH) // len(shown))) - len(
            " *0.00  00.00"
        )
        rows = []
        for i, k in np.ndindex(
            len(first.layers), min(top_k, first.ids.shape[2], MOST_TOKENS_SHOWN)
        ):
            rows.append([Cell("" if k else str(first.layers[i]))])
            for reading in shown:
                is_answer = reading.ids[i, 0, k] == reading.output_ids[0, 0]
                token = set_cell_size(shorten(visible(reading.tokens[i, 0, k]), room), room)
                text, kl = f"{'*' if is_answer else ' '}{token}", reading.kl[i, 0]
                if not has_probabilities(reading.info):
                    rows[-1] += [Cell(text, strong=is_answer), Cell("")]
                    continue
                text += f" {number(reading.probs[i, 0, k]):>4}"
                rows[-1].append(Cell(text, reading.probs[i, 0, k], is_answer))
                rows[-1].append(Cell("" if k else number(kl, ".2f" if kl < 99.9 else ".0f")))
        header = []
        for info in (reading.info for reading in shown):
            header += [f" {method_title(info.method)}", "KL" if has_probabilities(info) else ""]
        above = [] if position == len(first.prompt) - 1 else [where]
        yield Sheet(above, ["layer", *header], rows, left=tuple(range(1, 2 * len(shown), 2)))


def position_header(tokens: np.ndarray, position: int, room: int) -> str:
    return f"{position}\n{shorten(visible(tokens[position]), room)}"


def _grids(reading: Reading, width: int) -> Iterator[Sheet]:
    def cell(i: int, j: int) -> Cell:
        probability = reading.probs[i, j, 0]
        if np.isnan(probability):
            return Cell("-")
        is_answer = reading.ids[i, j, 0] == reading.output_ids[j, 0]
        token = shorten(visible(reading.tokens[i, j, 0]), GRID_COLUMN - 3)
        if not has_probabilities(reading.info):
            return Cell(set_cell_size(token + ("*" if is_answer else ""), GRID_COLUMN - 1))
        bar = BARS[min(int(probability * len(BARS)), len(BARS) - 1)]
        text = set_cell_size(bar + token + ("*" if is_answer else ""), GRID_COLUMN - 1)
        return Cell(text, probability, is_answer)

    cells = [
        [cell(i, j) for j in range(len(reading.positions))] for i in range(len(reading.layers))
    ]
    yield from _paged(reading, method_title(reading.info.method), cells, width)


def _tracked(comparison: Comparison, column: int, width: int) -> Iterator[Sheet]:
    first = comparison.first
    digits = 2 if len(first.positions) > 1 else 4

    def cell(reading: Reading, i: int, j: int) -> Cell:
        probability = reading.tracked_probability[i, j, column]
        if np.isnan(rank := reading.tracked_rank[i, j, column]):
            return Cell("-")
        if not has_probabilities(reading.info):
            return Cell(f"#{rank:<6.0f}", 1 / rank, rank == 1)
        return Cell(f"{probability:.{digits}f} #{rank:<6.0f}", probability, rank == 1)

    token = visible(first.tracked_tokens[column])
    if whole := first.tracked_first_of[column]:
        token += f", the first token of {visible(whole)}"
    shows_numbers = any(has_probabilities(reading.info) for reading in comparison.values())
    title = f"{token}: probability and rank" if shows_numbers else f"{token}: rank"
    return _by_layer(comparison, title, cell, width)


def _contrast(comparison: Comparison, index: int, width: int) -> Iterator[Sheet]:
    differences = {name: each.differences[..., index] for name, each in comparison.items()}
    largest = full_scale(np.array(list(differences.values())))

    def cell(reading: Reading, i: int, j: int) -> Cell:
        difference = differences[str(reading.info.method)][i, j]
        return Cell(number(difference, "+z.2f"), difference / largest)

    column = comparison.first.contrasts[index]
    sides = map(visible, comparison.first.tracked_tokens[column : column + 2])
    return _by_layer(comparison, f"{' over '.join(sides)}: logit difference", cell, width)


def _by_layer(
    comparison: Comparison, title: str, cell: Callable[[Reading, int, int], Cell], width: int
) -> Iterator[Sheet]:
    """Methods side by side for one position, and else a grid for each."""
    first = comparison.first
    layers, positions = range(len(first.layers)), range(len(first.positions))
    if len(positions) > 1:
        for method, reading in comparison.items():
            cells = [[cell(reading, i, j) for j in positions] for i in layers]
            yield from _paged(reading, f"{title}, {method_title(method)}", cells, width, 13)
        return
    readings = list(comparison.values())
    for page in pages(len(readings), (width - LAYER_WIDTH) // 15):
        rows = [
            [
                Cell(str(first.layers[i])),
                *(cell(readings[m], i, 0) for m in page),
            ]
            for i in layers
        ]
        header = ["layer", *(method_title(readings[m].info.method) for m in page)]
        yield Sheet([title], header, rows, left=tuple(range(1, len(page) + 1)))


def _words(reading: Reading) -> Sheet:
    rows = [
        [
            Cell(str(position)),
            Cell(shorten(visible(reading.prompt.tokens[position]), 14)),
            *(Cell(shorten(visible(each.word), 14), each.weight) for each in words),
        ]
        for position, words in zip(reading.positions, reading.standing_out(count=4), strict=True)
    ]
    title = f"{band_title(reading)}, {method_title(reading.info.method)}"
    header = ["", "token", *[""] * (max(map(len, rows)) - 2)]
    return Sheet([title], header, rows, left=tuple(range(1, len(header))))


def _paged(
    reading: Reading, title: str, cells: list[list[Cell]], width: int, column: int = GRID_COLUMN
) -> Iterator[Sheet]:
    for page in pages(len(reading.positions), (width - LAYER_WIDTH) // column):
        header = [
            position_header(reading.prompt.tokens, reading.positions[j], column - 1) for j in page
        ]
        rows = [
            [Cell(str(layer)), *(each[j] for j in page)]
            for layer, each in zip(reading.layers, cells, strict=True)
        ]
        yield Sheet([title], ["layer", *header], rows, left=tuple(range(1, len(page) + 1)))
