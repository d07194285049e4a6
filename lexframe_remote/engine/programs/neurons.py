"""The neurons that matter most: all are screened by a readout, and a few are then measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..compare import cannot, is_close
from ..derivatives.base import Derivatives
from ..network import Network

if TYPE_CHECKING:
    # A layer, and a neuron in it.
    Neuron = tuple[int, int]


class LastNeurons:
    """One layer's neurons at the last token of the one sequence."""

    def __init__(self, network: Network, activations: Activations, layer: int) -> None:
        shape = network.shape(layer)["neurons"]
        assert shape is not None
        self.projection = network.layer(layer, shape["projection"])
        self.writer = network.neuron_writer(layer)
        self.values = activations.neurons[layer][0, -1:].to(network.devices[layer])
        self.output = self.writer.output(self.values)
        edits = activations.edits_at(layer, activations.last_rows())
        if not edits.apply("mlp", torch.full_like(self.output, torch.nan)).isnan().all():
            self.writer.gain = 0.0  # the MLP's whole write is set, so no neuron has a share
        elif not _is_write(self.writer.write(self.output), activations, layer):
            raise cannot(
                f"the MLP of layer {layer} does not end in its last projection. Leave the "
                "neurons out."
            )

    def scores(self, readout: torch.Tensor, derivatives: Derivatives) -> torch.Tensor:
        """[neuron]: its write times the readout [d]."""
        readout = readout.to(self.values.device)
        if self.writer.norm is not None:  # at a fixed scale it is a gain for each coordinate
            signs = 1.0 - 2.0 * (torch.arange(len(readout), device=readout.device) % 2)
            readout = readout * self.writer.normed(signs[None, None], self.output)[0, 0] * signs
            readout = readout - readout.mean() if self.writer.centres else readout
        pull = derivatives.transposed(self.projection, self.writer.count, readout.device)
        return self.writer.gain * self.values[0].float() * pull(readout[None])[0]

    def writes(self, chosen: list[int]) -> torch.Tensor:
        """[chosen, d]"""
        return self.writer.shares(self.values, self.output, chosen)[:, 0].float()


def largest_neurons(
    network: Network,
    passes: list[Activations],
    readouts: torch.Tensor,
    derivatives: Derivatives,
    count: int,
) -> tuple[list[Neuron], torch.Tensor]:
    """The neurons that the readouts [layer, d] rate highest, and their writes [layer, slot, d].

    With a second pass, that of a source, a write is less the source's. The neurons come by layer,
    and each layer's fill its slots from the first.
    """
    layers = [k for k in range(1, network.depth + 1) if network.shape(k)["neurons"]]
    signs = [1, -1][: len(passes)]
    made = {k: [LastNeurons(network, each, k) for each in passes] for k in layers}
    scores = [
        torch.stack(
            [
                sign * each.scores(readouts[k - 1], derivatives)
                for sign, each in zip(signs, made[k], strict=True)
            ]
        )
        .sum(0)
        .to(readouts.device)
        for k in layers
    ]
    every = torch.cat(scores).cpu()
    is_chosen = torch.zeros_like(every, dtype=torch.bool)
    is_chosen[every.abs().topk(min(count, len(every))).indices] = True
    by_layer = [each.nonzero()[:, 0].tolist() for each in is_chosen.split(list(map(len, scores)))]
    writes = readouts.new_zeros(network.depth, max(map(len, by_layer)), network.width)
    for layer, chosen in zip(layers, by_layer, strict=True):
        for sign, each in zip(signs, made[layer], strict=True) if chosen else ():
            writes[layer - 1, : len(chosen)] += sign * each.writes(chosen).to(writes)
    return [(k, i) for k, chosen in zip(layers, by_layer, strict=True) for i in chosen], writes


def _is_write(ours: torch.Tensor, activations: Activations, layer: int) -> bool:
    """The true one may be a remainder, rounded as the whole state is."""
    true, x = activations.writes["mlp"][layer][0, -1:], activations.states[layer][0, -1:]
    return is_close(ours, true) or is_close(x + (ours - true.to(ours)).to(x), x)
