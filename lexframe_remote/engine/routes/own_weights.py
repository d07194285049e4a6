"""Attention weights as a mixer gives them beside its output, which eager attention does."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import length_of, tensors_in
from ..network import Network
from ..passes.activations import Activations
from ..passes.masking import hide
from ..passes.observing import steered_pass
from ..passes.site import Site
from ..rows import Rows

if TYPE_CHECKING:
    from ..types import Work

# A row adds up to 1, or to less beside a sink. Rounding to half precision adds under this much.
ROUNDING = 0.02


def own_weights(
    network: Network, activations: Activations, layers: list[int], sequence: int
) -> Work[dict[int, torch.Tensor]]:
    """[H, query, key] on the CPU, for the layers that give them. Only those layers run again."""
    ids, found = activations.sequences[sequence], {}
    rows, own = (
        Rows([list(range(len(ids)))], [sequence]),
        (slice(sequence, sequence + 1), slice(len(ids))),
    )
    yield steered_pass([ids])
    for number in range(1, network.depth + 1):
        shape = network.shape(number)
        if number not in layers or not shape["heads"] or shape["mixer_chunk"] > 1:
            network.skip([number], 1, len(ids))
            continue
        others = {key: each[own] for key, each in activations.token_inputs[number].items()}
        Site(network, number - 1).set(activations.states[number - 1][own].clone(), others)
        if (edits := activations.edits_at(number, rows)).has("scores"):
            hide(network, number, edits)
        output = network.layer(number, shape["mixer"]).output
        for each in tensors_in(output[1:] if length_of(output) else ()):
            if each.shape == (1, shape["heads"], len(ids), len(ids)) and _are_weights(each):
                found[number] = each[0].float().cpu()
    return found


def _are_weights(given: torch.Tensor) -> bool:
    """And not scores, or a bias of the same shape."""
    is_causal = not given.triu(1).any()
    return bool(is_causal and given.min() >= 0 and given.float().sum(-1).max() <= 1 + ROUNDING)
