"""Derivatives by central differences, where the model's modules give no gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..compare import NO_DERIVATIVE
from ..rows import Rows, spans
from ..transport.methods import final_states
from .base import Derivatives, Origin

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Function

# Relative to the state's root mean square. The median of three outvotes a switch of experts.
STEPS = (2.0**-6, 2.0**-8, 2.0**-10)
LARGEST_DISAGREEMENT = 0.01
TOO_COARSE = "here it has no true backward pass, and differences in half precision would be wrong"


def require_derivative(is_right: bool, otherwise: str) -> None:
    if not is_right:
        raise RuntimeError(f"{NO_DERIVATIVE} {otherwise}")


class Differences(Derivatives):
    def names(self) -> list[str]:
        return ["central differences"]

    def require_exact(self) -> None:
        require_derivative(not self.network.is_half(), TOO_COARSE)

    def pull_back(
        self,
        origin: Origin,
        cotangents: torch.Tensor,
        use: Function,
        move: torch.Tensor | None = None,
    ) -> Work[torch.Tensor]:
        self.require_exact()
        used = []
        for start in origin.starts:
            x = origin.activations.states[start][0, -1]
            jacobian = yield from self._jacobian(
                origin, start, x if move is None else x + move.to(x)
            )
            used.append(use(cotangents @ jacobian))
        return torch.stack(used)

    def _jacobian(self, origin: Origin, start: int, x: torch.Tensor) -> Work[torch.Tensor]:
        """J at the state x, [outputs, d]."""

        def normed(moved: torch.Tensor) -> Work[torch.Tensor]:
            rows = Rows([[origin.position] * len(moved)])
            finals = yield from final_states(
                origin.method, origin.activations, [start], rows, moved[None]
            )
            return self.network.normed(finals[0])

        most = self.network.budget.rows(each=4)  # either way from x, and what each gives
        found, disagreement = yield from central_differences(
            normed, x, x.square().mean().sqrt(), most
        )
        require_derivative(
            disagreement < LARGEST_DISAGREEMENT,
            f"here it has no true backward pass, and differences disagree by {disagreement:.0%}",
        )
        return found.T


def central_differences(
    function: Callable[[torch.Tensor], Work[torch.Tensor]],
    x: torch.Tensor,
    size: torch.Tensor | float,
    most: int,
) -> Work[tuple[torch.Tensor, float]]:
    """[d, ...] of a function of points [M, d], ``most`` at a time, and how the steps disagree."""
    estimates = []
    for step in STEPS:
        moves, rows = step * size * torch.eye(len(x), device=x.device), []
        for at in spans(len(x), most):
            moved = torch.cat([x + moves[at], x - moves[at]])
            plus, minus = (yield from function(moved)).float().chunk(2)
            taken = torch.sub(*moved.chunk(2)).sum(1).to(plus)
            rows.append((plus - minus) / taken.view(-1, *[1] * (plus.dim() - 1)))
        estimates.append(torch.cat(rows))
    low, median, high = torch.stack(estimates).sort(0).values
    return median, float(torch.minimum(median - low, high - median).norm() / median.norm())
