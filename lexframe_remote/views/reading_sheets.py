"""Readings as tables: methods side by side for one position, a grid for several."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from rich.cells import set_cell_size

from ..results.readings import Comparison, Reading
from .sheet import Cell, Sheet, pages
from .text import (
    band_title,
    edit_line,
    inert,
    is_about_words,
    method_title,
    notes_on,
    number,
    prompt_line,
    provenance,
    shorten,
    visible,
)

LAYER_WIDTH = 6
NARROWEST_METHOD, WIDEST_METHOD = 24, 32
GRID_COLUMN = 10
MOST_TOKENS_SHOWN = 500
BARS = "▁▂▃▄▅▆▇█"


def reading_sheets(comparison: Comparison, width: int, top_k: int) -> list[Sheet]:
    first = comparison.first
    above = [prompt_line(first.prompt.text), provenance(comparison.info)]
    above += [inert(f"{name}: {value}") for name, value in first.prompt.columns.items()]
    above += [f"with {edit_line(edit)}" for edit in first.info.edits]
    if len(first.positions) == 1:
        sheets = list(_side_by_side(comparison, width, top_k))
        answer = f"{visible(first.output_tokens[0, 0])} {first.output_probs[0, 0]:.2f}"
        key = f"* the model's answer, {answer}. KL runs from its output to the reading."
    else:
        sheets = [each for reading in comparison.values() for each in _grids(reading, width)]
        key = f"* the model's answer at that position. {BARS[0]} to {BARS[-1]} is the probability."
    for column in range(len(first.tracked_ids)):
        sheets += _tracked(comparison, column, width)
    sheets += map(_words, filter(is_about_words, comparison.values()))
    notes = [key, *notes_on(comparison)]
    if top_k > MOST_TOKENS_SHOWN and len(first.positions) == 1:
        notes.append(f"The table shows {MOST_TOKENS_SHOWN} tokens of each state; files have all.")
    sheets[0] = replace(sheets[0], above=above + sheets[0].above)
    sheets[-1] = replace(sheets[-1], below=notes)
    return sheets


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
                text = f"{'*' if is_answer else ' '}{token} {number(reading.probs[i, 0, k]):>4}"
                kl = reading.kl[i, 0]
                rows[-1].append(Cell(text, reading.probs[i, 0, k], is_answer))
                rows[-1].append(Cell("" if k else number(kl, ".2f" if kl < 99.9 else ".0f")))
        header = [
            name for reading in shown for name in (f" {method_title(reading.info.method)}", "KL")
        ]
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
        bar = BARS[min(int(probability * len(BARS)), len(BARS) - 1)]
        text = set_cell_size(bar + token + "*" * int(is_answer), GRID_COLUMN - 1)
        return Cell(text, probability, is_answer)

    cells = [
        [cell(i, j) for j in range(len(reading.positions))] for i in range(len(reading.layers))
    ]
    yield from _paged(reading, method_title(reading.info.method), cells, width)


def _tracked(comparison: Comparison, column: int, width: int) -> Iterator[Sheet]:
    def cell(reading: Reading, i: int, j: int, form: str) -> Cell:
        probability, rank = (
            reading.tracked_probability[i, j, column],
            reading.tracked_rank[i, j, column],
        )
        return Cell(
            "-" if np.isnan(rank) else form.format(probability, rank), probability, rank == 1
        )

    first = comparison.first
    whole = first.tracked_first_of[column]
    token = visible(first.tracked_tokens[column]) + (
        f", the first token of {visible(whole)}" if whole else ""
    )
    title = f"{token}: probability and rank"
    layers, positions = range(len(first.layers)), range(len(first.positions))
    if len(positions) > 1:
        for method, reading in comparison.items():
            cells = [[cell(reading, i, j, "{:.2f} #{:<6.0f}") for j in positions] for i in layers]
            yield from _paged(reading, f"{title}, {method_title(method)}", cells, width, 13)
        return
    readings = list(comparison.values())
    for page in pages(len(readings), (width - LAYER_WIDTH) // 15):
        rows = [
            [
                Cell(str(first.layers[i])),
                *(cell(readings[m], i, 0, "{:.4f} #{:<6.0f}") for m in page),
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
