"""Which streams go through which layers, so that no work is done that no result needs.

All starting layers go through a layer together, as [S, N, d], each joining when its turn comes.
Only the streams that serve as a prefix hold whole sequences, and a row that several share once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..budget import STREAM_OVER_PREFIX
from ..network import Network
from ..rows import LaterRows, Rows, distinct, spans
from .recurrence import Stream, step

if TYPE_CHECKING:
    from ..protocols import Layer, Work
    from ..types import Prefix

    # A whole number, or None for native: over the true prefix.
    Order = int | None


def true_stream(whole: Rows) -> Stream:
    """The model's own states, to be set before each layer and read by native streams."""
    stream = Stream(whole)
    stream.is_read, stream.goes_on = True, False
    return stream


def prefix_rows(activations: Activations, rows: Rows) -> tuple[int, int]:
    """What a start's prefix costs in rows: to hold it, and to carry it as a stream."""
    held = len(rows.positions) * rows.length // STREAM_OVER_PREFIX
    return held, max(held, whole_of(activations, rows).count)


def whole_of(activations: Activations, rows: Rows) -> Rows:
    """The rows that a stream must carry to serve as the prefix of these."""
    if activations.prefixes is not None:
        return LaterRows(activations.prefixes.length, rows.length)
    return distinct(rows.with_prefixes(), activations.nodes)


def start_groups(
    network: Network, activations: Activations, count: int, rows: Rows, orders: list[Order]
) -> list[slice]:
    """Groups of ``count`` starting layers whose streams fit the budget."""
    streams = max([len(orders), *(order or 0 for order in orders)])
    each = len(rows.positions) * rows.most
    if set(orders) - {0}:
        each = max(each, prefix_rows(activations, rows)[1])
        if has_edits_in_recurrent_mixers(network, activations):
            each *= rows.length
    return spans(count, network.budget.stream_rows(streams) // each)


def has_edits_in_recurrent_mixers(network: Network, activations: Activations) -> bool:
    """Each row of a stream then needs a copy of its prefix, and all run at once."""
    layers = activations.edits.by_layer if activations.carries_edits else ()
    recurrent = (k for k in layers if k and not network.shape(k)["side_by_side"])
    return any(activations.edits_at(k, activations.last_rows()).of_heads() for k in recurrent)


class Lane:
    """The stream of one order. It serves as a prefix through layer ``read_until``."""

    def __init__(
        self, order: Order, stream: Stream, starts: list[int], read_until: int, is_result: bool
    ) -> None:
        self.order, self.stream, self.starts = order, stream, starts
        self.read_until, self.is_result = read_until, is_result


class Transport:
    """Carries some rows from each of the ``starts`` to the last layer, at some orders.

    ``moved`` [S, N, d] replaces the rows' true states, and leaves their prefix as it is.
    """

    def __init__(
        self,
        network: Network,
        activations: Activations,
        starts: list[int],
        rows: Rows,
        orders: list[Order],
        moved: torch.Tensor | None = None,
    ) -> None:
        self.network = network
        self.activations = activations
        self.starts = starts
        self.moved = moved
        self.whole = whole_of(activations, rows)
        self.rows = distinct(rows, activations.nodes) if moved is None else rows
        # Order i is the model for i layers, so it can join that much later, from the true state.
        self.joins_late = moved is None and not activations.edits
        self.true = true_stream(self.whole) if None in orders else None
        self.length = 1 if orders == [0] else rows.length
        self.lanes = self.plan(orders)
        # For a reverse pass: by layer, the states that entered it and the prefix that they read.
        self.tape: dict[int, tuple[torch.Tensor, Prefix | None]] | None = None

    def plan(self, orders: list[Order]) -> list[Lane]:
        """Lower orders first: each is the prefix of the next."""
        finite = [order for order in orders if order is not None]
        below: dict[Order, Stream | None] = {0: None, None: self.true}
        lanes = []
        for order in range(max(finite, default=0)):
            nearest_reader = min(asked for asked in finite if asked > order)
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

    def run(self) -> Work[torch.Tensor]:
        """The rows of the one order after the last layer, [S, N, d]."""
        (finals,) = (yield from self.run_all()).values()
        return finals

    def run_all(self) -> Work[dict[Order, torch.Tensor]]:
        depth = self.network.depth
        numbers = range(self.lanes[0].starts[0] + 1, depth + 1)
        for layer in (yield from self.network.route.layers(self.activations, numbers, self.length)):
            self._step(layer)
            self.network.advance(sum(start < layer.number for start in self.starts))
        finals = {}
        for lane in (each for each in self.lanes if each.is_result):
            self._shrink(lane.stream)
            self._join(lane, list(range(len(lane.stream.x), len(self.starts))), depth, depth)
            finals[lane.order] = self.rows.spread(lane.stream.x)
        if self.tape is not None:
            self.tape[depth + 1] = (self.lanes[-1].stream.x, None)
        return finals

    def _step(self, layer: Layer) -> None:
        number, device = layer.number, self.network.devices[layer.number]
        streams = []
        if self.true is not None:
            self.true.x = self.whole.take(self.activations.states[number - 1])[None].to(device)
            self._use_kept(self.true, None, number, [0])
            streams.append(self.true)
        for lane in self.lanes:
            stream = lane.stream
            stream.is_read = number <= lane.read_until
            stream.goes_on = lane.is_result or number < lane.read_until
            if stream.is_read or stream.goes_on:
                lag = (lane.order or 0) if self.joins_late else 0
                due = [i for i, start in enumerate(lane.starts) if start + lag == number - 1]
                self._join(lane, due, number - 1, number)
            if not stream.is_read:
                self._shrink(stream)
            if len(stream.x) and (stream.is_read or stream.goes_on):
                stream.x = stream.x.to(device)
                self._use_kept(stream, lane.order, number, lane.starts)
                streams.append(stream)
        top = self.lanes[-1].stream
        # A copy, since x may be a view that would keep the whole prefix stream alive.
        entering = top.x.clone() if self.tape is not None else top.x
        if streams:
            step(layer, streams, self.network.typical(number))
        if self.tape is not None and len(entering):
            self.tape[number] = (entering, top.reads.offer(len(entering)) if top.reads else None)
        for stream in streams:
            stream.prefix = ()

    def _use_kept(self, stream: Stream, order: Order, layer: int, starts: list[int]) -> None:
        if (kept := self.activations.prefixes) is not None:
            stream.complete = lambda prefix: kept.complete(order, layer, starts, prefix)

    def _join(self, lane: Lane, indices: list[int], source: int, layer: int) -> None:
        """Add starts to a stream on the layer's device, from the true states at ``source``."""
        if not indices:
            return
        stream = lane.stream
        if lane.is_result and self.moved is not None:
            new = self.moved[indices]
        else:
            new = stream.rows.take(self.activations.states[source]).expand(len(indices), -1, -1)
        new = new.to(self.network.devices[layer], self.network.dtype)
        stream.x = torch.cat([stream.x.to(new.device), new]) if len(stream.x) else new.contiguous()

    def _shrink(self, stream: Stream) -> None:
        """Keep the asked rows alone, once no stream reads this one."""
        if stream.rows is not self.rows and len(stream.x):
            stream.x = stream.rows.select(stream.x, self.rows)
        stream.rows = self.rows
