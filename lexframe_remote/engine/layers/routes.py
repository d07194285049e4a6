"""A run of layers, by the route that the architecture names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ..forward import Truth, steered_pass
from ..network import Network
from .general import OwnLayer
from .opened import open_block

if TYPE_CHECKING:
    from ..types import Layer, Work


def open_layers(
    network: Network, truth: Truth, numbers: Iterable[int], length: int
) -> Work[Iterator[Layer]]:
    """These layers, ascending, for mixers that see ``length`` positions. Go through all of them."""
    numbers = list(numbers)
    if network.architecture["opened"] is not None or not numbers:
        return (open_block(network, number, length) for number in numbers)
    yield steered_pass([max(truth.sequences, key=len)[:length]])
    return _within_the_pass(network, truth, numbers, length)


def _within_the_pass(
    network: Network, truth: Truth, numbers: list[int], length: int
) -> Iterator[Layer]:
    for number in range(1, network.depth + 1):
        layer = OwnLayer(network, truth, number, length)
        if number in numbers:
            yield layer
        if not layer.has_run:
            network.skip([number], 1, length)
