"""Attention weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.edited import studied_pass
from ..passes.observing import wanted_pass

if TYPE_CHECKING:
    from typing import TypedDict

    from ..passes.steps import EditStep
    from ..types import Work

    class Weights(TypedDict):
        """By sequence and layer, [H, query, key], for the layers that have them."""

        weights: dict[int, dict[int, torch.Tensor]]


# For a weight that cannot be told, since a reply holds finite numbers alone.
UNKNOWN = -1.0


def attention(
    network: Network, sequences: list[list[int]], layers: list[int], edits: list[EditStep]
) -> Work[Weights]:
    # A layer's input gives its weights, and its output tells which device it is on.
    wanted = wanted_pass(sequences, [*layers, *(layer - 1 for layer in layers)])
    activations = yield from studied_pass(network, wanted, edits)
    weights = {}
    for sequence in range(len(sequences)):
        found = yield from network.route.weights(activations, layers, sequence)
        weights[sequence] = {layer: each.nan_to_num(UNKNOWN) for layer, each in found.items()}
    return {"weights": weights}
