"""Results as text, made by the process that has them, for the one that writes them all.

A reading's rows and tables take longer to spell out than a GPU takes to make it.
"""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from lexframe_remote.support.files import GrowingFile
from lexframe_remote.views.spreadsheet import Lines


class Texts(NamedTuple):
    """What one prompt adds to the CSV, and to the standard output."""

    lines: Lines
    printed: str


class Printout(io.StringIO):
    """Takes the standard output's place, and gets the colours and characters that it would."""

    encoding = ""  # the base class's cannot be set

    def __init__(self) -> None:
        super().__init__()
        self.encoding, self._is_terminal = sys.stdout.encoding, sys.stdout.isatty()

    def isatty(self) -> bool:
        return self._is_terminal


def write_texts(path: Path, every: Iterable[Texts]) -> int:
    """Gives how many there were."""
    count = 0
    with closing(GrowingFile(path)) as file:
        for texts in every:
            file.append(f"{json.dumps(texts)}\n".encode())
            count += 1
    return count


def read_texts(path: Path) -> Iterator[Texts]:
    if path.exists():  # a share of no prompts leaves no file
        with path.open("rb") as file:
            for lines, printed in map(json.loads, file):
                yield Texts(Lines(*lines), printed)
