"""The one way to finish the model from changed states: as a stream over the true prefix."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..budget import STREAM_OVER_PREFIX
from ..network import Network
from ..rows import Rows, distinct, spans
from .recurrence import Stream, step
from .scheduling import start_groups, true_stream

if TYPE_CHECKING:
    from ..protocols import Work


def finish(
    network: Network,
    activations: Activations,
    starts: list[int],
    rows: Rows,
    changed: Callable[[int], torch.Tensor],
    in_place: bool = False,
    only_last: bool = False,
    worth: float = 1,
) -> Work[torch.Tensor]:
    """The final states [S, N, d], if the rows have the states ``changed(start)`` [N, d] there.

    A row reads the true positions before it. Rows ``in_place`` take their positions in a copy of
    their sequence, and so see each other; ``only_last`` then gives each sequence's last row alone.
    ``worth`` is this call's share of the progress.
    """
    if in_place:
        each = len(rows.positions) * max(rows.most, rows.length // STREAM_OVER_PREFIX)
        groups = spans(len(starts), network.budget.stream_rows() // each)
        owners = sorted(set(rows.sources))
        whole = Rows([list(range(len(activations.sequences[b]))) for b in owners], owners)
    else:
        groups = start_groups(network, activations, len(starts), rows, [None])
        whole = distinct(rows.with_prefixes(), activations.nodes)
    last = torch.tensor([len(positions) for positions in rows.positions]).cumsum(0) - 1
    kept = last if only_last else slice(None)
    finals = []
    for some in (starts[at] for at in groups):
        true = true_stream(whole)
        stream = Stream(rows, true, in_place)
        stream.x = changed(some[0])[None].to(network.dtype)
        streams = [true, stream]
        numbers = range(some[0] + 1, network.depth + 1)
        for layer in (yield from network.route.layers(activations, numbers, rows.length)):
            device = network.devices[layer.number]
            true.x = whole.take(activations.states[layer.number - 1])[None].to(device)
            stream.x = stream.x.to(device)
            if layer.number == network.depth and only_last:  # the others need only be read
                streams.append(
                    Stream(Rows([each[-1:] for each in rows.positions], rows.sources), stream)
                )
                streams[-1].x = stream.x[:, last]
                stream.is_read, stream.goes_on = True, False
            step(layer, streams)
            network.advance(worth * len(streams[-1].x))
            if layer.number in some and layer.number < network.depth:
                stream.x = torch.cat([stream.x, changed(layer.number)[None].to(stream.x)])
        finals += [streams[-1].x] if numbers else []
    if starts[-1] == network.depth:
        finals.append(
            changed(network.depth)[None, kept].to(network.devices[network.depth], network.dtype)
        )
    return torch.cat(finals)
