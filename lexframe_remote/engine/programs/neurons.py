"""The neurons that matter most: all are screened by a readout, and a few are then measured."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import call
from ..checks.compare import cannot, is_close
from ..derivatives.backward import Backward, transposed
from ..network import Network
from ..passes.activations import Activations
from ..writes import Writer

if TYPE_CHECKING:
    # A layer, and a neuron in it.
    Neuron = tuple[int, int]


class LastNeurons:
    """One layer's neurons at the last token of the one sequence."""

    def __init__(self, network: Network, activations: Activations, layer: int) -> None:
        shape = network.shape(layer)["neurons"]
        assert shape is not None
        self.network, self.count = network, shape["count"]
        self.projection = network.layer(layer, shape["projection"])
        norm = network.layer(layer, shape["post_norm"]) if shape["post_norm"] else None
        self.writer = Writer(self.projection, norm, network.architecture["norm_centres"])
        self.values = activations.neurons[layer][0, -1:].to(network.devices[layer])
        self.output = call(self.projection, self.values)
        edits = activations.edits_at(layer, activations.last_rows())
        marked = edits.write("mlp", torch.full_like(self.output, torch.nan), {})[1]
        # Where the MLP's whole write is set, no neuron has a share.
        self.gain = network.shape(layer)["gain"] if marked.isnan().all() else 0.0
        whole = self.gain * (self.output if norm is None else call(norm, self.output))
        if self.gain and not _is_write(whole, activations, layer):
            raise cannot(
                f"the MLP of layer {layer} does not end in its last projection. Leave the "
                "neurons out."
            )

    def scores(self, readout: torch.Tensor, backward: Backward | None) -> torch.Tensor:
        """[neuron]: its write times the readout [d]."""
        readout = readout.to(self.values.device)
        if self.writer.norm is not None:  # at a fixed scale it is a gain for each coordinate
            signs = 1.0 - 2.0 * (torch.arange(len(readout), device=readout.device) % 2)
            readout = readout * self.writer.normed(signs[None, None], self.output)[0, 0] * signs
            readout = readout - readout.mean() if self.writer.centres else readout
        pull = transposed(self.network, backward, self.projection, self.count, readout.device)
        return self.gain * self.values[0].float() * pull(readout[None])[0]

    def writes(self, chosen: list[int]) -> torch.Tensor:
        """[chosen, d]"""
        return (
            self.gain
            * self.writer.shares(self.values, self.output, self.count, chosen)[:, 0].float()
        )


def largest_neurons(
    network: Network,
    passes: list[Activations],
    readouts: torch.Tensor,
    backward: Backward | None,
    count: int,
) -> tuple[list[Neuron], torch.Tensor]:
    """Those that the readouts [layer, d] rate highest, and their writes [layer, slot, d].

    With a second pass, that of a source, a write is less the source's. The neurons come by layer,
    and each layer's fill its slots from the first.
    """
    layers = [k for k in range(1, network.depth + 1) if network.shape(k)["neurons"]]
    signs = [1, -1][: len(passes)]
    made = {k: [LastNeurons(network, each, k) for each in passes] for k in layers}
    scores = [
        torch.stack(
            [
                sign * each.scores(readouts[k - 1], backward)
                for sign, each in zip(signs, made[k], strict=True)
            ]
        )
        .sum(0)
        .cpu()
        for k in layers
    ]
    every = torch.cat(scores)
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
