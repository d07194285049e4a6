"""Heads of the general route that take some of their three inputs from other states.

The model's own layer runs on both kinds of states in one batch, and a projection's input is
swapped as the pass comes by.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..compare import cannot, is_close
from ..edits.layer import EditedLayer
from ..network import Network
from ..passes.masking import hide
from ..passes.running import steered_pass
from ..passes.site import Site
from ..rows import Rows
from .in_pass import drop_sources, no_weights

if TYPE_CHECKING:
    from ..protocols import HeadOutputs, Work
    from ..types import HeadInput


def with_swapped_inputs(
    network: Network,
    activations: Activations,
    number: int,
    states: tuple[torch.Tensor, torch.Tensor],
    choice: set[HeadInput],
) -> Work[HeadOutputs]:
    """As ``Route.received``. A control has all three inputs swapped, and must become the other."""
    count, length, _ = states[0].shape
    shape = network.shape(number)
    # Its own states are like no others, so nothing that goes round the projections can hide.
    control = states[1][:1].flip(1, 2)
    batch = torch.cat([*states, control]).to(network.devices[number - 1])
    yield steered_pass(activations.sequences * len(batch))
    network.skip(range(1, number), len(batch), length)
    Site(network, number - 1).set(batch)

    def swap_inputs() -> None:
        for name, path in shape["head_inputs"].items():
            projection = network.layer(number, path)
            y = projection.input.unflatten(0, (len(batch), -1))  # a sequence may have several lines
            own, other = y[:count], y[count:-1]
            swapped = torch.cat([other if name in choice else own, other, other[:1]])
            projection.input = swapped.flatten(0, 1)

    steps = activations.edits.of_sequence(0, [number])
    steps = [step.in_sequence(row) for row in range(len(batch)) for step in steps]
    edits = EditedLayer(steps, Rows([list(range(length))] * len(batch)), [length] * len(batch))
    dropped = None
    if edits.of("scores"):
        hide(network, number, edits)
    if edits.rows_under(edits.of("weights")):
        dropped = drop_sources(network, number, edits, None, swap_inputs)[: count * length]
        if dropped.isnan().any():
            raise no_weights(number)
    else:
        swap_inputs()
    mixed = network.layer(number, shape["projection"]).input.reshape(len(batch), length, -1)
    network.skip(range(number + 1, network.depth + 1), len(batch), length)
    if not is_close(mixed[-1], mixed[count]):
        raise cannot(
            f"the heads of layer {number} read more than their queries, keys and values. Choose "
            "an MLP or the output as the receiver."
        )
    return mixed[:count], None if dropped is None else dropped.unflatten(0, (count, length))
