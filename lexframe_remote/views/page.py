"""Readings as one HTML file that needs no network. It has the live page's grid."""

from __future__ import annotations

import base64
import re
from importlib import resources

import jinja2

from ..results.readings import Comparison
from ..support.files import PathLike, whole_file
from .page_data import page_data
from .text import prompt_line

SIBLING_IMPORT = re.compile(r'from "\./([\w-]+\.js)";')


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("lexframe_remote", "views")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)


def write_page(comparisons: list[Comparison], path: PathLike) -> None:
    prompts = [
        {
            "text": prompt_line(each.first.prompt.text, 600),
            "grids": list(map(page_data, each.values())),
        }
        for each in comparisons
    ]
    page = template("offline.html").render(
        title=prompt_line(comparisons[0].first.prompt.text, 60),
        style=_web_file("style.css"),
        modules={"imports": _modules("offline.js")},
        prompts=prompts,
    )
    with whole_file(path) as unfinished:
        unfinished.write_text(page, encoding="utf-8")


def _web_file(name: str) -> str:
    return (resources.files("lexframe_remote.views") / "web" / name).read_text(encoding="utf-8")


def _modules(name: str) -> dict[str, str]:
    """A module and all that it imports, as data URLs. Those have no folder, so names are bare."""
    source, found = _web_file(name), dict[str, str]()
    for imported in SIBLING_IMPORT.findall(source):
        found |= _modules(imported)
    encoded = base64.b64encode(SIBLING_IMPORT.sub(r'from "\1";', source).encode()).decode()
    return found | {name: f"data:text/javascript;base64,{encoded}"}
