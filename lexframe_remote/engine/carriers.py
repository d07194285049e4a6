"""What a state is about: it is moved into a fixed text, at its own layer, and the model finishes.

carrier     x replaces the state of the text's last token, and gives that token's x_L
broadcast   scale * x is added from the fifth token on, and gives the mean change in x_L
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .forward import Truth, wanted_pass
from .network import Network
from .reruns import rerun
from .rows import Rows, spans
from .scheduling import NATIVE, Transport, rows_at_once, start_groups

if TYPE_CHECKING:
    from .types import Carrier, Work

# The first tokens draw attention whatever they hold, so they are left as they are.
UNTOUCHED_TOKENS = 4


def in_carrier(
    network: Network, carrier: Carrier, starts: list[int], x: torch.Tensor
) -> Work[torch.Tensor]:
    """States [S, N, d] -> what the head is given, in the same shape."""
    ids = tuple(carrier["ids"])
    if ids not in network.carrier_passes:
        network.carrier_passes[ids] = yield wanted_pass([list(ids)], range(network.depth + 1))
    truth = network.carrier_passes[ids]
    if carrier["scale"] is None:
        return (yield from _in_place_of_last(network, truth, starts, x))
    return (yield from _broadcast(network, truth, starts, carrier["scale"] * x.float()))


def _in_place_of_last(
    network: Network, truth: Truth, starts: list[int], x: torch.Tensor
) -> Work[torch.Tensor]:
    rows, pieces = Rows([[len(truth.sequences[0]) - 1] * x.shape[1]]), []
    for at in start_groups(network, truth, starts, rows, [NATIVE]):
        finals = yield from Transport(network, truth, starts[at], rows, [NATIVE], x[at]).run()
        pieces.append(finals[NATIVE])
    return torch.cat(pieces)


def _broadcast(
    network: Network, truth: Truth, starts: list[int], added: torch.Tensor
) -> Work[torch.Tensor]:
    length, columns = len(truth.sequences[0]), []
    plain = {layer: truth.states[layer][:, UNTOUCHED_TOKENS:] for layer in (*starts, network.depth)}
    for some in spans(added.shape[1], rows_at_once(network, 1) // length):
        count, pieces = some.stop - some.start, []
        rows = Rows([list(range(UNTOUCHED_TOKENS, length))] * count, [0] * count)

        def begin(layer: int, some: slice = some) -> torch.Tensor:
            moved = plain[layer] + added[starts.index(layer), some, None].to(plain[layer].device)
            return moved.flatten(0, 1).to(network.dtype)

        for at in start_groups(network, truth, starts, rows, [1]):
            finals = yield from rerun(
                network, truth, starts[at], rows, begin, count / added.shape[1]
            )
            pieces.append((rows.pad(finals).float() - plain[network.depth]).mean(2))
        columns.append(torch.cat(pieces))
    return torch.cat(columns, dim=1)
