"""A study as tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...results.study import Study
from ..registry import Room, tables
from ..text import inert, number, provenance
from .sheet import Cell, Sheet, pages

INTERVAL_COLUMN = 21
# Past the default length, the position matters enough for a table of its own.
LONG_SEQUENCE = 128
PLACES = {
    "last": "the last token",
    "target": "the token before the target",
    "newline": "the last newline",
}


@tables.register
def study_sheets(study: Study, room: Room) -> Iterator[Sheet]:
    if study.name == "concepts":
        yield from _concept_sheets(study, room.width)
        return
    settings = study.settings
    size = f"{settings['sequences']} sequences of {settings['length']} tokens"
    size += f", {len(study.layers)} layers"
    yield Sheet([f"{study.name}: means and 95% intervals over {size}", provenance(study.info)])
    yield from _tables("method", study.methods, room.width)
    details = study.details
    if settings["length"] > LONG_SEQUENCE and "kl_by_position" in details:
        by_position = {
            method: {f"KL at {span['from']}:{span['to']}": span for span in spans}
            for method, spans in details["kl_by_position"].items()
        }
        yield from _tables("method", by_position, room.width)
    yield from _tables("fit of the angle", details.get("fits", {}), room.width)
    if "model_ece" in details:
        yield Sheet([f"The model's own ECE is {interval_text(details['model_ece'])}."])
    if "random_share" in details:
        yield Sheet([f"A random direction's share is {details['random_share']:.3f}."])


def _concept_sheets(study: Study, width: int) -> Iterator[Sheet]:
    sets, counts = study.details["sets"], study.details["counts"]
    size = f"{study.settings['items']} items, at the best of {len(study.layers)} layers"
    yield Sheet(
        [
            f"Recall at {study.settings['k']}: means and 95% intervals over {size}",
            provenance(study.info),
        ]
    )
    yield from _tables("method", study.methods, width)
    for statistic in ("recall", "control") if len(sets) > 1 else ():
        table = {
            method: {inert(name): each[method][statistic] for name, each in sets.items()}
            for method in study.methods
        }
        yield from _tables(statistic, table, width)
    curves = {method: each["recall"]["by_layer"] for method, each in study.methods.items()}
    by_layer = {
        str(layer): {
            method: {key: values[i] for key, values in curve.items()}
            for method, curve in curves.items()
        }
        for i, layer in enumerate(study.layers)
    }
    yield from _tables("layer", by_layer, width)
    rows = [
        [
            Cell(inert(name)),
            *(Cell(str(each[key])) for key in ("items", "words", "without_a_token")),
            Cell(", ".join(map(PLACES.__getitem__, each["read_at"]))),
        ]
        for name, each in counts.items()
    ]
    note = "The control scores the other items' words. A word without a token counts as missed."
    yield Sheet([], ["set", "items", "words", "without a token", "read at"], rows, [note], (0, 4))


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
