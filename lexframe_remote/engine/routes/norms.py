"""Plain copies of a known family's norms, whose gain and bias are found by calling them once."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import call
from ..head import normalised
from ..network import Network

if TYPE_CHECKING:
    from ..types import Envoy, Function, OpenedSettings


def norm_width(settings: OpenedSettings, role: str) -> int:
    heads = {"query_norm": settings["heads"], "key_norm": settings["key_heads"]}
    if role not in heads:
        return settings["width"]
    return settings["head_width"] * (1 if settings["norms_each_head"] else heads[role])


def plain_norm(
    network: Network, settings: OpenedSettings, envoy: Envoy, role: str, device: torch.device
) -> Function:
    """It computes in float32, and rounds once to the dtype of its input."""

    def normalise(x: torch.Tensor) -> torch.Tensor:
        return normalised(x, settings["norm_centres"], settings["epsilon"])

    if envoy.path not in network.norms:
        signs = 1.0 - 2.0 * (torch.arange(norm_width(settings, role), device=device) % 2)
        plus, minus, bias = call(
            envoy, torch.stack([signs, -signs, 0 * signs]).to(network.dtype)
        ).float()
        network.norms[envoy.path] = (plus - minus) / (2 * normalise(signs)), bias
    gain, bias = network.norms[envoy.path]
    return lambda x: torch.addcmul(bias, normalise(x.float()), gain).to(x.dtype)
