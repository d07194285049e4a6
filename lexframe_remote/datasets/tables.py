"""Prompts from CSV and TSV."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any

from ..context import warn
from ..errors import InputError
from ..text.prompts import Prompt
from .fields import Row, matching_fields, named_field

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 20
LONGEST_CELL = 10**7


def find_header(text: str, column: str | None, is_tsv: bool = False) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the early row that names the column, or else the widest."""
    declared = text[:8].partition("\n")[0].strip('"').partition("sep=")[2]  # Excel's first line
    named: list[tuple[str, int, list[str]]] = []
    others = [(",", 1, [""])]
    usual = "\t" + DELIMITERS if is_tsv else DELIMITERS
    for delimiter in declared if len(declared) == 1 else usual:
        early = _rows(text[:100_000], "", delimiter=delimiter, strict=False)
        rows = [*itertools.islice(early, HEADER_WITHIN_ROWS), (0, [])]
        above, after_gap = 0, False
        for (line, cells), (_, following) in itertools.pairwise(rows):
            # A title fills fewer cells, or a blank row sets it apart from a table without any.
            is_first = _filled(cells) > above or (after_gap and _filled(following))
            is_header = is_first and matching_fields(cells, column)
            (named if is_header else others).append((delimiter, line, cells))
            above, after_gap = max(above, _filled(cells)), not _filled(cells)
    near = [row for row in named if row[1] <= min(each[1] for each in named) + 2]
    return max(near or others, key=lambda row: _filled(row[2]))  # a title may be "Prompt" too


def read_table(text: str, name: str, column: str | None, is_tsv: bool) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    delimiter, first, typed = find_header(text, column, is_tsv)
    header, origin = [cell.strip() for cell in typed], f"{name}, line {first}"
    if twice := [cell for cell in header if cell and header.count(cell) > 1]:
        raise InputError(f"{origin}: {twice[0]!r} names two columns. Rename one.")
    field = named_field(header, column, origin)
    if spaced := len(header) > 1 and all(cell.startswith(" ") for cell in typed[1:]):
        warn(f"{origin}: a space follows each separator, so unquoted cells lose theirs.")
    for line, cells in _rows(text, name, delimiter=delimiter, strict=True, skipinitialspace=spaced):
        origin, extra = f"{name}, line {line}", cells[len(header) :]
        if line <= first or not _filled(cells):
            continue
        if sorted(stripped := [cell.strip() for cell in cells]) == sorted(header):
            warn(f"{origin}: the header stands here again, as in joined files, so it is no prompt.")
            header = stripped
            continue
        if any(extra) or (extra and header[-1] == field) or len(cells) < _filled(header):
            yield InputError(
                f"{origin}: {len(cells)} cells under a header of {len(header)}. Fill the row, and "
                f"put a cell that holds {delimiter!r} in double quotes."
            )
            continue
        counts = [each.count(delimiter) for each in delimiter.join(cells).split("\n") if each]
        if len(counts) > 1 and set(counts) == {len(cells) - 1} and (is_tsv or counts[0]):
            cause = f"{origin}: a quote opens here, and joins {len(counts)} lines into one row"
            if is_tsv and counts[0]:
                raise InputError(f"{cause}. Close it, or if that is meant give --input-format csv.")
            warn(f"{cause}. If that is not meant, close it.")
        pairs = enumerate(zip(header, cells, strict=False), start=1)
        row = {key or f"column {number}": cell for number, (key, cell) in pairs if key or cell}
        yield Prompt(row.pop(field), columns=row, origin=origin)


def _rows(text: str, name: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    reader, line = csv.reader(io.StringIO(text, newline="\n"), **dialect), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: the row cannot be read ({error}). Close each quoted cell, and "
            "double any quote inside it."
        ) from None


def _filled(cells: list[str]) -> int:
    """Up to the last cell that is not blank."""
    return max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)
