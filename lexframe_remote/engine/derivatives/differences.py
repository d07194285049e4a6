"""Derivatives by central differences, where the model's modules give no gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..carrying import carry
from ..checks.compare import NO_DERIVATIVE
from ..forward import Truth
from ..network import Network
from ..nnsight_internals import module_of
from ..rows import Rows, spans
from ..scheduling import row_bytes

if TYPE_CHECKING:
    from ..types import Work

# Relative to the state's root mean square. The median of three outvotes a switch of experts.
STEPS = (2.0**-6, 2.0**-8, 2.0**-10)
LARGEST_DISAGREEMENT = 0.01
TOO_COARSE = "here it gives no gradients, and differences in half precision would be wrong"


def require_derivative(is_right: bool, otherwise: str) -> None:
    if not is_right:
        raise RuntimeError(f"{NO_DERIVATIVE} {otherwise}")


def has_gradients(network: Network) -> bool:
    """In the sandbox a call comes back without its history. Inference tensors have none."""
    if any(weight.is_inference() for weight in module_of(network.layer(1)).parameters()):
        return False
    size, device = network.architecture["head_inputs"], network.devices[network.depth]
    with torch.enable_grad():
        probe = torch.zeros(1, size, dtype=network.dtype, device=device, requires_grad=True)
        return network.head()(probe).grad_fn is not None


def by_differences(
    network: Network, truth: Truth, start: int, position: int, method: str
) -> Work[torch.Tensor]:
    """J, [outputs, d]."""
    require_derivative(network.dtype.itemsize >= 4, TOO_COARSE)
    x = truth.states[start][0, position]

    def normed(moved: torch.Tensor) -> Work[torch.Tensor]:
        rows = Rows([[position] * len(moved)])
        found = yield from carry(
            network, truth, [start], rows, [method], network.normed, moved[None]
        )
        return found[method][0][0]

    most = network.limits["stream_bytes"] // (4 * row_bytes(network))
    found, disagreement = yield from central_differences(normed, x, x.square().mean().sqrt(), most)
    require_derivative(
        disagreement < LARGEST_DISAGREEMENT,
        f"here it gives no gradients, and at this state differences disagree by {disagreement:.0%}",
    )
    return found.T


def central_differences(
    function: Callable[[torch.Tensor], Work[torch.Tensor]], x: torch.Tensor, size: Any, most: int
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
