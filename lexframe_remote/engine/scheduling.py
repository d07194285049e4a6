"""Which streams go through which layers, so that no work is done that no result needs.

All starting layers go through a layer together, as [S, N, d], each joining when its turn comes.
Only the streams that serve as a prefix hold whole sequences, and a row that several share once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .anchors import Between, needed
from .forward import Truth
from .layers.routes import open_layers
from .network import Network
from .recurrence import Stream, step
from .rows import Rows, distinct, spans

if TYPE_CHECKING:
    from .types import Layer, Prefix, Work

NATIVE, QUICK = -1, -2  # as the client's table of methods has them
# What a row takes in a stream, over what it takes in a prefix alone.
STREAM_OVER_PREFIX = 4
# Float32 tensors of a stream's size that are alive at once inside a layer.
WORKING_COPIES = 12


def row_bytes(network: Network, streams: int = 0) -> int:
    """What one row keeps alive inside a layer. The opened route cuts the MLP's rows itself."""
    opened, mlp = network.architecture["opened"], 3 * network.architecture["mlp_width"]
    width = max(network.width, opened["heads"] * opened["head_width"] if opened else 0)
    return 4 * (width * (WORKING_COPIES + 2 * streams) + (0 if opened else mlp * max(streams, 1)))


def rows_at_once(network: Network, streams: int) -> int:
    limits = network.limits
    return min(limits["stream_bytes"] // row_bytes(network, streams), limits["stream_rows"])


def start_groups(
    network: Network, truth: Truth, starts: list[int], rows: Rows, orders: list[int]
) -> list[slice]:
    """Groups of starting layers whose streams fit the limits."""
    top, asked = max(orders, default=0), len(rows.positions) * rows.most
    room = rows_at_once(network, max(top, len(orders)))
    if set(orders) <= {0}:
        return spans(len(starts), room // asked)
    prefix = len(rows.positions) * rows.length
    held = prefix // STREAM_OVER_PREFIX
    carried = max(held, distinct(rows.with_prefixes(), truth.nodes).count)
    if orders != [QUICK]:
        return spans(len(starts), room // max(asked, carried))
    # A start needs room for its blend alone. Each group runs its own anchors, so groups are large.
    room = network.limits["stream_bytes"] // row_bytes(network, 1)
    groups = [slice(0, 0)]
    for index in range(len(starts)):
        some = starts[groups[-1].start : index + 1]
        anchors = len(needed(network.anchors, network.depth, some))
        if len(some) > 1 and len(some) * max(asked, held) + anchors * carried > max(
            room, 4 * carried
        ):
            groups.append(slice(index, index))
        groups[-1] = slice(groups[-1].start, index + 1)
    return groups


def true_stream(whole: Rows) -> Stream:
    """The model's own states, to be set before each layer and read by native streams."""
    stream = Stream(whole)
    stream.is_read, stream.goes_on = True, False
    return stream


class Lane:
    """The stream of one order. It serves as a prefix through layer ``read_until``."""

    def __init__(
        self, order: int, stream: Stream, starts: list[int], read_until: int, is_result: bool
    ) -> None:
        self.order, self.stream, self.starts = order, stream, starts
        self.read_until, self.is_result = read_until, is_result


class Transport:
    def __init__(
        self,
        network: Network,
        truth: Truth,
        starts: list[int],
        rows: Rows,
        orders: list[int],
        moved: torch.Tensor | None = None,
    ) -> None:
        self.network, self.truth, self.starts = network, truth, starts
        self.whole, self.moved = distinct(rows.with_prefixes(), truth.nodes), moved
        self.rows = distinct(rows, truth.nodes) if moved is None else rows
        # Order i is the model for i layers, so it can join that much later, from the true state.
        self.joins_late = moved is None and not truth.is_edited
        self.true = true_stream(self.whole) if min(orders) < 0 else None
        self.length = 1 if orders == [0] else rows.length
        self.lanes = self._plan_quick() if orders == [QUICK] else self._plan(orders)
        self.tape: dict[int, tuple[torch.Tensor, Prefix | None]] | None = None

    def run(self) -> Work[dict[int, torch.Tensor]]:
        """The asked rows after the last layer, [S, N, d] for each order."""
        depth = self.network.depth
        numbers = range(self.lanes[0].starts[0] + 1, depth + 1)
        for layer in (yield from open_layers(self.network, self.truth, numbers, self.length)):
            self._step(layer)
            self.network.advance(sum(start < layer.number for start in self.starts))
        finals = {}
        for lane in self.lanes:
            if lane.is_result:
                self._shrink(lane.stream)
                waiting = range(
                    0 if lane.stream.x is None else len(lane.stream.x), len(self.starts)
                )
                self._join(lane, [(index, depth) for index in waiting], depth)
                finals[lane.order] = self.rows.spread(lane.stream.x)
        return finals

    def _plan(self, orders: list[int]) -> list[Lane]:
        """Lower orders first: each is the prefix of the next."""
        below: dict[int, Stream | None] = {0: None, NATIVE: self.true}
        lanes = []
        for order in range(max(orders)):
            nearest_reader = min(asked for asked in orders if asked > order)
            until = self.network.depth - (nearest_reader - order) + 1
            below[order + 1] = stream = Stream(self.whole, below[order])
            lanes.append(
                Lane(order, stream, self.starts, until, self.moved is None and order in orders)
            )
        served = [lane.order for lane in lanes if lane.is_result]
        rest = [order for order in orders if order not in served]
        return lanes + [
            Lane(order, Stream(self.rows, below[order]), self.starts, 0, True) for order in rest
        ]

    def _plan_quick(self) -> list[Lane]:
        assert self.true is not None
        anchors, depth, anchored = self.network.anchors, self.network.depth, Stream(self.whole)
        top = Stream(self.rows, Between(anchored, self.true, anchors, depth, self.starts))
        return [
            Lane(0, anchored, needed(anchors, depth, self.starts) or [depth], depth, False),
            Lane(QUICK, top, self.starts, 0, True),
        ]

    def _step(self, layer: Layer) -> None:
        number, device = layer.number, self.network.devices[layer.number]
        streams = []
        if self.true is not None:
            self.true.x = self.whole.take(self.truth.states[number - 1])[None].to(device)
            streams.append(self.true)
        for lane in self.lanes:
            stream = lane.stream
            stream.is_read = number <= lane.read_until
            stream.goes_on = lane.is_result or number < lane.read_until
            if stream.is_read or stream.goes_on:
                lag = max(lane.order, 0) if self.joins_late else 0
                due = [i for i, start in enumerate(lane.starts) if start + lag == number - 1]
                self._join(lane, [(index, number - 1) for index in due], number)
            if not stream.is_read:
                self._shrink(stream)
            if stream.x is not None:
                stream.x = stream.x.to(device)
                streams.append(stream)
        # A copy, since x may be a view that would keep the whole prefix stream alive.
        top = self.lanes[-1].stream.x
        taped = None if self.tape is None or top is None else top.clone()
        if streams:
            step(layer, streams, self.network.typical.get(number))
        if self.tape is not None and taped is not None:
            read = streams[-1].reads
            self.tape[number] = (taped, None if read is None else read.offer(len(taped)))
        for stream in streams:
            stream.prefix = ()

    def _join(self, lane: Lane, entries: list[tuple[int, int]], layer: int) -> None:
        """Add starts to a stream, each as (its index, the layer of the state it begins from)."""
        if not entries:
            return
        stream = lane.stream
        if lane.is_result and self.moved is not None:
            new = [self.moved[index] for index, _ in entries]
        else:
            new = [stream.rows.take(self.truth.states[source]) for _, source in entries]
        device, dtype = self.network.devices[layer], self.network.dtype
        joined = torch.stack([x.to(device, dtype) for x in new])
        stream.x = joined if stream.x is None else torch.cat([stream.x.to(device), joined])

    def _shrink(self, stream: Stream) -> None:
        """Keep the asked rows alone, once no stream reads this one."""
        if stream.rows is not self.rows and stream.x is not None:
            stream.x = stream.rows.select(stream.x, self.rows)
        stream.rows = self.rows
