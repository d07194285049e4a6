"""Readouts and basis vectors: a token's two directions at a layer.

readout  b(v) = J^T (w_v - w_mean)
basis    s(v) = argmin |J delta - (W^T W)^-1 w_v|^2 + damping |delta|^2, with b(v) . s(v) = 1
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..forward import Truth
from ..network import Network
from ..regression import precise
from ..rows import spans
from .copies import Weights
from .jacobian import pull_back
from .solvers import damping_for, exact, lsmr

if TYPE_CHECKING:
    from ..types import Work


class Directions:
    """The directions of some tokens. ``gram_inverse`` is kept if given, and made if needed."""

    def __init__(
        self, network: Network, tokens: list[int], gram_inverse: Any, needs_basis: bool
    ) -> None:
        self.weights = Weights(network)
        device = network.devices[network.depth]
        unembedding = self.weights.matrix(
            network.head(), network.architecture["head_inputs"], device
        )[0]
        chunks = spans(len(unembedding), network.limits["probe_numbers"] // network.width)
        total = sum(unembedding[at].float().sum(0) for at in chunks)
        self.rows = unembedding[tokens].float().to(device)
        self.centred = self.rows - (total / len(unembedding)).to(device)  # type: ignore[union-attr]
        self.centred *= network.architecture["logit_scale"]
        self.gram_inverse = gram_inverse
        if needs_basis and gram_inverse is None:
            gram = _gram(unembedding, chunks)
            del unembedding
            self.gram_inverse = torch.linalg.pinv(gram, hermitian=True)

    def routes(self) -> list[str]:
        return sorted(self.weights.routes)

    def readouts(
        self, truth: Truth, starts: list[int], position: int, method: str
    ) -> Work[torch.Tensor]:
        """[S, tokens, d]"""
        return pull_back(self.weights, truth, starts, position, method, self.centred, torch.clone)

    def basis(
        self, truth: Truth, starts: list[int], position: int, method: str, solver: str
    ) -> Work[torch.Tensor]:
        """[S, tokens, d]"""
        rows = precise(self.rows)
        targets = rows @ self.gram_inverse.to(rows)

        def solve(pulled: torch.Tensor) -> torch.Tensor:
            jacobian = precise(pulled)
            problem = (jacobian, targets, damping_for(jacobian, targets))
            if solver == "exact":
                delta = exact(*problem)
            else:
                # How far 30 steps get depends on the precision, and the authors' is float32.
                delta = precise(lsmr(problem[0].float(), problem[1].float(), problem[2].float()))
            gain = (precise(self.centred) @ jacobian * delta).sum(1, keepdim=True)
            return (delta / gain).float().to(self.rows.device)

        identity = torch.eye(rows.shape[1], device=self.rows.device)
        return pull_back(self.weights, truth, starts, position, method, identity, solve)


def _gram(unembedding: torch.Tensor, chunks: list[slice]) -> torch.Tensor:
    gram = precise(unembedding.new_zeros(unembedding.shape[1], unembedding.shape[1]))
    for at in chunks:
        rows = precise(unembedding[at])
        gram.addmm_(rows.T, rows)
    return gram
