"""The general route: any decoder runs its own layers, and we stand in for each mixer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..checks.premises import check_premises
from ..network import Network
from ..passes.activations import Activations
from ..passes.edits import LayerEdits
from ..passes.masking import hide
from ..passes.observing import Observer
from ..rows import spans
from .masked_reading import by_masks
from .own_inputs import with_swapped_inputs
from .own_layer import own_layers
from .own_weights import own_weights

if TYPE_CHECKING:
    from ..types import Attended, DerivativeSource, HeadInput, Layer, Link, Pass, Work


class General:
    runs_whole_layers = True
    # Only its check can tell what its layers have.
    is_known = False
    takes_head_shares = grows_batches = carries_edits = False

    def __init__(self, network: Network) -> None:
        self.network = network

    def check(self) -> Work[None]:
        return check_premises(self.network)

    def observe(self, wanted: Pass) -> Activations:
        return Observer(self.network, wanted).run()

    def hide(self, number: int, edits: LayerEdits) -> None:
        hide(self.network, number, edits)

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int, bare: bool = False
    ) -> Work[Iterator[Layer]]:
        assert not activations.lasting.keys() - {0}, "the client asks for no such transport"
        return own_layers(self.network, activations, list(numbers), length)

    def attended(
        self, activations: Activations, layers: list[int], links: list[Link]
    ) -> Work[dict[int, Attended]]:
        by_sequence = []
        self.network.expect(len(links))
        for sequence in sorted({link[0] for link in links}):
            readers, sources = torch.tensor([link[1:] for link in links if link[0] == sequence]).T
            chosen = sources[:, None] == torch.arange(int(readers.max()) + 1)
            by_sequence.append(
                (yield from by_masks(self.network, activations, layers, sequence, readers, chosen))
            )
        found = {}
        for number in layers:
            if all(number in each for each in by_sequence):
                weights, values = zip(*(each[number] for each in by_sequence), strict=True)
                found[number] = (torch.cat(weights), torch.cat(values))
        return found

    def read_from(
        self,
        activations: Activations,
        number: int,
        sequence: int,
        readers: torch.Tensor,
        chosen: torch.Tensor,
    ) -> Work[Attended | None]:
        found = yield from by_masks(self.network, activations, [number], sequence, readers, chosen)
        return found.get(number)

    def weights(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        """Those that the mixers give out themselves, and the others by masks, which is slow."""
        found = yield from own_weights(self.network, activations, layers, sequence)
        others = [k for k in layers if k not in found and self.network.shape(k)["side_by_side"]]
        return (
            found | (yield from self._by_masks(activations, others, sequence)) if others else found
        )

    def _by_masks(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        network, length = self.network, len(activations.sequences[sequence])
        readers, sources = torch.tril_indices(length, length, device="cpu")
        found = {k: torch.zeros(network.shape(k)["heads"], length, length) for k in layers}
        network.expect(len(readers))
        for at in spans(len(readers), network.budget.rows(each=-(-len(layers) // 4))):
            chosen = sources[at, None] == torch.arange(length)
            read = yield from by_masks(network, activations, layers, sequence, readers[at], chosen)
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
    ) -> Work[list[torch.Tensor]]:
        outputs = []
        for choice in choices:
            outputs.append(
                (yield from with_swapped_inputs(self.network, activations, number, states, choice))
            )
        return outputs

    def backward_checks(self) -> list[tuple[DerivativeSource, list[int]]]:
        return [("modules", list(range(1, self.network.depth + 1)))]
