"""Prompts with their own positions and edits, packed into batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import budget
from ..errors import InputError
from ..prompts import Prompt, content_of, warn_of_trailing_space
from ..results.base import Tokenized
from ..results.interventions import Generation
from ..selection import resolve_indices
from ..subjects.base import Subject
from .editing import CompiledEdits, Extent, compile_edits, listed_edits
from .plan import ids_of

# A batch ends where padding would outweigh its tokens this much, unless it is small anyway.
MOST_PADDING = 1.5
SMALL_BATCH_TOKENS = 256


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


def listed_prompts(prompts: Any) -> Iterable[Any]:
    if isinstance(prompts, str | Prompt | Mapping | Generation) or not isinstance(
        prompts, Iterable
    ):
        raise InputError("This takes several prompts. Put a single one in a list.")
    return prompts


def option_of(prompt: Any, name: str, default: Any) -> Any:
    own = getattr(prompt, name) if isinstance(prompt, Prompt) else None
    return default if own is None else own


def prepare(prompt: Any, positions: Any, edits: Any, subject: Subject) -> Item:
    tokenized = subject.tokenize(prompt)
    warn_of_trailing_space(prompt)
    positions = option_of(prompt, "positions", positions)
    edits = listed_edits(option_of(prompt, "edits", edits))
    extent = Extent(len(tokenized), len(tokenized))
    inner = content_of(prompt)
    if isinstance(inner, Generation):
        edits = [*inner.edits, *edits]
        extent = Extent(len(inner.prompt), subject.architecture["max_length"])
    if isinstance(positions, str) and positions == "generated":
        if not isinstance(inner, Generation):
            raise InputError(
                'positions="generated" reads a Generation. Pass the result of generate.'
            )
        positions = range(extent.prompt - 1, len(tokenized) - 1)
    found = resolve_indices(positions, len(tokenized), "position")
    return Item(tokenized, found, compile_edits(edits, extent, subject), extent.prompt)


def batches_of(items: list[Item], subject: Subject) -> list[list[Piece]]:
    """Similar lengths go together. A prompt with a function edit goes alone, unpadded."""
    most = budget.batch_tokens(subject.architecture, subject.memory_budget)
    pieces = [piece for index, item in enumerate(items) for piece in _pieces(index, item)]
    alone = [[piece] for piece in pieces if items[piece.item].edits.functions]
    shared = [piece for piece in pieces if not items[piece.item].edits.functions]
    batches: list[list[Piece]] = []
    tokens = 0
    for piece in sorted(shared, key=lambda piece: len(piece.ids)):
        padded = (len(batches[-1]) + 1) * len(piece.ids) if batches else most + 1
        tokens += len(piece.ids)
        if padded > most or padded > max(SMALL_BATCH_TOKENS, MOST_PADDING * tokens):
            batches.append([])
            tokens = len(piece.ids)
        batches[-1].append(piece)
    return batches + alone


def batch_arguments(batch: list[Piece], items: list[Item]) -> dict[str, Any]:
    own = [items[piece.item] for piece in batch]
    return {
        "sequences": [piece.ids for piece in batch],
        "positions": [[items[p.item].positions[slot] for slot in p.slots] for p in batch],
        "edits": [
            step for index, item in enumerate(own) for step in item.edits.for_sequence(index)
        ],
        "functions": own[0].edits.functions,
    }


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
    ids, slots = ids_of(item.prompt), range(len(item.positions))
    if not item.edits.functions:
        yield Piece(index, ids[: max(item.positions) + 1], list(slots))
        return
    # A function saw the text as it stood when each token was generated, and sees that again.
    lengths = [max(position + 1, item.generated_from) for position in item.positions]
    for length in sorted(set(lengths)):
        yield Piece(index, ids[:length], [slot for slot in slots if lengths[slot] == length])
