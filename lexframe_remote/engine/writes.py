"""What a recorded pass has at a place in the model, such as one head's write."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .activations import Activations, Record
from .edits.steps import WRITES
from .network import Network
from .rows import Rows
from .weights import weight_if_cheaper

if TYPE_CHECKING:
    from .types import End, Place


def record_for(places: list[End]) -> Record:
    """What a pass must record, so that these places can be read from it."""
    return Record(
        states=[layer for layer, _, _ in places],
        writes=[layer for layer, part, _ in places if part in WRITES],
        heads=[layer for layer, part, head in places if head is not None or part == "heads"],
        neurons=[layer for layer, part, _ in places if part == "neurons"],
    )


def at_place(network: Network, activations: Activations, place: Place, rows: Rows) -> torch.Tensor:
    """What is there at each row, [N, ...]."""
    if place["head"] is not None:
        return writes_of_heads(network, activations, place["layer"], rows, [place["head"]])[0]
    return rows.take(of_part(activations, place["part"])[place["layer"]])


def writes_of_heads(
    network: Network,
    activations: Activations,
    layer: int,
    rows: Rows,
    heads: list[int],
    weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """[heads, N, d], with zeros where the layer has no heads. See ``output_weight``."""
    if not network.shape(layer)["heads"]:
        write = rows.take(activations.writes["attention"][layer])
        return write.new_zeros(len(heads), *write.shape)
    mixed = rows.take(activations.mixed[layer])
    output = rows.take(activations.attention[layer])
    writes = network.attention_writer(layer).shares(mixed, output, heads, weight)
    return activations.edits_at(layer, rows).head_writes(writes, heads)


def output_weight(network: Network, layer: int, width: int, rows: int) -> torch.Tensor | None:
    """Of the projection of the heads, ``width`` wide, if it makes this many writes cheaper."""
    projection = network.layer(layer, network.shape(layer)["projection"])
    found = weight_if_cheaper(network, projection, width, network.devices[layer], rows)
    return None if found is None else found[0]


def writes_of_senders(
    network: Network, passes: list[Activations], senders: list[End], rows: Rows
) -> list[list[torch.Tensor]]:
    """In each pass, the write [N, d] of each of one layer's senders. Its heads come first."""
    layer = senders[0][0]
    heads = [head for _, _, head in senders if head is not None]
    weight = None
    if heads:
        count = len(passes) * len(heads) * rows.count
        weight = output_weight(network, layer, passes[0].mixed[layer].shape[-1], count)
    found = []
    for each in passes:
        of_heads = writes_of_heads(network, each, layer, rows, heads, weight) if heads else ()
        others = (of_part(each, part)[layer] for _, part, _ in senders[len(heads) :])
        found.append([*of_heads, *map(rows.take, others)])
    return found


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
        new = self.source_rows.take(of_part(self.source, part)[layer]).to(dtype)
        return new - self.rows.take(of_part(self.prompt, part)[layer])

    def change_of_heads(
        self, network: Network, layer: int, heads: list[int], dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """[head, N, d]: each head's write on the source less that on the prompt."""
        new = writes_of_heads(network, self.source, layer, self.source_rows, heads).to(dtype)
        return new - writes_of_heads(network, self.prompt, layer, self.rows, heads)


def of_part(activations: Activations, part: str) -> dict[int, torch.Tensor]:
    """By layer. The embedding's write is the first state."""
    others = {
        "state": activations.states,
        "heads": activations.mixed,
        "neurons": activations.neurons,
    }
    return (activations.writes | others)[part]
