"""Which effects cannot be told from the rounding of half precision, and how that is said."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from ..context import warn

# The noise is a root mean square: rounding alone passes it in a third of all effects, and twice
# it in one of twenty.
CLEARANCE = 2.0
HALF_PRECISIONS = ("bfloat16", "float16")


def is_under(effects: np.ndarray | float, noise: float) -> np.ndarray:
    return np.abs(effects) < CLEARANCE * noise


def known_noise(noise: float, dtype: str) -> float:
    """A file of format version 3 or earlier has none, which leaves it open in half precision."""
    return 0.0 if math.isnan(noise) and dtype not in HALF_PRECISIONS else noise


def noise_of_mean(noises: list[float]) -> float:
    """Prompts round independently."""
    return math.hypot(*noises) / len(noises) if noises else math.nan


def warn_if_mostly_noise(found: Iterable[tuple[np.ndarray, float]], dtype: str, what: str) -> None:
    """``found`` has arrays of effects, each with its noise."""
    under = defined = 0
    for effects, noise in found:
        under += int(is_under(effects, noise).sum())
        defined += int(np.isfinite(effects).sum())
    if 2 * under > defined:
        warn(
            f"Most of these {what} lie within the noise of {dtype}'s rounding, so their signs and "
            "order mean nothing. Rely on the larger ones, take the mean over more prompts, or "
            "run the model in float32."
        )
