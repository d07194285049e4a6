"""Tables as HTML, for notebooks."""

from __future__ import annotations

from ..results.base import Result
from .page import template
from .registry import sheets_of

NOTEBOOK_WIDTH = 140


def html_of(result: Result) -> str:
    return template("notebook.html").render(sheets=sheets_of(result, NOTEBOOK_WIDTH))
