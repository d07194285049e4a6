"""Tidy CSV, written as results come."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..support.files import GrowingFile, PathLike

# A spreadsheet would run these as formulas. A leading apostrophe is doubled, so it can be undone.
FORMULA = re.compile(r"['\t\r]|\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class Lines(NamedTuple):
    """Some rows as CSV, without the header."""

    columns: list[str]
    text: str


def lines_of(rows: Iterable[dict[str, Any]], columns: list[str]) -> Lines:
    """Without ``columns``, those of the first row."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        columns = columns or list(row)
        writer.writerow(as_cell(row[name]) for name in columns)
    return Lines(columns, text.getvalue())


class Spreadsheet:
    """The first row that is written sets the columns."""

    def __init__(self, path: PathLike) -> None:
        self.file = GrowingFile(path)
        self.columns: list[str] = []

    def write(self, rows: Iterable[dict[str, Any]], lines: Lines | None = None) -> None:
        """All of the rows, or none. Their ``lines`` spare the work, if they have these columns."""
        if lines is None or (self.columns and lines.columns != self.columns):
            lines = lines_of(rows, self.columns)
        text = lines.text
        if lines.columns and not self.columns:
            self.columns = lines.columns
            header = lines_of([{name: name for name in self.columns}], self.columns).text
            text = f"\ufeff{header}{text}"  # the byte-order mark makes Excel read UTF-8
        self.file.append(text.encode("utf-8", "backslashreplace"))

    def close(self) -> None:
        self.file.close()


def as_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else value
    if isinstance(value, dict | list):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and FORMULA.match(value) and not PLAIN_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
