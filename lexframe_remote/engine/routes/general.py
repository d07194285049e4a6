"""The general route: any decoder runs its own layers, and we stand in for each mixer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..edits.layer import EditedLayer
from ..network import Network
from ..passes.masking import hide
from ..passes.observing import Observer
from ..rows import spans
from .in_pass import drop_sources, no_weights
from .own_inputs import with_swapped_inputs
from .own_layer import own_layers
from .source_weights import weights_by_masks
from .with_edits import with_edits

if TYPE_CHECKING:
    from ..protocols import HeadOutputs, Layer, Pass, Work
    from ..types import Attended, HeadInput, Link


class General:
    runs_whole_layers = True
    # Only its check can tell what its layers have.
    is_known = False
    takes_head_shares = grows_batches = False

    def __init__(self, network: Network) -> None:
        self.network = network

    def observe(self, wanted: Pass) -> Activations:
        return Observer(self.network, wanted).run()

    def mask_in_pass(
        self, number: int, edits: EditedLayer, found: Activations
    ) -> torch.Tensor | None:
        """A row whose weight cannot be told is noted as doubtful, so that the pass runs again."""
        if not edits.of("weights"):
            hide(self.network, number, edits)
            return None
        if not edits.rows_under(edits.of("weights")):
            return None
        known = found.doubtful.get(number, [])
        is_guarded = bool(found.edits.functions)
        dropped = drop_sources(self.network, number, edits, known, None, is_guarded)
        if untold := dropped.isnan().any(1).nonzero()[:, 0].tolist():
            if set(untold) & set(known):
                raise no_weights(number)
            found.doubtful[number] = known + untold
        return dropped.nan_to_num(0)

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int, bare: bool = False
    ) -> Work[Iterator[Layer]]:
        layers = yield from own_layers(self.network, activations, list(numbers), length)
        return (with_edits(layer, activations) for layer in layers)

    def attended(
        self, activations: Activations, layers: list[int], links: list[Link]
    ) -> Work[dict[int, Attended]]:
        by_sequence = []
        self.network.expect(len(links))
        for sequence in sorted({link[0] for link in links}):
            readers, sources = torch.tensor([link[1:] for link in links if link[0] == sequence]).T
            by_masks = weights_by_masks(
                self.network, activations, layers, sequence, readers, sources
            )
            by_sequence.append((yield from by_masks))
        found = {}
        for number in layers:
            if all(number in each for each in by_sequence):
                weights, values = zip(*(each[number] for each in by_sequence), strict=True)
                found[number] = (torch.cat(weights), torch.cat(values))
        return found

    def weights(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        """By masks, which is slow."""
        network, length = self.network, len(activations.sequences[sequence])
        layers = [number for number in layers if network.shape(number)["side_by_side"]]
        readers, sources = torch.tril_indices(length, length, device="cpu")
        found = {k: torch.zeros(network.shape(k)["heads"], length, length) for k in layers}
        network.expect(len(readers))
        for at in spans(len(readers), network.budget.rows(each=-(-len(layers) // 4))):
            links = (readers[at], sources[at])
            read = yield from weights_by_masks(network, activations, layers, sequence, *links)
            layers = list(read)
            for number, (weights, _) in read.items():
                found[number][:, readers[at], sources[at]] = weights.T.cpu().clamp(0, 1)
        return {number: found[number] for number in layers}

    def received(
        self,
        activations: Activations,
        number: int,
        states: tuple[torch.Tensor, torch.Tensor],
        choices: list[set[HeadInput]],
    ) -> Work[list[HeadOutputs]]:
        outputs = []
        for choice in choices:
            outputs.append(
                (yield from with_swapped_inputs(self.network, activations, number, states, choice))
            )
        return outputs
