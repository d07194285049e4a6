"""The quick reading: order 1 over a prefix that is carried from a few anchor layers only.

A reading from l takes its prefix linearly in l between the anchors below and above it. Until the
one above has begun, and past the last, the true states stand in for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .recurrence import Stream

if TYPE_CHECKING:
    from .types import Prefix


def around(anchors: list[int], depth: int, start: int) -> tuple[int, int]:
    """The nearest anchors at or below and at or above. The last layer counts as one."""
    known = [*anchors, depth]
    return max(each for each in known if each <= start), min(
        each for each in known if each >= start
    )


def needed(anchors: list[int], depth: int, starts: list[int]) -> list[int]:
    return sorted({each for start in starts for each in around(anchors, depth, start)} - {depth})


class Between(Stream):
    """It holds no states, and offers each start its blend of the two streams that do."""

    def __init__(
        self, anchored: Stream, true: Stream, anchors: list[int], depth: int, starts: list[int]
    ) -> None:
        Stream.__init__(self, anchored.rows)
        self.anchored, self.true = anchored, true
        columns = [*needed(anchors, depth, starts), depth]
        self.shares = torch.zeros(len(starts), len(columns), device="cpu")
        for row, start in zip(self.shares, starts, strict=True):
            below, above = around(anchors, depth, start)
            row[columns.index(above)] = share = (start - below) / max(1, above - below)
            row[columns.index(below)] = 1 - share

    def offer(self, starts: int) -> Prefix:
        begun, shares = len(self.anchored.prefix[0]), self.shares[:starts]
        shares = torch.cat([shares[:, :begun], shares[:, begun:].sum(1, keepdim=True)], dim=1)
        blends = []
        for pair in zip(self.anchored.prefix, self.true.prefix, strict=True):
            # Stored by head, as attention reads them, which spares a copy of every blend.
            part = torch.cat([each.transpose(2, -2) for each in pair])
            blend = torch.tensordot(shares.to(part.device), part.float(), 1)
            blends.append(blend.to(part.dtype).transpose(2, -2))
        return tuple(blends)
