"""A diff of two models as a table."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len

from ...results.diffs import DIRECTIONS, Diff
from ...results.frequent import FrequentTokens, Tally
from ...results.noise import CLEARANCE
from ..registry import Room, tables
from ..text import (
    WORDS_NOTE,
    edit_lines,
    method_title,
    model_lines,
    number,
    prompt_line,
    shorten,
    visible,
)
from .sheet import Cell, Sheet, full_scale

NUMBERS_WIDTH = 38
LEAST_TOKENS_WIDTH = 14


@tables.register
def diff_sheets(diff: Diff, room: Room) -> Iterator[Sheet]:
    yield Sheet([prompt_line(diff.prompt.text), *heading_of(diff)])
    means = {"distance": diff.distance.mean(1), "cosine": diff.cosine.mean(1)}
    means["KL"] = diff.kl.mean(1)
    columns = {
        "layer": [Cell(str(layer)) for layer in diff.layers],
        **{name: [Cell(number(each, ".3f")) for each in values] for name, values in means.items()},
    }
    distances = means["distance"] / full_scale(means["distance"])
    columns["distance"] = [
        Cell(cell.text, shade) for cell, shade in zip(columns["distance"], distances, strict=True)
    ]
    if diff.recovered is not None:
        columns["recovered"] = [Cell(number(each, "z.2f"), each) for each in diff.recovered]
    width = max(LEAST_TOKENS_WIDTH, (room.width - NUMBERS_WIDTH) // 2 - 1)
    for name in DIRECTIONS:
        columns[name] = [
            _tokens_cell(list(map(visible, row)), width) for row in _listed(diff, name)
        ]
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    notes = [diff.caption, *([WORDS_NOTE] if diff.words_only else [])]
    if len(diff.positions) > 1:
        notes.insert(0, "Numbers are means over the positions, and tokens those most often listed.")
    yield Sheet([], list(columns), rows, notes, left=(len(columns) - 2, len(columns) - 1))


def heading_of(diff: Diff) -> list[str]:
    count = len(diff.positions)
    where = f"position {diff.positions[0]}" if count == 1 else f"{count} positions"
    noise = f" (rounding alone gives {diff.noise:.2g})" if diff.noise else ""
    outputs = f"KL of the outputs at {where}: {diff.output_kl.mean():.3g} nats{noise}"
    blur = f"Rounding may move each share recovered by {CLEARANCE * diff.recovered_noise:.2g}."
    return [
        *model_lines(diff.models, (diff.info, diff.other_info)),
        *edit_lines(diff.info),
        f"{outputs}. Readings by {method_title(diff.info.method)}.",
        *([blur] if diff.noise and diff.recovered is not None else []),
    ]


def frequent_sheet(
    frequent: dict[str, FrequentTokens], layers: np.ndarray, room_width: int
) -> Sheet:
    """Of a summary."""
    width = max(LEAST_TOKENS_WIDTH, (room_width - 6) // len(frequent) - 1)

    def cell(found: FrequentTokens, row: int) -> Cell:
        pairs = zip(found.tokens[row], found.share[row], strict=True)
        return _tokens_cell(
            [f"{visible(t)} {share:.0%}" for t, share in pairs if share], width, "  "
        )

    rows = [
        [Cell(str(layer)), *(cell(each, row) for each in frequent.values())]
        for row, layer in enumerate(layers)
    ]
    top_k = next(iter(frequent.values())).tokens.shape[1]
    title = f"The tokens most often among the top {top_k}, and at what share of the positions"
    return Sheet([title], ["layer", *frequent], rows, left=tuple(range(1, 1 + len(frequent))))


def _listed(diff: Diff, name: str) -> np.ndarray:
    """[layer, k]"""
    tally = Tally(len(diff.layers))
    tally.add(diff.listed_tokens()[name])
    return tally.frequent().tokens


def _tokens_cell(texts: list[str], width: int, gap: str = " ") -> Cell:
    """As many whole ones as fit."""
    texts = list(filter(None, texts))
    while len(texts) > 1 and cell_len(gap.join(texts)) > width:
        texts.pop()
    return Cell(shorten(gap.join(texts), width))
