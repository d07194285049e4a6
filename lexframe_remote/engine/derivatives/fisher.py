"""Moves that harm the other tokens least, where each is weighed by its probability.

With q the output among the tokens that are held, and w_q their mean row of the unembedding:

    B  has a row sqrt(q_i) J^T (w_i - w_q) for each of the likeliest, and one for the rest, pooled
    d  = (B^T B + damping I)^-1 b, for a readout b

|B delta|^2 / 2 approximates the KL among the held tokens.
"""

from __future__ import annotations

import torch

from ..regression import precise

# Chosen on validation text. The damping is relative to |B|^2.
LIKELIEST = 160
DAMPING = 1e-3


class Harm:
    """How the held tokens have moved from ``log_first`` to ``log_now``, both [V].

    Both weigh, so a token that has risen with the steered one comes to be held too.
    """

    def __init__(self, log_first: torch.Tensor, log_now: torch.Tensor, held: torch.Tensor) -> None:
        first, now = (each.where(held, -torch.inf).softmax(-1) for each in (log_first, log_now))
        self.q = (first + now) / 2
        self.likeliest = self.q.topk(min(LIKELIEST, int(held.sum()) - 1)).indices
        rest = self.q.index_fill(0, self.likeliest, 0)
        self.shares = torch.cat([self.q[self.likeliest], rest.sum()[None]])
        self.within_rest = rest / rest.sum().clamp_min(torch.finfo(rest.dtype).tiny)
        moved = (log_now - log_first).where(held, 0)
        self.moved = torch.cat([moved[self.likeliest], (self.within_rest @ moved)[None]])

    def mixtures(self) -> torch.Tensor:
        """[group, V]: each group's row of the unembedding is this mixture of the tokens' rows."""
        alone = self.likeliest[:, None] == torch.arange(len(self.q), device=self.q.device)
        return torch.cat([alone.float(), self.within_rest[None]])

    def least(self, groups: torch.Tensor, readouts: torch.Tensor) -> torch.Tensor:
        """The direction [k, d] for each readout [k, d], given those of the groups."""
        return self._solve(self._weighted(groups), precise(readouts)).float().to(readouts.device)

    def repair(
        self, groups: torch.Tensor, readouts: torch.Tensor, directions: torch.Tensor
    ) -> torch.Tensor:
        """The move [d] that takes the held tokens back, and changes nothing along the readouts."""
        rows, along, free = self._weighted(groups), precise(readouts), precise(directions)
        back = -self._solve(rows, self._weighted(self.moved[:, None]).T @ rows)[0]
        undone = torch.linalg.pinv(along @ free.T) @ (along @ back)
        return (back - undone @ free).float().to(readouts.device)

    def _weighted(self, by_group: torch.Tensor) -> torch.Tensor:
        by_group, shares = precise(by_group), precise(self.shares)[:, None]
        return shares.sqrt() * (by_group - (shares * by_group).sum(0))

    def _solve(self, rows: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """By Woodbury's identity, in the space of the groups."""
        gram = rows @ rows.T
        damping = (DAMPING * torch.linalg.eigvalsh(gram)[-1]).clamp_min(1e-30)
        gram.diagonal().add_(damping)
        return (vectors - torch.linalg.solve(gram, rows @ vectors.T).T @ rows) / damping
