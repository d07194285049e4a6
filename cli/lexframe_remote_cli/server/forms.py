"""The forms in which a result is sent: as JSON, as what the page draws, or as a file."""

from __future__ import annotations

import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import Response

from lexframe_remote.errors import InputError
from lexframe_remote.results.base import Result
from lexframe_remote.results.readings import Comparison, Reading
from lexframe_remote.views.page_data import page_data
from lexframe_remote.views.registry import figure_of
from lexframe_remote.views.spreadsheet import Spreadsheet

MOST_NUMBERS = 10_000_000


def response_of(result: Any, form: str) -> Response:
    if not isinstance(result, Result):
        return as_json(result)
    if form == "page":
        return as_json(page_data(result))
    _require_small(result)
    if form == "json":
        return as_json(result.to_json())
    write, media_type = FILES[form]
    with tempfile.TemporaryDirectory() as folder:
        write(result, path := Path(folder, f"result.{form}"))
        return Response(path.read_bytes(), media_type=media_type)


def as_json(content: object, status: int = 200) -> Response:
    """In ASCII, since a message may quote text that UTF-8 cannot hold."""
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(text, status, media_type="application/json")


def _require_small(result: Result) -> None:
    parts = result.values() if isinstance(result, Comparison) else [result]
    arrays = (each for part in parts for each in vars(part).values())
    count = sum(each.size for each in arrays if isinstance(each, np.ndarray))
    if count > MOST_NUMBERS:
        raise InputError(
            f"The result has {count:,} numbers, and the server sends {MOST_NUMBERS:,} at most. "
            "Ask for fewer layers or positions, or use Python."
        )


def _write_csv(result: Result, path: Path) -> None:
    with contextlib.closing(Spreadsheet(path)) as sheet:
        sheet.write(result.rows())


def _write_figure(result: Result, path: Path) -> None:
    figure_of(result, None).savefig(path)


def _write_page(result: Result, path: Path) -> None:
    if not isinstance(result, Reading | Comparison):
        raise InputError("Only readings have an offline page. Ask for csv or png.")
    result.save_html(path)


FILES: dict[str, tuple[Callable[[Result, Path], None], str]] = {
    "csv": (_write_csv, "text/csv"),
    "png": (_write_figure, "image/png"),
    "html": (_write_page, "text/html"),
}
FORMS = ("json", "page", *FILES)
