"""The model from some layer on, for changed rows that see each other and the true prefix."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.activations import Activations
from ..rows import Rows
from .recurrence import Stream, step
from .scheduling import true_stream

if TYPE_CHECKING:
    from ..types import Work


def rerun(
    network: Network,
    activations: Activations,
    starts: list[int],
    rows: Rows,
    begin: Callable[[int], torch.Tensor],
    worth: float = 1,
    only_last: bool = False,
) -> Work[torch.Tensor]:
    """The final states [S, N, d], from ``begin(layer)`` [N, d]. A variant is a sequence of rows.

    With ``only_last`` they are [S, variant, d]. ``worth`` is its share of the progress.
    """
    owners = sorted(set(rows.sources))
    true = true_stream(Rows([list(range(len(activations.sequences[b]))) for b in owners], owners))
    stream = Stream(rows, true, in_place=True)
    last = torch.tensor([len(positions) for positions in rows.positions]).cumsum(0) - 1
    kept = last if only_last else slice(None)
    stream.x = begin(starts[0])[None]
    finals = [stream.x[:, kept]]
    numbers = range(starts[0] + 1, network.depth + 1)
    for layer in (yield from network.route.layers(activations, numbers, rows.length)):
        device, streams = network.devices[layer.number], [true, stream]
        true.x = true.rows.take(activations.states[layer.number - 1])[None].to(device)
        stream.x = stream.x.to(device)
        if layer.number == network.depth and only_last:  # the others need only be read
            streams.append(
                Stream(Rows([each[-1:] for each in rows.positions], rows.sources), stream)
            )
            streams[-1].x, stream.is_read, stream.goes_on = stream.x[:, last], True, False
        step(layer, streams)
        network.advance(worth * len(streams[-1].x))
        joining = [begin(layer.number)[None].to(device)] if layer.number in starts else []
        if layer.number == network.depth:
            finals = [streams[-1].x, *(x[:, kept] for x in joining)]
        elif joining:
            stream.x = torch.cat([stream.x, *joining])
    return torch.cat(finals)
