"""A result in a notebook: a view to explore where it has one, and its tables to fall back on."""

from __future__ import annotations

from dataclasses import replace

from ..results.base import Result
from ..results.interventions import Generations
from .page import document_of
from .registry import each_sheet
from .tables.sheet import Sheet
from .templates import template

NOTEBOOK_WIDTH = 140
# Of the tables, with their styles.
MOST_CHARACTERS, CHARACTERS_OF_A_STYLE = 1_200_000, 100
LEFT_OUT = "The rest of this large result is left out here. Its to_pandas() has all."


def html_of(result: Result | Generations) -> str:
    return template("notebook.html").render(document=document_of(result), sheets=_sheets(result))


def _sheets(result: Result | Generations) -> list[Sheet]:
    sheets: list[Sheet] = []
    room = MOST_CHARACTERS
    for sheet in each_sheet(result, NOTEBOOK_WIDTH):
        room -= sum(map(len, [*sheet.above, *sheet.below])) + CHARACTERS_OF_A_STYLE
        for count, row in enumerate([*sheet.rows, []]):
            styles = sum(1 + len(cell.parts) for cell in row)
            room -= styles * CHARACTERS_OF_A_STYLE + sum(len(cell.text) for cell in row)
            if room < 0:
                return [*sheets, replace(sheet, rows=sheet.rows[:count], below=[LEFT_OUT])]
        sheets.append(sheet)
    return sheets
