"""Sequences that start alike, under the same edits, have equal states there.

Such a run of tokens and edits is a *node*, for which streams keep one row.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ..edits.layer import Edits
from ..edits.steps import Step


def marks_of(ids: list[int], steps: Iterable[Step]) -> list[tuple[Hashable, ...]]:
    """Each position's token, and what the steps do there. They can be compared between texts."""
    marks: list[list[Hashable]] = [[token] for token in ids]
    for step in steps:
        positions = step.positions_before(len(ids))
        for position, effect in zip(positions, step.effects(positions), strict=True):
            marks[position].append(effect)
    return list(map(tuple, marks))


def nodes_of(sequences: list[list[int]], edits: Edits) -> list[list[int]]:
    """[B][T]. Two positions have the same number if their tokens and edits so far are the same."""
    steps: list[list[Step]] = [[] for _ in sequences]
    for step in edits.steps:
        steps[step.at["sequence"]].append(step)
    numbers: dict[Hashable, int] = {}
    nodes = []
    for ids, own_steps in zip(sequences, steps, strict=True):
        path = [-1]
        for mark in marks_of(ids, own_steps):
            path.append(numbers.setdefault((path[-1], mark), len(numbers)))
        nodes.append(path[1:])
    return nodes


def common_length(nodes: list[list[int]]) -> int:
    """Of the start that all sequences share. Each keeps at least its last token to itself."""
    alike = sum(len(set(column)) == 1 for column in zip(*nodes, strict=False))
    return min([alike, *(len(path) - 1 for path in nodes)])
