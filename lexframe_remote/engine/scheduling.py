"""Carry states from their layer to the output.

Order 0 replaces each attention by its typical value. Order i attends with its own query, key
and value to the keys and values of order i - 1. Native attends to the true states. All
starting layers go through a block together, as [S, N, d], each joining when its turn comes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .forward import Truth
from .layers.opened import Block
from .layers.shortcuts import FEW_ROWS
from .maps import apply_map
from .network import Network
from .rows import Rows, spans

NATIVE = -1
# Float32 tensors of a stream's size that are alive at once inside a layer.
WORKING_COPIES = 12


def order_of(method: str, depth: int) -> int | None:
    """The order that a method runs at, or None for a lens. Past the depth, orders are equal."""
    if method == "native":
        return NATIVE
    return min(int(method[5:]), depth) if method.startswith("order") else None


def carry(
    network: Network,
    truth: Truth,
    starts: list[int],
    rows: Rows,
    methods: list[str],
    moved: torch.Tensor | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each method's final states [some of S, N, d], for ascending groups of ``starts``.

    ``moved`` [S, N, d] replaces the rows' true states, and leaves their prefix as it is.
    """
    orders = {method: order_of(method, network.depth) for method in methods}
    transported = sorted({order for order in orders.values() if order is not None})
    for at in start_groups(network, len(starts), rows, transported):
        begin = None if moved is None else moved[at]
        if transported:
            finals = Transport(network, truth, starts[at], rows, transported, begin).run()
        for method, order in orders.items():
            if order is None:
                yield method, _through_lens(network, truth, starts[at], rows, method, begin)
            else:
                yield method, finals[order]


def start_groups(network: Network, count: int, rows: Rows, orders: list[int]) -> list[slice]:
    """Groups of starting layers whose streams fit the limits."""
    top = max(orders, default=0)
    prefix_rows = len(rows.positions) * rows.length if top > 0 or NATIVE in orders else 0
    widest = max(prefix_rows, len(rows.positions) * rows.most)
    width = max(network.width, network.architecture["heads"] * network.architecture["head_width"])
    each = 4 * width * widest * (WORKING_COPIES + 2 * max(top, len(orders)))
    most = min(network.limits["stream_bytes"] // each, network.limits["stream_rows"] // widest)
    return spans(count, most)


def _through_lens(
    network: Network,
    truth: Truth,
    starts: list[int],
    rows: Rows,
    method: str,
    moved: torch.Tensor | None,
) -> torch.Tensor:
    states = []
    for index, layer in enumerate(starts):
        x = rows.take(truth.states[layer]) if moved is None else moved[index]
        affine = network.lenses.get(method, {}).get(layer)
        x = x if affine is None else apply_map(affine, x)
        states.append(x.to(network.devices[network.depth], network.dtype))
    return torch.stack(states)


def typical_attention(
    block: Block, typical: dict[str, torch.Tensor], y: torch.Tensor, rows: Rows
) -> torch.Tensor:
    """Order 0's attention output. Position 0 sees only itself, so it gets the true one."""
    a = apply_map(typical, y).to(y.dtype)
    first = rows.index("first", y)
    if len(first):
        a[:, first] = block.attention_alone(y[:, first])
    return a


class Stream:
    """The states of one order. It serves as a prefix through layer ``read_until``."""

    def __init__(self, order: int, rows: Rows, read_until: int, is_result: bool) -> None:
        self.order = order
        self.rows = rows
        self.read_until = read_until
        self.is_result = is_result
        self.x: Any = None

    def count(self) -> int:
        return 0 if self.x is None else len(self.x)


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
        self.network = network
        self.truth = truth
        self.starts = starts
        self.rows = rows
        self.whole = rows.with_prefixes()
        self.moved = moved
        # Order i is the model for i layers, so it can join that much later, from the true state.
        self.joins_late = moved is None and not truth.is_edited
        self.streams = self._plan(orders)
        self.tape: dict[int, tuple[torch.Tensor, Any]] | None = None

    def run(self) -> dict[int, torch.Tensor]:
        """The asked rows after the last layer, [S, N, d] for each order."""
        depth = self.network.depth
        for layer in range(self.starts[0] + 1, depth + 1):
            self._step(layer)
        finals = {}
        for stream in self.streams:
            if stream.is_result:
                self._shrink(stream)
                waiting = range(stream.count(), len(self.starts))
                self._join(stream, [(index, depth) for index in waiting], depth)
                finals[stream.order] = stream.x
        return finals

    def _plan(self, orders: list[int]) -> list[Stream]:
        """Lower orders first: each hands its keys and values to the next."""
        shared = self.moved is None
        streams = []
        for order in range(max(orders)):
            nearest_reader = min(asked for asked in orders if asked > order)
            until = self.network.depth - (nearest_reader - order) + 1
            streams.append(Stream(order, self.whole, until, shared and order in orders))
        served = [stream.order for stream in streams if stream.is_result]
        return streams + [Stream(n, self.rows, 0, True) for n in orders if n not in served]

    def _step(self, layer: int) -> None:
        block = self.network.block(layer, self.whole.length)
        prefixes: dict[int, Any] = {}
        attended = []
        for stream in self.streams:
            if layer > stream.read_until and not stream.is_result:
                stream.x = None
                continue
            lag = max(stream.order, 0) if self.joins_late else 0
            due = [i for i, start in enumerate(self.starts) if start + lag == layer - 1]
            self._join(stream, [(index, layer - 1) for index in due], layer)
            if layer > stream.read_until:
                self._shrink(stream)
            if stream.x is not None:
                stream.x = stream.x.to(self.network.devices[layer])
                if (a := self._attend(stream, block, layer, prefixes)) is not None:
                    attended.append((stream, a))
        _finish(block, attended)

    def _attend(self, stream: Stream, block: Block, layer: int, prefixes: dict[int, Any]) -> Any:
        """The attention's output, or None where only the stream's keys and values are needed."""
        rows = stream.rows
        goes_on = stream.is_result or layer < stream.read_until
        y = block.apply("attention_norm", stream.x)
        if stream.order != 0 or layer <= stream.read_until:
            own = block.project(y, rows, queries=goes_on and stream.order != 0)
        if layer <= stream.read_until:
            prefixes[stream.order] = (rows.pad(own[1]), rows.pad(own[2]))
        if not goes_on:
            return None
        prefix = None
        if stream.order == 0:
            a = typical_attention(block, self.network.typical[layer], y, rows)
        else:
            if stream.order == NATIVE:
                prefix = true_prefix(block, self.truth.states[layer - 1].to(y.device), self.whole)
            else:
                prefix = tuple(part[: len(y)] for part in prefixes[stream.order - 1])
            a = block.attention(own, prefix, rows)
        if self.tape is not None and stream.is_result:
            # A copy, since x may be a view that would keep the whole prefix stream alive.
            self.tape[layer] = (stream.x.clone(), prefix)
        return a

    def _join(self, stream: Stream, entries: list[tuple[int, int]], layer: int) -> None:
        """Add starts to a stream, each as (its index, the layer of the state it begins from)."""
        if not entries:
            return
        if stream.is_result and self.moved is not None:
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


def _finish(block: Block, attended: list[tuple[Stream, torch.Tensor]]) -> None:
    """Small streams join the large one, since alone they would wait on reading the weights."""
    counts = [a.shape[0] * a.shape[1] for _, a in attended]
    if len(counts) < 2 or sum(counts) - max(counts) > FEW_ROWS:
        for stream, a in attended:
            stream.x = block.finish(stream.x, a)
        return
    x = torch.cat([stream.x.flatten(0, 1) for stream, _ in attended])
    finished = block.finish(x[None], torch.cat([a.flatten(0, 1) for _, a in attended])[None])
    for (stream, a), own in zip(attended, finished[0].split(counts), strict=True):
        stream.x = own.view(a.shape)


def true_prefix(block: Block, states: torch.Tensor, whole: Rows) -> tuple[Any, Any]:
    """The keys and values of the true states [B, T, d], as [1, B, T, K, D]."""
    y = block.apply("attention_norm", whole.take(states)[None])
    _, k, v = block.project(y, whole, queries=False)
    return whole.pad(k), whole.pad(v)
