"""A ledger as tables: the prompt shaded by where attention read, and the layers that matter."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len

from ...results.ledger import Ledger
from ...support.components import head_name
from ..registry import Room, tables
from ..text import block_label, heading, shorten, target_title, visible
from .sheet import Cell, Sheet, full_scale

MOST_ROWS = 12
SOURCES_SHOWN = 3
# Of the largest step.
MATTERS = 0.03
WHERE_ATTENTION_READ = "Where attention read, over all layers. This is not each token's importance."


@tables.register
def ledger_sheets(book: Ledger, room: Room) -> Iterator[Sheet]:
    first, last = book.log_probability[[0, -1]]
    course = f"from {first:.2f} at the embedding to {last:.2f} at the output"
    yield Sheet([*heading(book.prompt, book.info), f"{measure_of(book)}: {course}"])
    if not book.unsplit.all():
        yield from _shaded_prompt(book, room.width)
    yield _layers(book)
    if book.head_sources is not None and not book.unsplit.all():
        yield _heads(book, book.head_sources)


def measure_of(book: Ledger) -> str:
    what = "Log-odds" if len(book.target.ids) == 2 else "Log-probability"
    return f"{what} of {target_title(book.target)} at order 0"


def _shaded_prompt(book: Ledger, width: int) -> Iterator[Sheet]:
    shares = np.nansum(book.sources, axis=0)
    lines: list[list[tuple[Cell, Cell]]] = []
    used = width
    for token, share in zip(book.prompt.tokens, shares, strict=False):
        text, number = shorten(visible(token), 24), f"{share:+z.2f}"
        size = max(cell_len(text), len(number)) + 1
        if used + size > width:
            lines, used = [*lines, []], 0
        lines[-1].append((Cell(text, share / full_scale(shares)), Cell(number)))
        used += size
    for index, line in enumerate(lines):
        title = [] if index else [WHERE_ATTENTION_READ]
        yield Sheet(title, [""] * len(line), list(map(list, zip(*line, strict=True))))


def _layers(book: Ledger) -> Sheet:
    sizes = np.maximum(np.abs(book.steps), np.abs(np.nan_to_num(book.sources)).max(1))
    shown = sorted(i for i in np.argsort(-sizes)[:MOST_ROWS] if sizes[i] >= MATTERS * sizes.max())
    largest, rows = full_scale(book.steps), []
    names = [*(_source(book, s) for s in range(book.position + 1)), "sink"]
    for i in shown:
        shares, layer = np.append(book.sources[i], book.sinks[i]), book.layers[i]
        strongest = np.argsort(-np.abs(shares))[:SOURCES_SHOWN]
        listed = "  ".join(f"{shares[s]:+z.2f} {names[s]}" for s in strongest)
        step = Cell(f"{book.steps[i]:+z.2f}", book.steps[i] / largest)
        cells = [Cell(str(layer)), Cell(block_label(layer)), step]
        rows.append([*cells, Cell("unsplit" if book.unsplit[i] else listed)])
    notes = [book.caption]
    if others := len(sizes) - len(shown):
        notes.append(f"The other {others} layers add {np.delete(book.steps, shown).sum():+z.2f}.")
    if not book.unsplit.all():
        notes.append(f"A layer's sources miss its step by {np.nanmax(book.error):.3f} at most.")
    if book.unsplit.any():
        whole = book.steps[book.unsplit]
        notes.append(f"{len(whole)} unsplit layers, read at no position, add {whole.sum():+z.2f}.")
    header = ["layer", "block", "step", "largest sources"]
    return Sheet(["The layers that matter"], header, rows, notes, left=(3,))


def _heads(book: Ledger, shares: np.ndarray) -> Sheet:
    order = np.argsort(-np.abs(shares), axis=None)[: min(MOST_ROWS, np.isfinite(shares).sum())]
    rows = [
        [
            Cell(str(book.layers[i])),
            Cell(head_name(book.layers[i], head)),
            Cell(f"{shares[i, head, s]:+z.2f}", shares[i, head, s] / full_scale(shares)),
            Cell(_source(book, s)),
        ]
        for i, head, s in zip(*np.unravel_index(order, shares.shape), strict=True)
    ]
    title = "The strongest heads, named block.head as in papers"
    return Sheet([title], ["layer", "head", "share", "source"], rows, left=(3,))


def _source(book: Ledger, position: int) -> str:
    return f"{shorten(visible(book.prompt.tokens[position]), 12)} ({position})"
