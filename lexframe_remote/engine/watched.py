"""The sets of tokens that a reading follows. A large set costs its own size, and no other's."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .rows import Rows
from .targets import of_members, padded_sets


class Watched:
    """Column 0 has a set for each row, and every other column a set for each sequence."""

    def __init__(
        self,
        rows: Rows,
        following: list[list[int]],
        tracked: list[list[list[int]]],
        device: torch.device,
    ) -> None:
        each_row = torch.arange(rows.count, device=device)
        sequence = rows.index("sequence", each_row)
        count = max(map(len, tracked))
        by_column = zip(*(sets + [[0]] * (count - len(sets)) for sets in tracked), strict=True)
        columns = [(following, each_row), *((list(sets), sequence) for sets in by_column)]
        tables = [(padded_sets([[ids] for ids in sets], device), owner) for sets, owner in columns]
        self._first = torch.stack([table[:, 0, 0][owner] for table, owner in tables], dim=1)
        self._larger = {index: pair for index, pair in enumerate(tables) if pair[0].shape[2] > 1}

    def total(self, values: torch.Tensor, rows: slice) -> torch.Tensor:
        """[..., n, V] -> the logsumexp over each set, [..., n, column]."""
        return self._reduced(values, rows, torch.logsumexp)

    def best(self, values: torch.Tensor, rows: slice) -> torch.Tensor:
        return self._reduced(values, rows, torch.amax)

    def _reduced(
        self, values: torch.Tensor, rows: slice, reduce: Callable[[torch.Tensor, int], torch.Tensor]
    ) -> torch.Tensor:
        found = values.gather(-1, self._first[rows].expand(*values.shape[:-1], -1))
        for column, (table, owner) in self._larger.items():
            found[..., column] = reduce(of_members(values, table[owner[rows]]), -1)[..., 0]
        return found
