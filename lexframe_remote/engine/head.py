"""The final norm and the head, without the rounding that half precision gives logits.

Bfloat16 moves a logit near 100 in steps of 0.5, which rounds away effects that the layers have
kept. So the norm runs as a float32 copy, and the head as a float32 product. Where its weight is out
of reach, as in a sandbox, the head is given only what a state differs by from a true one nearby:

    W y = c W a + W (y - c a)      with a the true state's normed form, and c its share of y

The last term is small, and so is its rounding. What W a is rounded by cancels in an effect.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from . import cpu
from .budget import Budget
from .calls import call, is_readable
from .compare import is_close, relative_error
from .nnsight_internals import module_of
from .products import float32_product
from .rows import spans

if TYPE_CHECKING:
    from .types import Architecture, Envoy, Function

    Buffers = dict[str, torch.Tensor]

# A norm's gain is fitted on this many rows, over which their rounding averages out.
NORM_PROBES = 48
# Inputs this small are shrunk by a norm's epsilon, and so show it.
SMALL_INPUT, LEAST_EPSILON = 2.0**-9, 1e-12
# A few coordinates make most of GPT-2's large logits. Their columns of W are recovered exactly.
OUTLIERS = 8
# W a is a sum over this many sets of coordinates, each of which rounds less than the whole.
ANCHOR_PIECES = 4
# A row goes to the head with this as its largest number: clear of a bias, and of float16's ends.
LARGEST_INPUT = 64.0


class Head:
    """Logits are float32 [..., V], before any soft cap. Those called ``own`` are the model's."""

    def __init__(
        self, model: Envoy, architecture: Architecture, budget: Budget, is_sandboxed: bool
    ) -> None:
        self.architecture, self.budget = architecture, budget
        self.before = [model.get(path) for path in architecture["before_head"]]
        self.module = model.get(architecture["head"])
        self.is_readable = is_readable(self.module) and not is_sandboxed
        self._norm: Function | None = None
        self._by_calls: ByCalls | None = None

    def own_normed(self, x: torch.Tensor) -> torch.Tensor:
        for module in self.before:
            x = call(module, x)
        return x

    def own_logits(self, x: torch.Tensor, buffers: Buffers | None = None) -> torch.Tensor:
        y = self.own_normed(x)
        product = cpu.head(self.module, y, buffers)
        return self._scaled(call(self.module, y).float() if product is None else product)

    def normed(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Float32. ``dtype`` is the model's, which whatever is no plain norm still rounds to."""
        if not self.before:
            return x.float()
        if self._norm is None:
            self._norm = float32_norm(self.before[0], x, dtype)
        y = self._norm(x.float())
        for module in self.before[1:]:
            y = call(module, y.to(dtype))
        return y.float()

    def logits(
        self,
        x: torch.Tensor,
        dtype: torch.dtype,
        anchors: tuple[torch.Tensor, torch.Tensor] | None,
        buffers: Buffers | None,
    ) -> torch.Tensor:
        """Of a model in half precision. ``anchors`` has a and W a for each row, or for all."""
        y = self.normed(x, dtype)
        if self.is_readable:
            product = cpu.head(self.module, y, buffers)
            return self._scaled(self._by_weight(y) if product is None else product)
        return self._scaled(self._calls(y, dtype).product(y, anchors))

    def anchors(
        self, x: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor] | None:
        """a and W a for true final states [n, d], where the head needs them."""
        if self.is_readable:
            return None
        y = self.normed(x, dtype)
        return self._calls(y, dtype).anchors(y)

    def _calls(self, y: torch.Tensor, dtype: torch.dtype) -> ByCalls:
        if self._by_calls is None:
            self._by_calls = ByCalls(self.module, y.reshape(-1, y.shape[-1]), dtype, self.budget)
        return self._by_calls

    def _by_weight(self, y: torch.Tensor) -> torch.Tensor:
        module = module_of(self.module)
        weight = module.weight if type(module) is torch.nn.Linear else module.weight.T
        at_once = self.budget.weight_rows(weight.shape[1])
        product = float32_product(y.to(weight.device), weight, at_once)
        return (product if module.bias is None else product.add_(module.bias)).to(y.device)

    def _scaled(self, product: torch.Tensor) -> torch.Tensor:
        scale = self.architecture["logit_scale"]
        return product if scale == 1 else product * scale


class ByCalls:
    """W y + bias in float32, from a module that takes and gives half precision."""

    def __init__(self, module: Envoy, y: torch.Tensor, dtype: torch.dtype, budget: Budget) -> None:
        self.module, self.dtype, self.budget = module, dtype, budget
        self.bias, own = call(module, torch.stack([0 * y[-1], y[-1]]).to(dtype)).float()
        self.outliers = y[-1].abs().topk(min(OUTLIERS, y.shape[-1])).indices
        self.columns = self._times(torch.nn.functional.one_hot(self.outliers, y.shape[-1]).float())
        self.is_linear = True
        self.is_linear = is_close(self.product(y[-1], None), own, dtype)  # a hook may not be

    def anchors(self, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        anchors = y.index_fill(-1, self.outliers, 0)
        owner = torch.arange(y.shape[-1], device=y.device) % ANCHOR_PIECES
        is_own = owner == torch.arange(ANCHOR_PIECES, device=y.device)[:, None]
        chunks = spans(len(y), self.budget.head_rows // ANCHOR_PIECES)
        products = [self._times(anchors[at, None] * is_own).sum(1) for at in chunks]
        return anchors, torch.cat(products)

    def product(
        self, y: torch.Tensor, anchors: tuple[torch.Tensor, torch.Tensor] | None
    ) -> torch.Tensor:
        if not self.is_linear:
            return call(self.module, y.to(self.dtype)).float()
        rest = y.index_fill(-1, self.outliers, 0)
        known = (y[..., self.outliers] @ self.columns).add_(self.bias)
        if anchors is not None:
            anchor, of_anchor = anchors
            share = (rest * anchor).sum(-1, keepdim=True) / anchor.square().sum(-1, keepdim=True)
            share = share.nan_to_num(0)
            rest = rest - share * anchor
            known.addcmul_(share, of_anchor)
        return known.add_(self._times(rest))

    def _times(self, y: torch.Tensor) -> torch.Tensor:
        """W y, rounded in proportion to its own size."""
        scale = y.abs().amax(-1, keepdim=True) / LARGEST_INPUT
        stretched = (y / scale.clamp_min(1e-30)).to(self.dtype)
        return call(self.module, stretched).float().sub_(self.bias).mul_(scale)


def float32_norm(module: Envoy, like: torch.Tensor, dtype: torch.dtype) -> Function:
    """A copy of a LayerNorm or an RMSNorm, fitted to one call. Anything else stays as it is."""

    def as_it_is(x: torch.Tensor) -> torch.Tensor:
        return call(module, x.to(dtype))

    random = torch.Generator("cpu").manual_seed(0)
    # Their mean is not zero, so that they show whether the norm centres.
    probes = torch.randn(NORM_PROBES, like.shape[-1], generator=random, device="cpu") + 0.5
    probes = (probes.to(like.device) * 8).to(dtype).float()
    small = (probes[:8] * (SMALL_INPUT / 8)).to(dtype).float()
    found = as_it_is(torch.cat([0 * probes[:1], small, probes])).float()
    if found.shape[-1] != like.shape[-1]:
        return as_it_is
    bias, of_small, of_probes = found.split([1, len(small), len(probes)])
    for centres in (False, True):
        unit = normalised(probes, centres, LEAST_EPSILON)
        gain = (unit * (of_probes - bias)).sum(0) / unit.square().sum(0)
        if relative_error(gain * unit + bias, of_probes) < torch.finfo(dtype).eps:
            epsilon = _epsilon(small, of_small - bias, gain, centres)
            return _norm_of(gain, bias[0], centres, epsilon)
    return as_it_is


def _norm_of(gain: torch.Tensor, bias: torch.Tensor, centres: bool, epsilon: float) -> Function:
    return lambda x: torch.addcmul(bias, normalised(x, centres, epsilon), gain)


def _epsilon(
    inputs: torch.Tensor, outputs: torch.Tensor, gain: torch.Tensor, centres: bool
) -> float:
    """Each output is gain * input / sqrt(its mean square + epsilon)."""
    inputs = inputs - inputs.mean(-1, keepdim=True) if centres else inputs
    gained = gain * inputs
    divisors = gained.square().sum(-1) / (gained * outputs).sum(-1)
    return max(LEAST_EPSILON, float((divisors.square() - inputs.square().mean(-1)).mean()))


def normalised(x: torch.Tensor, centres: bool, epsilon: float) -> torch.Tensor:
    x = x - x.mean(-1, keepdim=True) if centres else x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
