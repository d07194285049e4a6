"""The one test that numbers are finite. It sees every pass, and every result."""

from __future__ import annotations

import torch

# The client looks for these words, since a server's errors come back as text.
NOT_FINITE = "LexFrame met NaN or infinity in"


def not_finite(dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(f"{NOT_FINITE} {str(dtype).removeprefix('torch.')}")


def require_finite(numbers: torch.Tensor, model_dtype: torch.dtype) -> None:
    if not numbers.isfinite().all():
        raise not_finite(model_dtype)
