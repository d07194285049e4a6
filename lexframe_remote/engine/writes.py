"""What a recorded pass has at a place in the model, such as one head's write."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .activations import Activations
from .network import Network
from .rows import Rows

if TYPE_CHECKING:
    from .types import Place


def at_place(network: Network, activations: Activations, place: Place, rows: Rows) -> torch.Tensor:
    """What is there at each row, [N, ...]."""
    if place["head"] is not None:
        return writes_of_heads(network, activations, place["layer"], rows, [place["head"]])[0]
    others = {
        "state": activations.states,
        "heads": activations.mixed,
        "neurons": activations.neurons,
    }
    return rows.take((activations.writes | others)[place["part"]][place["layer"]])


def writes_of_heads(
    network: Network, activations: Activations, layer: int, rows: Rows, heads: list[int]
) -> torch.Tensor:
    """[heads, N, d], with zeros where the layer has no heads."""
    if not network.shape(layer)["heads"]:
        write = rows.take(activations.writes["attention"][layer])
        return write.new_zeros(len(heads), *write.shape)
    mixed = rows.take(activations.mixed[layer])
    output = rows.take(activations.attention[layer])
    writes = network.attention_writer(layer).shares(mixed, output, heads)
    return activations.edits_at(layer, rows).head_writes(writes, heads)


class Pairs:
    """Some ``rows`` of the prompts' pass, each with the row of the sources' pass that it takes."""

    def __init__(
        self, prompt: Activations, rows: Rows, source: Activations, source_rows: Rows
    ) -> None:
        self.prompt = prompt
        self.rows = rows
        self.source = source
        self.source_rows = source_rows

    def change_of_write(
        self, layer: int, part: str, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """[N, d]: the source's write less the prompt's, subtracted in ``dtype`` if given."""
        new = self.source_rows.take(self.source.writes[part][layer]).to(dtype)
        return new - self.rows.take(self.prompt.writes[part][layer])

    def change_of_heads(
        self, network: Network, layer: int, heads: list[int], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """[head, N, d]: each head's write on the source less that on the prompt."""
        new = writes_of_heads(network, self.source, layer, self.source_rows, heads).to(dtype)
        return new - writes_of_heads(network, self.prompt, layer, self.rows, heads)
