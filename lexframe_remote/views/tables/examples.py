"""Max-activating examples as tables, in which each token is shaded by its value."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len

from ...results.examples import Examples
from ..registry import Room, tables
from ..text import edit_lines, inert, labels_of, pieces_of, provenance, shorten
from .sheet import Cell, Sheet, full_scale

NUMBERS_WIDTH, TOKEN_WIDTH, LEAST_WIDTH = 24, 16, 8
KEY = (
    "Each row is one place, with its token in the middle. Blue is positive and orange negative, "
    "against the largest size in that table. Texts and positions count from 0."
)
PRODUCTS_NOTE = "A dot product is not an SAE feature's activation, which needs the SAE's encoder."


@tables.register
def example_sheets(found: Examples, room: Room) -> Iterator[Sheet]:
    texts = "1 text" if found.searched_texts == 1 else f"{found.searched_texts:,} texts"
    end = "lowest" if found.lowest else "highest"
    title = f"The {end} places among {found.searched_tokens:,} tokens of {texts}"
    yield Sheet([title, provenance(found.info), *edit_lines(found.info)])
    for index in range(len(found.names)):
        yield _sheet(found, index, room.width)
    yield Sheet([], below=[KEY, *([PRODUCTS_NOTE] if found.vectors_at else [])])


def _sheet(found: Examples, index: int, width: int) -> Sheet:
    name, measure = inert(found.names[index]), found.measures[index]
    title = f"{name}: its {measure}"
    if measure == "product":
        title = f"Vector {name}: its dot product with {found.vectors_at}"
    scale = full_scale(found.context_values[index])
    at = found.context_tokens.shape[-1] // 2
    middles = [shorten(labels_of(each)[at], TOKEN_WIDTH) for each in found.context_tokens[index]]
    room = max(2 * LEAST_WIDTH, width - NUMBERS_WIDTH - max(map(cell_len, middles)))
    rows = []
    for rank, middle in enumerate(middles):
        pieces = pieces_of(found.context_tokens[index, rank])
        shades = (found.context_values[index, rank] / scale).tolist()
        cells = [Cell(inert(each), shade) for each, shade in zip(pieces, shades, strict=True)]
        rows.append(
            [
                Cell(f"{found.values[index, rank]:.4g}"),
                Cell(str(found.texts[index, rank])),
                Cell(str(found.positions[index, rank])),
                Cell.of_parts(_fitting(cells[:at][::-1], 2 * room // 3)[::-1]),
                Cell(middle, shades[at], strong=True),
                Cell.of_parts(_fitting(cells[at + 1 :], room // 3)),
            ]
        )
    return Sheet([title], ["value", "text", "position", "", "token", ""], rows, left=(4, 5))


def _fitting(cells: list[Cell], width: int) -> list[Cell]:
    """The first ones."""
    ends = np.cumsum([cell_len(each.text) for each in cells])
    return cells[: int(np.searchsorted(ends, width, side="right"))]
