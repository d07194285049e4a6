"""A linear map by the quicker of torch's two libraries.

On AMD's processors oneDNN runs at up to twice the rate of MKL, torch's default. On Intel's, MKL is
the quicker by a tenth or more.
"""

from __future__ import annotations

from typing import Any

import torch

from .torch_internals import has_onednn, is_intel, onednn_product

# With fewer rows than this, a product is quicker with the weight on the left.
FEW_ROWS = 64
# The same for MKL, which has a better way of its own for the fewest.
FEW_MKL_ROWS = range(12, 49)
# oneDNN compiles for each new size and keeps half a megabyte of it, so it sees only multiples.
ROW_STEP, SMALL_ROW_STEP = 32, 8
# A smaller weight saves less than the call costs.
LEAST_WEIGHTS = 2**16


def linear(input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
    """As ``torch.nn.functional.linear``, up to rounding."""
    if not _is_plain_product(input, weight, bias):
        return torch.nn.functional.linear(input, weight, bias)
    flat = input.reshape(-1, input.shape[-1])
    if is_intel():
        out = (weight @ flat.T).T.contiguous() if len(flat) in FEW_MKL_ROWS else flat @ weight.T
    elif len(flat) < FEW_ROWS:
        out = onednn_product(weight, padded(flat)).T[: len(flat)].contiguous()
    else:
        out = onednn_product(padded(flat), weight)[: len(flat)]
    return (out if bias is None else out.add_(bias)).view(*input.shape[:-1], -1)


def padded(x: torch.Tensor) -> torch.Tensor:
    """Rows that enter several products are padded beforehand, so that they are copied once."""
    step = ROW_STEP if len(x) > ROW_STEP else SMALL_ROW_STEP if len(x) > 1 else 1
    missing = 0 if is_intel() else -len(x) % step
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x.contiguous()


def _is_plain_product(x: Any, weight: Any, bias: Any) -> bool:
    """oneDNN's product knows no derivative of either kind, and no autocast."""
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
