"""Tables as HTML, for notebooks."""

from __future__ import annotations

from typing import Any

from .page import template
from .sheets import sheets_of

NOTEBOOK_WIDTH = 140


def html_of(result: Any) -> str:
    return template("notebook.html").render(sheets=sheets_of(result, NOTEBOOK_WIDTH))
