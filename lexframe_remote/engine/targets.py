"""A target is one token, or a contrast of two. Its coefficient is read before any soft cap."""

from __future__ import annotations

import torch

from .forward import Truth
from .network import Network
from .rows import Rows


def resolve_target(network: Network, truth: Truth, target: list[int], position: int) -> list[int]:
    """No target means the model's top token at the position."""
    return target or [int(truth.output(network, Rows([[position]])).argmax())]


def coefficient(logits: torch.Tensor, target: list[int]) -> torch.Tensor:
    against = logits.mean(-1) if len(target) == 1 else logits[..., target[1]]
    return logits[..., target[0]] - against


def divergence(log_true: torch.Tensor, log_other: torch.Tensor) -> torch.Tensor:
    """KL from the first distribution to the second, in nats."""
    return (log_true.exp() * (log_true - log_other)).sum(-1).clamp_min(0)
