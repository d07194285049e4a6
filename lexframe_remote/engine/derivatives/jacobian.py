"""Derivatives of the transport at one position, with the prefix held fixed.

J is the Jacobian of final_norm(transport(x)). One transport records each layer's input and prefix,
and the reverse pass then pulls cotangents back through one layer at a time.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.activations import Activations
from ..rows import Rows, spans
from ..transport.methods import Method
from ..transport.recurrence import Stream, step
from ..transport.scheduling import Transport
from .backward import Backward, LayerStep
from .differences import by_differences

if TYPE_CHECKING:
    from ..types import Function, Layer, Work


def pull_back(
    network: Network,
    backward: Backward | None,
    activations: Activations,
    starts: list[int],
    position: int,
    method: Method,
    cotangents: torch.Tensor,
    use: Function,
    move: torch.Tensor | None = None,
) -> Work[torch.Tensor]:
    """``use`` of ``cotangents @ J`` [C, d], stacked over the starting layers.

    J is taken at the true state, or at that plus ``move`` [d].
    """
    rows, used = Rows([[position]]), []
    if backward is None:
        for start in starts:
            x = activations.states[start][0, position]
            x = x if move is None else x + move.to(x)
            jacobian = yield from by_differences(network, activations, start, position, method, x)
            used.append(use(cotangents @ jacobian))
        return torch.stack(used)
    at_once = network.budget.taped_starts(len(cotangents), rows.length)
    for group in method.groups(activations, starts, rows):
        for at in spans(len(starts[group]), at_once):
            some = starts[group][at]
            x = torch.stack([rows.take(activations.states[layer]).to(cotangents) for layer in some])
            x = x if move is None else x + move.to(x)
            transport = method.transport(activations, some, rows, x)
            if transport is None:
                pulled = _through_final_norm(backward, method, some, x, cotangents)
            else:
                transport.tape = {}
                finals = yield from transport.run()
                pulled = _through_final_norm(backward, method, some, finals, cotangents)
                for number in range(network.depth, 0, -1):
                    yield from reverse_step(backward, transport, number, pulled)
            used += [use(each) for each in pulled[:, :, 0].unbind(1)]
    return torch.stack(used)


def reverse_step(
    backward: Backward, transport: Transport, number: int, pulled: torch.Tensor
) -> Work[None]:
    """Take cotangents [C, S, N, d], in place, back through one layer of a taped transport."""
    assert transport.tape is not None
    if number not in transport.tape:
        return
    x, prefix = transport.tape[number]
    after = transport.tape.pop(number + 1)[0][: len(x)]

    def one_step(layer: Layer, rows: Rows, x: torch.Tensor) -> torch.Tensor:
        stream = Stream(rows)
        if prefix is not None:
            stream.reads = Stream(rows)
            stream.reads.prefix = prefix
        stream.x = x
        step(layer, [stream], backward.network.typical.get(number))
        return stream.x

    begun = pulled[:, : len(x)]
    taped = LayerStep(number, transport.length, one_step, transport.rows, x, after)
    begun.copy_((yield from backward.pull_through_layer(transport.activations, taped, begun)))


def _through_final_norm(
    backward: Backward, method: Method, starts: list[int], x: torch.Tensor, cotangents: torch.Tensor
) -> torch.Tensor:
    """Through each start's lens, if it has one, and the final norm: [C, S, 1, d]."""
    norm = backward.final_norm()

    def read(states: torch.Tensor) -> torch.Tensor:
        pairs = zip(starts, states, strict=True)
        return norm(torch.stack([method.mapped(layer, each) for layer, each in pairs]))

    return backward.pull(read, x, cotangents[:, None, None].expand(-1, len(x), 1, -1))
