"""The method. With F the rest of layer k, and y the mixer's input from a stream's own state:

    h0_k(t) = F(h0_k-1(t), typical(y))                                          order 0
    hi_k(t) = F(hi_k-1(t), mixer([h(i-1)_k-1 before t, hi_k-1 at t]))           order i

Native reads the true states in place of the order below. Position 0 sees only itself, so it is
exact in every stream. Order n from every layer costs (n + 1)(L + 1) / 2 forward passes;
``scheduling`` leaves out what no result needs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..maps import apply_map
from ..rows import Rows

if TYPE_CHECKING:
    from ..protocols import Layer
    from ..types import Affine, Prefix


class Stream:
    """States x [S, N, d] at some rows. It takes its prefix from ``reads``, or is of order 0.

    A stream that ``is_read`` holds whole sequences. One that does not go on is only read. Rows
    ``in_place`` take their positions in the prefix, and so see each other.
    """

    def __init__(self, rows: Rows, reads: Stream | None = None, in_place: bool = False) -> None:
        self.rows, self.reads, self.in_place = rows, reads, in_place
        self.x = torch.empty(0)  # no start has joined it yet
        self.prefix: Prefix = ()
        self.is_read, self.goes_on = False, True
        # In place: which of the read stream's sequences each of its own is. By default, its source.
        self.owners: torch.Tensor | None = None
        self.complete: Callable[[Prefix], None] | None = None  # fills in what a reader has kept

    def offer(self, starts: int) -> Prefix:
        """The prefix for the first ``starts`` of a stream that reads this one."""
        return tuple(part[:starts] for part in self.prefix)


def step(layer: Layer, streams: list[Stream], typical: Affine | None = None) -> None:
    """Carry the streams through one layer. Each comes after the one that it reads."""
    outputs: list[torch.Tensor | None] = []
    inputs = layer.enter([(stream.x, stream.rows) for stream in streams])
    for stream, y in zip(streams, inputs, strict=True):
        mixes = stream.goes_on and stream.reads is not None
        own = layer.project(y, stream.rows) if mixes or stream.is_read else ()
        if stream.is_read and stream.in_place:
            stream.prefix = _prefix_for(stream, own)
        elif stream.is_read:
            stream.prefix = tuple(map(stream.rows.as_prefix, own))
            if stream.complete is not None:
                stream.complete(stream.prefix)
        if mixes:
            outputs.append(
                layer.mix(y, own, _prefix_for(stream, own), stream.rows, stream.in_place)
            )
        elif stream.goes_on:
            outputs.append(typical_output(layer, typical, y, stream.rows))
        else:
            outputs.append(None)
    states = layer.finish([(stream.x, a) for stream, a in zip(streams, outputs, strict=True)])
    for stream, x in zip(streams, states, strict=True):
        stream.x = x


def typical_output(
    layer: Layer, typical: Affine | None, y: torch.Tensor, rows: Rows
) -> torch.Tensor:
    assert typical is not None, "order 0 needs a calibration"
    a = apply_map(typical, y).to(y.dtype)
    first = rows.index("first", y)
    if "head_shares" in typical:
        shares = typical["head_shares"].repeat(y.shape[1], 1)
        shares[first], a[:, first] = 1, 0
        return a + layer.alone(y, shares)
    if len(first):
        a[:, first] = layer.alone(y[:, first])
    return a


def _prefix_for(stream: Stream, own: Prefix) -> Prefix:
    assert stream.reads is not None
    rows, starts = stream.rows, len(stream.x)
    if not stream.in_place:
        return stream.reads.offer(starts)
    if stream.owners is None:
        slots = {source: slot for slot, source in enumerate(stream.reads.rows.sources)}
        stream.owners = torch.tensor([slots[source] for source in rows.sources])
    owners = stream.owners = stream.owners.to(stream.x.device)
    copies = [part.expand(starts, *part.shape[1:])[:, owners] for part in stream.reads.prefix]
    for copy, part in zip(copies, own, strict=True):
        copy[:, rows.index("sequence", part), rows.index("position", part)] = part
    return tuple(copies)
