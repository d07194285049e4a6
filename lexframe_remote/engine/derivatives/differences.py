"""Derivatives by central differences, where the model's modules give no gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..checks.compare import NO_DERIVATIVE
from ..network import Network
from ..passes.activations import Activations
from ..rows import Rows, spans
from ..transport.methods import Method, final_states

if TYPE_CHECKING:
    from ..types import Work

# Relative to the state's root mean square. The median of three outvotes a switch of experts.
STEPS = (2.0**-6, 2.0**-8, 2.0**-10)
LARGEST_DISAGREEMENT = 0.01
TOO_COARSE = "here it has no true backward pass, and differences in half precision would be wrong"


def require_derivative(is_right: bool, otherwise: str) -> None:
    if not is_right:
        raise RuntimeError(f"{NO_DERIVATIVE} {otherwise}")


def by_differences(
    network: Network,
    activations: Activations,
    start: int,
    position: int,
    method: Method,
    x: torch.Tensor,
) -> Work[torch.Tensor]:
    """J at the state x, [outputs, d]."""
    require_derivative(network.dtype.itemsize >= 4, TOO_COARSE)

    def normed(moved: torch.Tensor) -> Work[torch.Tensor]:
        rows = Rows([[position] * len(moved)])
        finals = yield from final_states(method, activations, [start], rows, moved[None])
        return network.normed(finals[0])

    most = network.budget.rows(each=4)  # either way from x, and what each gives
    found, disagreement = yield from central_differences(normed, x, x.square().mean().sqrt(), most)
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
