"""How two computations of the same thing are compared."""

from __future__ import annotations

import math

import torch

from .finite import not_finite

# The client looks for these words, since a server's errors come back as text.
MISMATCH = "LexFrame does not match this model:"
REFUSED = "LexFrame cannot read this model:"
NO_DERIVATIVE = "LexFrame has no derivative of this model:"
NO_WEIGHTS = "LexFrame cannot take a source out:"
CANNOT = "LexFrame cannot do that with this model:"
SHARDED = "it is split by tensor parallelism, so code beside its weights sees only slices"
CHECK_TOKENS = 16
# Relative errors, by bytes a number. Rounding gives about 1e-6 and 1e-2; a wrong layout, 1.
REBUILT_TOLERANCE = {2: 0.15, 4: 2e-3, 8: 2e-3}
# The same modules on the same numbers differ only in the order of their sums.
RERUN_TOLERANCE = {2: 0.05, 4: 2e-4, 8: 2e-4}


def check_ids(vocabulary: int, max_length: int) -> list[int]:
    length = min(CHECK_TOKENS, max_length)
    return [(vocabulary // 97 + 37 * i * (i + 3)) % vocabulary for i in range(length)]


def relative_error(ours: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """The mean over rows, so that one row of huge coordinates cannot hide the others."""
    true = true.float()
    distance = (ours.to(true) - true).norm(dim=-1)
    return (distance / true.norm(dim=-1).clamp_min(1e-20)).mean()


def is_close(ours: torch.Tensor, true: torch.Tensor, dtype: torch.dtype | None = None) -> bool:
    tolerance = RERUN_TOLERANCE[(dtype or true.dtype).itemsize]
    return ours.shape == true.shape and float(relative_error(ours, true)) <= tolerance


def is_unchanged(
    found: torch.Tensor, remade: torch.Tensor, dtype: torch.dtype | None = None
) -> bool:
    """In every number, so that it shows a user's function that has changed a single one."""
    tolerance = max(RERUN_TOLERANCE[4], 4 * torch.finfo(dtype or found.dtype).eps)
    gap = (found.float() - remade.to(found.device).float()).abs().amax(-1)
    return bool((gap <= tolerance * remade.to(gap.device).abs().amax(-1)).all())


def require_close(dtype: torch.dtype, errors: dict[str, torch.Tensor]) -> None:
    for name, error in zip(errors, map(float, errors.values()), strict=True):
        if not math.isfinite(error):
            raise not_finite(dtype)
        if error > REBUILT_TOLERANCE[dtype.itemsize]:
            raise RuntimeError(f"{MISMATCH} {name} differs by {error:.2g} of its size")


def require(premise: bool, otherwise: str) -> None:
    if not premise:
        raise RuntimeError(f"{REFUSED} {otherwise}")


def cannot(cause_and_fix: str) -> RuntimeError:
    return RuntimeError(f"{CANNOT} {cause_and_fix}")
