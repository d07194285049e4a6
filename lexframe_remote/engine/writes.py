"""Shares of a sum through the norm that follows it, with that norm's scale held fixed."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .calls import call
from .network import Network


def at_scale_of(
    whole: torch.Tensor,
    pieces: torch.Tensor,
    function: Callable[[torch.Tensor], torch.Tensor],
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
    owner = torch.arange(mixed.shape[-1], device=mixed.device) * shape["heads"] // mixed.shape[-1]
    chosen = torch.tensor([*heads, -1], device=mixed.device)  # -1 leaves the bias alone
    shares = call(
        network.layer(layer, shape["projection"]), mixed * (owner == chosen[:, None, None])
    )
    shares = shares[:-1] - shares[-1]
    if shape["post_norm"]:
        norm = network.layer(layer, shape["post_norm"])
        shares = at_scale_of(a, shares, lambda x: call(norm, x), shape["post_norm_centres"])[0]
    return (shape["gain"] * shares).to(a.dtype)
