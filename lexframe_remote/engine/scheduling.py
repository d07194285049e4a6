"""Which streams go through which layers, so that no work is done that no result needs.

All starting layers go through a layer together, as [S, N, d], each joining when its turn comes.
Only the streams that serve as a prefix hold whole sequences.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .forward import Truth
from .layers.routes import open_layers
from .network import Network
from .recurrence import Stream, step
from .rows import Rows, spans

if TYPE_CHECKING:
    from .types import Layer, Prefix, Work

NATIVE = -1  # as the client's table of methods has it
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


def start_groups(network: Network, count: int, rows: Rows, orders: list[int]) -> list[slice]:
    """Groups of starting layers whose streams fit the limits."""
    top = max(orders, default=0)
    prefix_rows = len(rows.positions) * rows.length if top > 0 or NATIVE in orders else 0
    widest = max(prefix_rows, len(rows.positions) * rows.most)
    return spans(count, rows_at_once(network, max(top, len(orders))) // widest)


def true_stream(whole: Rows) -> Stream:
    """The model's own states, to be set before each layer and read by native streams."""
    stream = Stream(whole)
    stream.is_read, stream.goes_on = True, False
    return stream


class Lane:
    """The stream of one order. It serves as a prefix through layer ``read_until``."""

    def __init__(self, order: int, stream: Stream, read_until: int, is_result: bool) -> None:
        self.order, self.stream = order, stream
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
        self.rows, self.whole, self.moved = rows, rows.with_prefixes(), moved
        # Order i is the model for i layers, so it can join that much later, from the true state.
        self.joins_late = moved is None and not truth.is_edited
        self.true = true_stream(self.whole) if NATIVE in orders else None
        self.length = 1 if orders == [0] else rows.length
        self.lanes = self._plan(orders)
        self.tape: dict[int, tuple[torch.Tensor, Prefix | None]] | None = None

    def run(self) -> Work[dict[int, torch.Tensor]]:
        """The asked rows after the last layer, [S, N, d] for each order."""
        depth = self.network.depth
        numbers = range(self.starts[0] + 1, depth + 1)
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
                finals[lane.order] = lane.stream.x
        return finals

    def _plan(self, orders: list[int]) -> list[Lane]:
        """Lower orders first: each is the prefix of the next."""
        below: dict[int, Stream | None] = {0: None, NATIVE: self.true}
        lanes = []
        for order in range(max(orders)):
            nearest_reader = min(asked for asked in orders if asked > order)
            until = self.network.depth - (nearest_reader - order) + 1
            below[order + 1] = stream = Stream(self.whole, below[order])
            lanes.append(Lane(order, stream, until, self.moved is None and order in orders))
        served = [lane.order for lane in lanes if lane.is_result]
        rest = [order for order in orders if order not in served]
        return lanes + [Lane(order, Stream(self.rows, below[order]), 0, True) for order in rest]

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
                due = [i for i, start in enumerate(self.starts) if start + lag == number - 1]
                self._join(lane, [(index, number - 1) for index in due], number)
            if not stream.is_read:
                self._shrink(stream)
            if stream.x is not None:
                stream.x = stream.x.to(device)
                streams.append(stream)
        # A copy, since x may be a view that would keep the whole prefix stream alive.
        taped = None if self.tape is None else streams[-1].x.clone()
        if streams:
            step(layer, streams, self.network.typical.get(number))
        if self.tape is not None and taped is not None:
            read = streams[-1].reads
            self.tape[number] = (taped, None if read is None else read.prefix)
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
