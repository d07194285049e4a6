"""Attention weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..compare import cannot
from ..delivery import delivered
from ..network import Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..rows import Rows

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Work
    from ..types import SentEdits

    class Weights(TypedDict):
        """By sequence and layer, [H, query, key], for the layers that have them."""

        weights: dict[int, dict[int, torch.Tensor]]


# For a weight that cannot be told, since a reply holds finite numbers alone.
UNKNOWN = -1.0


def attention(
    network: Network, sequences: list[list[int]], layers: list[int], edits: SentEdits
) -> Work[Weights]:
    loaded = yield from load_edits(network, edits)
    # The opened route makes the weights itself, unless a user's function may have changed them.
    are_given = network.route.runs_whole_layers or loaded.functions
    attending = [
        k for k in layers if network.shape(k)["heads"] and network.shape(k)["mixer_chunk"] == 1
    ]
    # A layer's input gives its weights, and its output tells which device it is on.
    record = Record(
        [*layers, *(layer - 1 for layer in layers)], weights=attending if are_given else ()
    )
    activations = yield from run_pass(network, sequences, record, loaded, may_share=not are_given)
    others = [layer for layer in attending if layer not in activations.weights]
    if others and loaded.functions:
        raise cannot(
            f"under a function, the weights of layer {others[0]} must come from the model itself, "
            "which gives out none. Use eager attention, or edits such as Ablate and Mask."
        )
    weights = {}
    for sequence, ids in enumerate(sequences):
        length = len(ids)
        found = {
            k: each[sequence, :, :length, :length].float()
            for k, each in activations.weights.items()
        }
        if others:
            found |= yield from network.route.weights(activations, others, sequence)
        rows = Rows([list(range(length))], [sequence])
        for layer, each in found.items():
            ablated = activations.edits_at(layer, rows).links("weights", len(each), length)
            if ablated is not None:
                each = each.masked_fill(ablated.transpose(0, 1).to(each.device), 0)
            found[layer] = each.nan_to_num(UNKNOWN)
        weights[sequence] = delivered(found, network.dtype)  # which frees the device for the next
    return {"weights": weights}
