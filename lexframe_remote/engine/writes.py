"""What a part adds to the residual stream, and the shares of that which its heads have."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .calls import call
from .network import Network
from .passes.activations import Activations
from .rows import Rows

if TYPE_CHECKING:
    from .passes.steps import Place
    from .types import Function


def at_place(network: Network, activations: Activations, place: Place, rows: Rows) -> torch.Tensor:
    """What is there at each row, [N, ...]."""
    layer, part, head = place["layer"], place["part"], place["head"]
    if head is not None:
        return writes_of_heads(network, activations, layer, rows, [head])[0]
    others = {"state": activations.states, "heads": activations.mixed}
    return rows.take(
        ({**activations.writes, **others, "neurons": activations.neurons})[part][layer]
    )


def writes_of_heads(
    network: Network, activations: Activations, layer: int, rows: Rows, heads: list[int]
) -> torch.Tensor:
    """[heads, N, d], with zeros where the layer has no heads."""
    if not network.shape(layer)["heads"]:
        write = rows.take(activations.writes["attention"][layer])
        return write.new_zeros(len(heads), *write.shape)
    mixed, a = rows.take(activations.mixed[layer]), rows.take(activations.attention[layer])
    writes = head_writes(network, layer, mixed, a, heads)
    return activations.edits_at(layer, rows).head_writes(writes, heads)


def attention_write(network: Network, layer: int, a: torch.Tensor) -> torch.Tensor:
    """From the mixer's output."""
    shape = network.shape(layer)
    normed = call(network.layer(layer, shape["post_norm"]), a) if shape["post_norm"] else a
    return shape["gain"] * normed


def at_scale_of(
    whole: torch.Tensor,
    pieces: torch.Tensor,
    function: Function,
    centres: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """What each of the pieces [n, N, d] adds to ``function(whole)``, and what its biases do.

    The function is a norm, then anything linear. Stretched to the size of the whole [N, d], a
    piece gets the whole's scale from the norm itself.
    """

    def size(x: torch.Tensor) -> torch.Tensor:
        x = x.float()
        return (x - x.mean(-1, keepdim=True) if centres else x).norm(dim=-1, keepdim=True)

    shares = (size(pieces) / size(whole)).nan_to_num(0, 0)
    stretched = pieces / torch.where(shares > 0, shares, 1)
    values = function(torch.cat([0 * stretched[:1], stretched]).to(whole.dtype)).float()
    return (values[1:] - values[0]) * shares, values[0]


def head_writes(
    network: Network, layer: int, mixed: torch.Tensor, a: torch.Tensor, heads: list[int]
) -> torch.Tensor:
    """The projection's input [N, H * D] and output [N, d] -> each head's write, [heads, N, d]."""
    shape = network.shape(layer)
    norm = network.layer(layer, shape["post_norm"]) if shape["post_norm"] else None
    writer = Writer(network.layer(layer, shape["projection"]), norm, shape["post_norm_centres"])
    return shape["gain"] * writer.shares(mixed, a, shape["heads"], heads)


class Writer:
    """A projection of heads or neurons into the stream, and the norm that may follow it."""

    def __init__(self, projection: Function, norm: Function | None, centres: bool) -> None:
        self.projection, self.norm, self.centres = projection, norm, centres

    def shares(
        self, inputs: torch.Tensor, output: torch.Tensor, count: int, chosen: list[int]
    ) -> torch.Tensor:
        """The writes [chosen, ..., d] of some of the ``count`` units in ``inputs`` [..., n]."""
        owner = torch.arange(inputs.shape[-1], device=inputs.device) * count // inputs.shape[-1]
        units = torch.tensor([*chosen, -1], device=inputs.device)  # -1 leaves the bias alone
        shares = call(self.projection, inputs * (owner == units.view(-1, *[1] * inputs.dim())))
        return self.normed(shares[:-1] - shares[-1], output).to(output.dtype)

    def normed(self, pieces: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        """Pieces of the projection's output, as they leave the norm."""
        if (norm := self.norm) is None:
            return pieces
        return at_scale_of(output, pieces, lambda x: call(norm, x), self.centres)[0]
