"""The model from some layer on, for changed rows that see each other and the true prefix."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .forward import Truth
from .layers.routes import open_layers
from .network import Network
from .recurrence import Stream, step
from .rows import Rows
from .scheduling import true_stream

if TYPE_CHECKING:
    from .types import Work


def rerun(
    network: Network,
    truth: Truth,
    starts: list[int],
    rows: Rows,
    begin: Callable[[int], torch.Tensor],
    worth: float = 1,
) -> Work[torch.Tensor]:
    """The final states [S, N, d], from ``begin(layer)`` [N, d]. A variant is a sequence of rows.

    ``worth`` is its share of the progress.
    """
    owners = sorted(set(rows.sources))
    true = true_stream(Rows([list(range(len(truth.sequences[b]))) for b in owners], owners))
    stream = Stream(rows, true, in_place=True)
    stream.x = begin(starts[0])[None]
    numbers = range(starts[0] + 1, network.depth + 1)
    for layer in (yield from open_layers(network, truth, numbers, rows.length)):
        device = network.devices[layer.number]
        true.x = true.rows.take(truth.states[layer.number - 1])[None].to(device)
        stream.x = stream.x.to(device)
        step(layer, [true, stream])
        network.advance(worth * len(stream.x))
        if layer.number in starts:
            stream.x = torch.cat([stream.x, begin(layer.number)[None].to(device)])
    return stream.x
