"""The numbers of a diff, from its two sides."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ..engine.targets import divergence
from ..results.diffs import DIRECTIONS
from .diff_sides import Side


@dataclass(frozen=True)
class Comparer:
    """It lists ``top_k`` tokens each way, of those that ``is_listed`` [V] allows."""

    rank_by: str
    is_listed: torch.Tensor | None
    top_k: int

    def compare(self, ours: Side, theirs: Side) -> dict[str, np.ndarray]:
        """[layer, position, ...] each, but for those of the output, which are [1, position]."""
        x, y = ours.states.double(), theirs.states.double()
        by_layer = [
            self._of_readings(*pair) for pair in zip(ours.readings, theirs.readings, strict=True)
        ]
        found = {name: torch.stack([each[name] for each in by_layer]) for name in by_layer[0]}
        for name, values in found.items():  # a lens may have no map for a layer
            values[~(ours.is_defined & theirs.is_defined)] = -1 if "ids" in name else torch.nan
        found |= {
            "cosine": torch.cosine_similarity(x, y, dim=-1, eps=1e-30).clamp(-1, 1),
            "distance": (y - x).norm(dim=-1) / x.norm(dim=-1).clamp_min(1e-30),
            "output_kl": _exact_kl(theirs.output, ours.output)[None],
            # Each is between two roundings, and the two models have one each.
            "noise": (ours.noise + theirs.noise)[None] / 2,
        }
        if ours.patched_kl is not None:
            found["patched_kl"] = ours.patched_kl
        return {
            name: (values if "ids" in name else values.float()).numpy()
            for name, values in found.items()
        }

    def _of_readings(self, ours: torch.Tensor, theirs: torch.Tensor) -> dict[str, torch.Tensor]:
        """Of log-probabilities [position, V]. A token that does not change is not listed."""
        change = theirs - ours if self.rank_by == "log_probability" else theirs.exp() - ours.exp()
        if self.is_listed is not None:
            change = change.where(self.is_listed, 0)
        found = {"kl": _exact_kl(theirs, ours)}
        for name, sign in zip(DIRECTIONS, (1, -1), strict=True):
            sizes, ids = (sign * change).topk(self.top_k)
            found[f"{name}_ids"] = ids.where(sizes > 0, -1)
            found[f"{name}_change"] = (sign * sizes).where(sizes > 0, 0)
        return found


def _exact_kl(log_true: torch.Tensor, log_other: torch.Tensor) -> torch.Tensor:
    """In float64, since two models may differ by less than float32 rounds a sum."""
    return divergence(log_true.double().log_softmax(-1), log_other.double().log_softmax(-1))
