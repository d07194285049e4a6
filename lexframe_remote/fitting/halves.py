"""The two halves of a text for cross-validation, with no passage in both.

A repeated passage on both sides would reward a fit that learns it by heart.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from ..errors import InputError

# Shorter stretches recur in any text.
PASSAGE_TOKENS = 16
SMALLEST_HALF = 0.25


@dataclass(frozen=True)
class Halves:
    """``sides`` is 0 or 1 for each token. ``distinct`` counts a repeated passage's tokens once."""

    sides: list[list[int]]
    distinct: int

    def flat(self) -> list[int]:
        return [side for sides in self.sides for side in sides]


def halves_of(sequences: list[list[int]]) -> Halves:
    """Even against odd sequences, but a repeat goes where its first occurrence went."""
    lengths = [len(ids) for ids in sequences]
    first_seen = _first_occurrences(sequences)
    distinct, token_to_distinct = np.unique(first_seen, return_inverse=True)
    if len(distinct) < 2:
        raise InputError("The text is one token, repeated: 1 distinct token. Give varied text.")
    owners = np.repeat(np.arange(len(sequences)), lengths)[distinct]
    sides = np.unique(owners, return_inverse=True)[1] % 2
    is_lopsided = not SMALLEST_HALF <= sides.mean() <= 1 - SMALLEST_HALF
    if is_lopsided and (len(distinct) < len(first_seen) or len(sequences) == 1):
        sides = 2 * np.arange(len(distinct)) // len(distinct)
    by_sequence = np.split(sides[token_to_distinct], np.cumsum(lengths)[:-1])
    return Halves([each.tolist() for each in by_sequence], len(distinct))


def _first_occurrences(sequences: list[list[int]]) -> np.ndarray:
    """For each token of the whole text, the index of the first that it repeats, or its own."""
    passages: dict[int, int] = {}
    links, offset, last_gap = [(0, 0)], 0, 0
    for ids in sequences:
        size = min(PASSAGE_TOKENS, len(ids))
        for start in range(len(ids) - size + 1):
            here = offset + start
            gap = here - passages.setdefault(hash(tuple(ids[start : start + size])), here)
            linked = size - 1 if start and gap == last_gap else 0  # by the passage before
            links += [(here + step, here + step - gap) for step in range(linked, size) if gap]
            last_gap = gap
        offset += len(ids)
    graph = sparse.coo_matrix((np.ones(len(links)), np.transpose(links)), shape=(offset, offset))
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.unique(groups, return_index=True)[1][groups]
