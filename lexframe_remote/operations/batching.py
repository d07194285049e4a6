"""Prompts with their own positions and edits, packed into batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

from ..backends.base import Backend
from ..edits.extent import Extent
from ..engine.types import Feature, SentEdits
from ..resolving.edits import CompiledEdits, beyond_carried, compile_edits, sent_edits
from ..resolving.prompts import Resolved
from ..resolving.sources import SourceFinder
from ..text.positions import common_start
from ..text.prompts import Tokenized

# A batch ends where padding would outweigh its tokens this much, unless it is small anyway.
MOST_PADDING = 1.5
SMALL_BATCH_TOKENS = 256
LONG_COMMON_START = 32
SHARED_BATCH = 3  # times the usual size


@dataclass(frozen=True)
class Item:
    """``generated_from`` is the length of the prompt before any continuation."""

    prompt: Tokenized
    positions: list[int]
    edits: CompiledEdits
    generated_from: int


@dataclass(frozen=True)
class Piece:
    """One sequence of a batch. ``slots`` index its item's positions."""

    item: int
    ids: list[int]
    slots: list[int]


def prepare(prompt: Resolved, backend: Backend, sources: SourceFinder, following: int = 0) -> Item:
    """``following`` tokens come after the prompt, of which the model runs on all but the last."""
    edits, reach = prompt.edits, len(prompt.prompt) + following
    extent = Extent(prompt.prompt, reach, reach - 1 if following else reach, backend, sources)
    if prompt.generation is not None:
        length = extent.length if following else max(prompt.positions) + 1
        ran = len(prompt.prompt) - prompt.prompt.appended - 1
        extent = Extent(
            prompt.generation.prompt,
            backend.max_length,
            length,
            backend,
            sources,
            max(ran, len(prompt.generation.prompt)),
        )
        carried = prompt.generation.edits
        edits = [*carried, *beyond_carried(edits, carried, extent)]
    compiled = compile_edits(edits, extent)
    return Item(prompt.prompt, prompt.positions, compiled, len(extent.prompt))


def batches_of(items: list[Item], backend: Backend, kept: int = 1) -> list[list[Piece]]:
    """Similar lengths go together. A prompt with a function edit goes alone, unpadded.

    Batches are smaller for work that has ``kept`` arrays for each token and layer.
    """
    pieces = [piece for index, item in enumerate(items) for piece in _pieces(index, item)]
    kinds = [at if items[piece.item].edits.functions else -1 for at, piece in enumerate(pieces)]
    sequences = [piece.ids for piece in pieces]
    batches = by_length(sequences, [kept * len(ids) for ids in sequences], backend, kinds, arrays=1)
    return [[pieces[at] for at in batch] for batch in batches]


def by_length(
    sequences: list[list[int]],
    costs: list[int],
    backend: Backend,
    kinds: Sequence[int] = (),
    arrays: int = 4,
) -> list[list[int]]:
    """Batches of indices, each of one kind, with the costliest last.

    A cost counts the states kept for each layer, of which a token takes ``arrays``. Sequences with
    a long common start go together, and in larger batches, since their streams hold it once.
    """
    most = backend.budget().batch_tokens(arrays)
    keys = list(zip(kinds or [0] * len(costs), _families(sequences), strict=True))
    batches: list[list[int]] = []
    total = 0
    for index in sorted(range(len(costs)), key=lambda index: (keys[index], costs[index])):
        joins = batches and keys[batches[-1][0]] == keys[index]
        padded = (len(batches[-1]) + 1) * costs[index] if joins else math.inf
        room = most * (SHARED_BATCH if keys[index][1] else 1)
        total += costs[index]
        if padded > room or padded > max(arrays * SMALL_BATCH_TOKENS, MOST_PADDING * total):
            batches.append([])
            total = costs[index]
        batches[-1].append(index)
    return batches


def _families(sequences: list[list[int]]) -> list[tuple[int, ...]]:
    """Each one's first tokens, if it shares half of itself with another, and else none."""
    families: list[tuple[int, ...]] = [()] * len(sequences)
    for pair in itertools.pairwise(sorted(range(len(sequences)), key=sequences.__getitem__)):
        common = common_start(*(sequences[index] for index in pair))
        for index in pair:
            if common >= max(LONG_COMMON_START, len(sequences[index]) // 2):
                families[index] = tuple(sequences[index][:LONG_COMMON_START])
    return families


class Batch(TypedDict):
    """The arguments that programs share which take edited prompts."""

    sequences: list[list[int]]
    positions: list[list[int]]
    edits: SentEdits


def arguments_of(batch: list[Piece], items: list[Item]) -> Batch:
    return {
        "sequences": [piece.ids for piece in batch],
        "positions": [[items[p.item].positions[slot] for slot in p.slots] for p in batch],
        "edits": sent_edits(items[piece.item].edits for piece in batch),
    }


def size_of(batch: list[Piece]) -> tuple[int, int]:
    """Its tokens with their padding, and the rows that are read."""
    longest = max(len(piece.ids) for piece in batch)
    return len(batch) * longest, sum(len(piece.slots) for piece in batch)


def needs_of(items: list[Item]) -> list[Feature]:
    return sorted({feature for item in items for feature in item.edits.needs()})


def row_owners(batches: list[list[Piece]]) -> list[list[list[int]]]:
    """For each batch, the item and the slot of each of its rows."""
    return [[[piece.item, slot] for piece in batch for slot in piece.slots] for batch in batches]


def rows_by_item(owners: list[list[list[int]]]) -> list[list[int]]:
    """Each item's rows, in the order of its positions, among the rows of all batches."""
    flat = [owner for batch in owners for owner in batch]
    rows: list[list[int]] = [[] for _ in range(max(item for item, _ in flat) + 1)]
    for row in sorted(range(len(flat)), key=flat.__getitem__):
        rows[flat[row][0]].append(row)
    return rows


def _pieces(index: int, item: Item) -> Iterator[Piece]:
    ids, slots = item.prompt.ids.tolist(), range(len(item.positions))
    if not item.edits.functions:
        yield Piece(index, ids[: max(item.positions) + 1], list(slots))
        return
    # A function saw the text as it stood when each token was generated, and sees that again.
    lengths = [max(position + 1, item.generated_from) for position in item.positions]
    for length in sorted(set(lengths)):
        yield Piece(index, ids[:length], [slot for slot in slots if lengths[slot] == length])
