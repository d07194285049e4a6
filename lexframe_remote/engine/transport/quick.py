"""The quick reading: order 1 over a prefix that is carried from a few anchor layers only.

A reading from l takes its prefix linearly in l between the anchors below and above it. Until the
one above has begun, and past the last, the true states stand in for it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..network import Network
from ..rows import Rows
from .methods import Orders
from .recurrence import Stream
from .scheduling import Lane, Transport, prefix_rows

if TYPE_CHECKING:
    from ..types import Prefix
    from .scheduling import Order


class Quick(Orders):
    def true_layers(self, starts: list[int]) -> Iterable[int]:
        below = around(self.settings["anchors"], self.network.depth, starts[0])[0]
        return range(below, self.network.depth + 1)

    def groups(self, activations: Activations, starts: list[int], rows: Rows) -> list[slice]:
        """A start needs room for its blend alone. Each group runs its own anchors, so is large."""
        held, carried = prefix_rows(activations, rows)
        a_start = max(len(rows.positions) * rows.most, held)
        room = max(self.network.budget.rows(streams=1), 4 * carried)
        groups = [slice(0, 0)]
        for index in range(len(starts)):
            some = starts[groups[-1].start : index + 1]
            anchors = len(needed(self.settings["anchors"], self.network.depth, some))
            if len(some) > 1 and len(some) * a_start + anchors * carried > room:
                groups.append(slice(index, index))
            groups[-1] = slice(groups[-1].start, index + 1)
        return groups

    def transport(
        self, activations: Activations, starts: list[int], rows: Rows, moved: torch.Tensor | None
    ) -> Transport:
        return AnchoredTransport(
            self.network, activations, starts, rows, self.settings["anchors"], moved
        )


class AnchoredTransport(Transport):
    """As the native transport, with a blend of anchored streams in place of the true prefix."""

    def __init__(
        self,
        network: Network,
        activations: Activations,
        starts: list[int],
        rows: Rows,
        anchors: list[int],
        moved: torch.Tensor | None,
    ) -> None:
        self.anchors = anchors
        Transport.__init__(self, network, activations, starts, rows, [None], moved)

    def plan(self, orders: list[Order]) -> list[Lane]:
        assert self.true is not None
        depth, anchored = self.network.depth, Stream(self.whole)
        top = Stream(self.rows, Between(anchored, self.true, self.anchors, depth, self.starts))
        return [
            Lane(0, anchored, needed(self.anchors, depth, self.starts) or [depth], depth, False),
            Lane(None, top, self.starts, 0, True),
        ]


def around(anchors: list[int], depth: int, start: int) -> tuple[int, int]:
    """The nearest anchors at or below and at or above. The last layer counts as one."""
    known = [*anchors, depth]
    below = max(each for each in known if each <= start)
    return below, min(each for each in known if each >= start)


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
        self.shares = self.shares.to(self.true.x.device)
        begun, shares = len(self.anchored.prefix[0]), self.shares[:starts]
        shares = torch.cat([shares[:, :begun], shares[:, begun:].sum(1, keepdim=True)], dim=1)
        blends = []
        for pair in zip(self.anchored.prefix, self.true.prefix, strict=True):
            # Stored by head, as attention reads them, which spares a copy of every blend.
            part = torch.cat([each.transpose(2, -2) for each in pair])
            blend = torch.tensordot(shares, part.float(), 1)
            blends.append(blend.to(part.dtype).transpose(2, -2))
        return tuple(blends)
