"""Prompts from CSV and TSV."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator

from ..errors import InputError, warn
from .records import Record, missing_field, prompt_field

DELIMITERS = ",;\t|"
# A title, notes or blank rows may come before the header.
HEADER_WITHIN_ROWS = 20
LONGEST_CELL = 10**7


def read_table(text: str, name: str, column: str | None, is_tsv: bool) -> Iterator[Record]:
    if not text.strip():
        return
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    delimiter, header_line, header, field = _find_header(text, name, column, is_tsv)
    named = [own for own in header if own]
    if len(set(named)) < len(named):
        twice = next(own for own in named if named.count(own) > 1)
        raise InputError(f"{name}, line {header_line}: {twice!r} names two columns. Rename one.")
    typed = next(cells for line, cells in _rows(text, delimiter, name) if line == header_line)
    is_spaced = len(typed) > 1 and all(cell.startswith(" ") for cell in typed[1:])
    if is_spaced:
        warn(
            f"{name}, line {header_line}: a space follows each separator, so such spaces are "
            "dropped in every row. Put a prompt in double quotes to keep its own."
        )
    for line, cells in _rows(text, delimiter, name, is_spaced):
        origin = f"{name}, line {line}"
        if line <= header_line or not any(cell.strip() for cell in cells):
            continue
        if any(cells[len(header) :]) or len(cells) < len(header) - _trailing_blanks(header):
            raise InputError(
                f"{origin}: {len(cells)} cells under a header of {len(header)}. Fill the row, and "
                f"put a cell that holds {delimiter!r} in double quotes."
            )
        row = {
            own or f"column {i + 1}": cell
            for i, (own, cell) in enumerate(zip(header, cells, strict=False))
            if own or cell
        }
        yield Record(origin, row.pop(field), row)


def _find_header(
    text: str, name: str, column: str | None, is_tsv: bool
) -> tuple[str, int, list[str], str]:
    """The delimiter is the one under which an early row names the prompts' column."""
    declared = re.match(r'"?sep=(.)"?\n', text)  # Excel's own first line
    delimiters = declared[1] if declared else ("\t" if is_tsv else ",") + DELIMITERS
    candidates, widest, fault = [], (0, []), None  # type: ignore[var-annotated]
    for delimiter in dict.fromkeys(delimiters):
        try:
            for line, cells in itertools.islice(_rows(text, delimiter, name), HEADER_WITHIN_ROWS):
                header = [cell.strip() for cell in cells]
                widest = max(widest, (line, header), key=lambda own: len(own[1]))
                if field := prompt_field(header, column, f"{name}, line {line}"):
                    candidates.append((delimiter, line, header, field))
        except _BrokenQuotes as error:
            fault = fault or error
    if not candidates:
        raise (
            fault
            if fault and not widest[0]
            else missing_field(widest[1], column, f"{name}, line {widest[0] or 1}")
        )
    first = min(candidates, key=lambda own: own[1])
    if len(first[2]) - _trailing_blanks(first[2]) > 1:
        return first
    # A lone "Prompt" may be a title above the real header, which then follows at once.
    later = [own for own in candidates if first[1] < own[1] <= first[1] + 2]
    return next((own for own in later if sum(map(bool, own[2])) > 1), first)


class _BrokenQuotes(InputError):
    pass


def _rows(
    text: str, delimiter: str, name: str, is_spaced: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the line on which it starts."""
    reader = csv.reader(
        io.StringIO(text, newline="\n"),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=is_spaced,
    )
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise _BrokenQuotes(
            f"{name}, line {line}: the row cannot be read ({error}). Close each quoted cell, and "
            "double any quote inside it."
        ) from None


def _trailing_blanks(header: list[str]) -> int:
    return len(list(itertools.takewhile(lambda own: not own, reversed(header))))
