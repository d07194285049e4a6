"""A linear map by oneDNN, which on AMD's processors runs at up to twice the rate of torch's MKL."""

from __future__ import annotations

from typing import Any

import torch

from .torch_internals import has_onednn, onednn_product

# With fewer rows than this, a product is quicker with the weight on the left.
FEW_ROWS = 64
# oneDNN compiles for each new size and keeps half a megabyte of it, so it sees only multiples.
ROW_STEP, SMALL_ROW_STEP = 32, 8
# A smaller weight saves less than the call costs.
LEAST_WEIGHTS = 2**16


def linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    """As ``torch.nn.functional.linear``, up to rounding."""
    if not _suits_onednn(input, weight, bias):
        return torch.nn.functional.linear(input, weight, bias)
    flat = input.reshape(-1, input.shape[-1])
    if len(flat) < FEW_ROWS:
        out = onednn_product(weight, padded(flat)).T[: len(flat)].contiguous()
    else:
        out = onednn_product(padded(flat), weight)[: len(flat)]
    return (out if bias is None else out.add_(bias)).view(*input.shape[:-1], -1)


def padded(x: torch.Tensor) -> torch.Tensor:
    """Rows that enter several products are padded beforehand, so that they are copied once."""
    step = ROW_STEP if len(x) > ROW_STEP else SMALL_ROW_STEP if len(x) > 1 else 1
    missing = -len(x) % step
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x.contiguous()


def _suits_onednn(x: Any, weight: Any, bias: Any) -> bool:
    """Its product knows no derivative of either kind, and no autocast."""
    if (
        weight.numel() < LEAST_WEIGHTS
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    are_plain = all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.dtype == torch.float32
        and each.is_cpu
        and each.layout == torch.strided
        and torch.autograd.forward_ad.unpack_dual(each).tangent is None
        for each in ((x, weight) if bias is None else (x, weight, bias))
    )
    is_matrix = are_plain and weight.dim() == 2 and weight.is_contiguous()
    return is_matrix and x.numel() > 0 and has_onednn()
