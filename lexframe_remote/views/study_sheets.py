"""A study as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..results.study import Study
from .sheet import Cell, Sheet, pages
from .text import inert, number, provenance

INTERVAL_COLUMN = 21
# Past the default length, the position matters enough for a table of its own.
LONG_SEQUENCE = 128


def study_sheets(study: Study, width: int) -> Iterator[Sheet]:
    settings = study.settings
    size = f"{settings['sequences']} sequences of {settings['length']} tokens"
    size += f", {len(study.layers)} layers"
    yield Sheet([f"{study.name}: means and 95% intervals over {size}", provenance(study.info)])
    yield from _tables("method", study.methods, width)
    details = study.details
    if settings["length"] > LONG_SEQUENCE and "kl_by_position" in details:
        by_position = {
            method: {f"KL at {span['from']}:{span['to']}": span for span in spans}
            for method, spans in details["kl_by_position"].items()
        }
        yield from _tables("method", by_position, width)
    yield from _tables("fit of the angle", details.get("fits", {}), width)
    if "model_ece" in details:
        yield Sheet([f"The model's own ECE is {interval_text(details['model_ece'])}."])
    if "random_share" in details:
        yield Sheet([f"A random direction's share is {details['random_share']:.3f}."])


def interval_text(interval: dict[str, Any]) -> str:
    form = ".1f" if abs(interval["mean"]) >= 10 else ".2f" if abs(interval["mean"]) >= 1 else ".3f"
    mean, low, high = (number(interval[key], form) for key in ("mean", "low", "high"))
    return mean if low == "-" else f"{mean} [{low}, {high}]"


def _tables(corner: str, table: dict[str, dict[str, Any]], width: int) -> Iterator[Sheet]:
    names = list(dict.fromkeys(name for each in table.values() for name in each))
    room = width - max(map(len, [corner, *table])) - 1
    for page in pages(len(names), room // INTERVAL_COLUMN):
        shown = [names[index] for index in page]
        rows = [
            [
                Cell(inert(label)),
                *(Cell(interval_text(value[n]) if n in value else "") for n in shown),
            ]
            for label, value in table.items()
            if any(name in value for name in shown)
        ]
        yield Sheet([], [corner, *shown], rows, left=tuple(range(len(shown) + 1)))
