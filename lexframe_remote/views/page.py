"""Readings as one HTML file that needs no network."""

from __future__ import annotations

from typing import Any

import jinja2
import numpy as np

from ..results.readings import Comparison, Reading
from ..support.files import PathLike, whole_file
from ..support.records import jsonable
from .text import (
    band_title,
    edit_line,
    is_about_words,
    method_title,
    notes_on,
    prompt_line,
    provenance,
    visible,
)


def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("lexframe_remote", "views")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)


def write_page(comparisons: list[Comparison], path: PathLike) -> None:
    readings = [reading for comparison in comparisons for reading in comparison.values()]
    tokens: dict[int, str] = {}
    for each in readings:
        tokens.update(zip(each.ids.ravel().tolist(), each.tokens.ravel(), strict=True))
    data = {
        "tokens": {token: visible(text) for token, text in tokens.items()},
        "prompts": [_prompt(comparison) for comparison in comparisons],
    }
    title = prompt_line(readings[0].prompt.text, 60)
    page = template("page.html").render(
        data=jsonable(data), title=title, note=" ".join(notes_on(comparisons[0]))
    )
    with whole_file(path) as unfinished:
        unfinished.write_text(page, encoding="utf-8")


def _prompt(comparison: Comparison) -> dict[str, Any]:
    first = comparison.first
    return {
        "text": prompt_line(first.prompt.text, 600),
        "about": "; ".join([provenance(comparison.info), *map(edit_line, first.info.edits)]),
        "layers": first.layers,
        "positions": first.positions,
        "inputs": [visible(token) for token in first.prompt.tokens[first.positions]],
        "answers": first.output_ids[:, 0],
        "tracked": [ids[0] if len(ids) == 1 else None for ids in first.tracked_members],
        "names": list(map(visible, first.tracked_tokens)),
        "methods": [_method(reading) for reading in comparison.values()],
    }


def _method(reading: Reading) -> dict[str, Any]:
    def rounded(array: np.ndarray) -> np.ndarray:
        return array.astype(float).round(4)

    return {
        "name": method_title(reading.info.method),
        "ids": reading.ids,
        "probs": rounded(reading.probs),
        "kl": rounded(reading.kl),
        "tracked": rounded(reading.tracked_probability),
        "ranks": reading.tracked_rank,
        "band": band_title(reading) if is_about_words(reading) else None,
        "words": [
            [(visible(each.word), each.weight) for each in words]
            for words in reading.standing_out()
        ]
        if is_about_words(reading)
        else None,
    }
