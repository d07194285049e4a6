"""Like steps of many sequences act as one, so that a GPU gets one upload and a few kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .steps import AddVector, SetUnits, SetValue, Step

if TYPE_CHECKING:
    # A step, the rows that it changes, and the position of each.
    Acting = tuple[Step, list[int], list[int]]

# The kinds that treat each row by itself, with their fields that have a row for each position.
TABLES: dict[type[Step], tuple[str, ...]] = {
    SetValue: ("value",),
    SetUnits: ("value", "units"),
    AddVector: ("value",),
}


def joined(steps: list[Acting]) -> list[Acting]:
    """What does the same as these steps of one part. Each sequence's steps keep their order."""
    taken: dict[int, int] = {}
    groups: dict[tuple[int, object], list[Acting]] = {}
    for index, (step, rows, positions) in enumerate(steps):
        if rows:
            turn = taken[step.at["sequence"]] = taken.get(step.at["sequence"], -1) + 1
            key = _likeness(step, len(rows)) or index
            groups.setdefault((turn, key), []).append((step, rows, positions))
    return [_as_one(groups[key]) for key in sorted(groups, key=lambda key: key[0])]


def _likeness(step: Step, rows: int) -> tuple[object, ...] | None:
    """Equal for steps that can be joined, or None. A table is never repeated for many rows."""
    if type(step) not in TABLES:
        return None
    tables = [getattr(step, name) for name in TABLES[type(step)]]
    if rows > 1 and any(table is not None for table in tables):
        return None
    forms = (t if t is None else (t.device, t.dtype, t.shape[-1]) for t in tables)
    return (type(step), step.at["head"], *forms)


def _as_one(group: list[Acting]) -> Acting:
    first = group[0][0]
    if len(group) == 1:
        return group[0]
    rows = [row for _, own_rows, _ in group for row in own_rows]
    slots = list(range(len(rows)))
    tables = {
        name: torch.cat([_row_of(step, name, positions) for step, _, positions in group])
        for name in TABLES[type(first)]
        if getattr(first, name) is not None
    }
    at = {**first.at, "positions": slots, "onward": None}
    return first.replaced(at=at, **tables), rows, slots


def _row_of(step: Step, name: str, positions: list[int]) -> torch.Tensor:
    return step.at_positions(getattr(step, name), positions).reshape(1, -1)
