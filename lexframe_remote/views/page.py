"""A result as one HTML document that needs no network. It is made of the live page's modules."""

from __future__ import annotations

import base64
import posixpath
import re
from functools import cache
from pathlib import Path

from ..results.readings import Comparison
from ..support.files import PathLike, whole_file
from ..support.records import JsonObject
from .explorers import Explorer, explorer_of, of_readings
from .templates import template

WEB_FOLDER = Path(__file__).with_name("web")
RELATIVE_IMPORT = re.compile(r'from "(\.\.?/[\w./-]+\.js)";')


def write_page(
    comparisons: list[Comparison],
    path: PathLike,
    before: Comparison | None = None,
    view: JsonObject | None = None,
) -> None:
    """With all that was read. It opens on the live page's ``view``, if there is one."""
    with whole_file(path) as unfinished:
        unfinished.write_text(_document(of_readings(comparisons, before, view)), encoding="utf-8")


def document_of(result: object) -> str | None:
    """Of a few MB at most, or None for a result that has no view to explore."""
    explorer = explorer_of(result)
    return explorer and _document(explorer)


def _document(explorer: Explorer) -> str:
    module = f"saved/{explorer.module}.js"
    return template("offline.html").render(
        explorer._asdict(),
        module=module,
        modules={"imports": _modules(module)},
        style="".join(_web_file(f"styles/{name}.css") for name in ("base", "parts", "saved")),
    )


def _web_file(name: str) -> str:
    return (WEB_FOLDER / name).read_text(encoding="utf-8")


@cache
def _modules(name: str) -> dict[str, str]:
    """A module and all that it imports, as data URLs. Those have no folder, so names are bare."""
    found: dict[str, str] = {}

    def bare(relative: re.Match[str]) -> str:
        imported = posixpath.normpath(posixpath.join(posixpath.dirname(name), relative[1]))
        found.update(_modules(imported))
        return f'from "{imported}";'

    encoded = base64.b64encode(RELATIVE_IMPORT.sub(bare, _web_file(name)).encode()).decode()
    return found | {name: f"data:text/javascript;base64,{encoded}"}
