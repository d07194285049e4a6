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

from ..errors import InputError
from ..results.base import Result
from ..results.edges import USUAL_EDGES, Circuit
from ..results.readings import Comparison
from ..views.page import document_of
from ..views.page_data import page_data
from ..views.registry import figure_of
from ..views.spreadsheet import Spreadsheet

MOST_NUMBERS = 10_000_000


def response_of(result: Any, form: str, top: str = "") -> Response:
    if not isinstance(result, Result):
        return as_json(result)
    if form == "page":
        return as_json(page_data(result))
    require_small(result)
    if form == "png" and isinstance(result, Circuit):
        return as_file(result.plot(int(top[:6]) if top.isdecimal() else USUAL_EDGES), form)
    return as_json(result.to_json()) if form == "json" else as_file(result, form)


def as_file(result: Any, form: str) -> Response:
    write, media_type = FILES[form]
    with tempfile.TemporaryDirectory() as folder:
        write(result, path := Path(folder, f"result.{form}"))
        return Response(path.read_bytes(), media_type=media_type)


def as_json(content: object, status: int = 200) -> Response:
    """In ASCII, since a message may quote text that UTF-8 cannot hold."""
    text = json.dumps(content, allow_nan=False, separators=(",", ":"))
    return Response(text, status, media_type="application/json")


def require_small(result: Result) -> None:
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


def _write_figure(drawn: Any, path: Path) -> None:
    (figure_of(drawn, None) if isinstance(drawn, Result) else drawn).savefig(path)


def _write_page(result: Result, path: Path) -> None:
    if hasattr(result, "save_html"):
        result.save_html(path)
    elif (document := document_of(result)) is not None:
        path.write_text(document, encoding="utf-8")
    else:
        raise InputError(f"A {type(result).__name__} has no offline page. Ask for csv or png.")


FILES: dict[str, tuple[Callable[[Result, Path], None], str]] = {
    "csv": (_write_csv, "text/csv"),
    "png": (_write_figure, "image/png"),
    "html": (_write_page, "text/html"),
}
FORMS = ("json", "page", *FILES)
