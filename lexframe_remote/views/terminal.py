"""Tables for Rich. Every string goes in as ``Text``, so none is read as markup."""

from __future__ import annotations

import io

from rich.console import Console, ConsoleOptions, RenderResult
from rich.style import Style
from rich.table import Table
from rich.text import Text

from ..errors import InputError
from ..results.base import Result
from .registry import sheets_of
from .tables.sheet import Cell, Sheet


class Tables:
    def __init__(self, result: Result | Sheet, top_k: int = 1) -> None:
        self.result, self.top_k = result, top_k

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for index, sheet in enumerate(sheets_of(self.result, options.max_width, self.top_k)):
            if index:
                yield Text()
            for number, line in enumerate(sheet.above):
                yield Text(line, style="dim" if number else "bold")
            if sheet.rows:
                if len(sheet.above) > 1:
                    yield Text()
                yield _table(sheet)
            if sheet.below:
                yield Text("\n".join(["", *sheet.below]), style="dim")


def _table(sheet: Sheet) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 1), pad_edge=False, show_header=any(sheet.header))
    for index, name in enumerate(sheet.header):
        table.add_column(
            Text(name), justify="left" if index in sheet.left else "right", overflow="fold"
        )
    for row in sheet.rows:
        table.add_row(*map(_text, row))
    return table


def _text(cell: Cell) -> Text:
    if cell.parts:
        return Text.assemble(*map(_text, cell.parts))
    colour, background = cell.colours() or (None, None)
    return Text(cell.text, Style(color=colour, bgcolor=background, bold=bool(cell.strong)))


def plain_text(result: Result) -> str:
    console = Console(file=(text := io.StringIO()), color_system=None, force_jupyter=False)
    try:
        console.print(Tables(result))
    except InputError:  # it has no table
        return repr(result)
    return text.getvalue().rstrip("\n")
