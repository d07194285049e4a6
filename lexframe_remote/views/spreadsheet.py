"""Tidy CSV, written as results come."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from ..support.files import GrowingFile, PathLike

# A spreadsheet would run these as formulas. A leading apostrophe is doubled, so it can be undone.
FORMULA = re.compile(r"['\t\r]|\s*[=+\-@]")
PLAIN_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class Spreadsheet:
    """The first row that is written sets the columns."""

    def __init__(self, path: PathLike) -> None:
        self.file = GrowingFile(path)
        self.columns: list[str] = []

    def write(self, rows: Iterable[dict[str, Any]]) -> None:
        """All of the rows, or none."""
        text = io.StringIO()
        writer = csv.writer(text)
        for row in rows:
            if not self.columns:
                self.columns = list(row)
                text.write("\ufeff")  # the byte-order mark makes Excel read UTF-8
                writer.writerow(map(as_cell, self.columns))
            writer.writerow(as_cell(row[name]) for name in self.columns)
        self.file.append(text.getvalue().encode("utf-8", "backslashreplace"))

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
