"""A token's directions at a layer. The third, of least harm, is in ``fisher``.

readout  b(v) = J^T (w_v - w_mean)
basis    s(v) = argmin |J delta - (W^T W)^-1 w_v|^2 + damping |delta|^2, with b(v) . s(v) = 1
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.activations import Activations
from ..regression import precise
from ..rows import Rows, spans
from ..transport.methods import Method
from .backward import Backward, by_weight, transposed
from .fisher import Harm
from .jacobian import pull_back
from .solvers import damping_for, exact, lsmr
from .weights import weight_and_bias

if TYPE_CHECKING:
    from ..types import Solver, Work


class TokenDirections:
    """The directions of some tokens. ``gram_inverse`` is kept if given, and made if needed."""

    def __init__(
        self,
        network: Network,
        backward: Backward | None,
        tokens: list[int],
        gram_inverse: torch.Tensor | None,
        needs_basis: bool,
    ) -> None:
        self.network, self.backward, self.gram_inverse = network, backward, gram_inverse
        device, size = network.devices[network.depth], network.architecture["vocabulary"]
        head = (network.head(), network.architecture["head_inputs"], device)
        unembedding = None
        if needs_basis and gram_inverse is None:
            unembedding = weight_and_bias(network, *head)[0]
            rows_of = by_weight(network, unembedding, device)
        else:
            rows_of = transposed(network, backward, *head)
        # The last row adds up those of all tokens.
        chosen, every_token = (
            torch.tensor([*tokens, -1], device=device)[:, None],
            torch.arange(size, device=device),
        )
        rows = torch.cat(
            [
                rows_of(((every_token == chosen[at]) | (chosen[at] < 0)).float())
                for at in spans(len(chosen), network.budget.head_rows)
            ]
        )
        self.rows, self.mean_row = rows[:-1], rows[-1] / size
        self.centred = (self.rows - self.mean_row) * network.architecture["logit_scale"]
        self._rows_of = rows_of if unembedding is None else None
        if unembedding is not None:
            gram = _gram(unembedding, spans(size, network.budget.weight_rows(network.width)))
            del unembedding, rows_of
            self.gram_inverse = torch.linalg.pinv(gram, hermitian=True)

    def readouts(
        self, activations: Activations, starts: list[int], position: int, method: Method
    ) -> Work[torch.Tensor]:
        """[S, tokens, d]"""
        return pull_back(
            self.network,
            self.backward,
            activations,
            starts,
            position,
            method,
            self.centred,
            torch.clone,
        )

    def with_groups(self, harm: Harm) -> torch.Tensor:
        """The tokens' centred rows of the unembedding, and then those of the held groups."""
        assert self._rows_of is not None
        mixtures, network = harm.mixtures(), self.network
        rows = [
            self._rows_of(mixtures[at]) for at in spans(len(mixtures), network.budget.head_rows)
        ]
        centred = (torch.cat(rows) - self.mean_row) * network.architecture["logit_scale"]
        return torch.cat([self.centred, centred])

    def fisher(
        self, activations: Activations, starts: list[int], position: int, method: Method
    ) -> Work[torch.Tensor]:
        """[S, tokens, d]: each raises its token's log-probability, with the least KL in the rest.

        A token's own row may stay among the held ones, since it only scales that token's direction.
        """
        log_first = self.network.output(activations, Rows([[position]]))[0]
        harm = Harm(log_first, log_first, torch.ones_like(log_first, dtype=torch.bool))

        def solve(pulled: torch.Tensor) -> torch.Tensor:
            own, groups = pulled[: len(self.rows)], pulled[len(self.rows) :]
            return harm.least(groups, own - harm.shares.to(groups) @ groups)

        cotangents = self.with_groups(harm)
        return pull_back(
            self.network, self.backward, activations, starts, position, method, cotangents, solve
        )

    def basis(
        self,
        activations: Activations,
        starts: list[int],
        position: int,
        method: Method,
        solver: Solver,
    ) -> Work[torch.Tensor]:
        """[S, tokens, d]"""
        assert self.gram_inverse is not None
        rows = precise(self.rows)
        targets = rows @ self.gram_inverse.to(rows)

        def solve(pulled: torch.Tensor) -> torch.Tensor:
            if not pulled.any():  # a later edit overwrites the state, so no move gets past it
                return torch.zeros_like(self.rows)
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
        return pull_back(
            self.network, self.backward, activations, starts, position, method, identity, solve
        )


def _gram(unembedding: torch.Tensor, chunks: list[slice]) -> torch.Tensor:
    gram = precise(unembedding.new_zeros(unembedding.shape[1], unembedding.shape[1]))
    for at in chunks:
        rows = precise(unembedding[at])
        gram.addmm_(rows.T, rows)
    return gram
