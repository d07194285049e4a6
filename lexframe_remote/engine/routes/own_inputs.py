"""Heads of the general route that take some of their three inputs from other states.

The model's own layer runs on both kinds of states in one batch, and a projection's input is
swapped as the pass comes by.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..checks.compare import cannot, is_close
from ..network import Network
from ..passes.activations import Activations
from ..passes.masking import hide
from ..passes.observing import steered_pass
from ..passes.site import Site
from ..rows import Rows

if TYPE_CHECKING:
    from ..types import HeadInput, Work


def with_swapped_inputs(
    network: Network,
    activations: Activations,
    number: int,
    states: tuple[torch.Tensor, torch.Tensor],
    choice: set[HeadInput],
) -> Work[torch.Tensor]:
    """As ``Route.received``. A witness has all three inputs swapped, and must become the other."""
    (count, length, _), shape = states[0].shape, network.shape(number)
    # Its own states are like no others, so nothing that goes round the projections can hide.
    witness = states[1][:1].flip(1, 2)
    batch = torch.cat([*states, witness]).to(network.devices[number - 1])
    yield steered_pass(activations.sequences * len(batch))
    network.skip(range(1, number), len(batch), length)
    Site(network, number - 1).set(batch)
    rows = Rows([list(range(length))] * len(batch), [0] * len(batch))
    if (edits := activations.edits_at(number, rows)).has("scores"):
        hide(network, number, edits)
    for name, path in shape["head_inputs"].items():
        projection = network.layer(number, path)
        y = projection.input
        own, other = y[:count], y[count:-1]
        projection.input = torch.cat([other if name in choice else own, other, other[:1]])
    mixed = network.layer(number, shape["projection"]).input.reshape(len(batch), length, -1)
    network.skip(range(number + 1, network.depth + 1), len(batch), length)
    if not is_close(mixed[-1], mixed[count]):
        raise cannot(
            f"the heads of layer {number} read more than their queries, keys and values. Choose "
            "an MLP or the output as the receiver."
        )
    return mixed[:count]
