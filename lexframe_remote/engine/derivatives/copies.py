"""Plain float32 copies of the model's modules, which autograd can see through.

In NDIF's sandbox a module call has no gradient, and a weight is a meta tensor. A linear map
is then recovered by calling it on the identity.
"""

from __future__ import annotations

from typing import Any

import torch

from ..calls import call
from ..checks.compare import MISMATCH, relative_error, require_close
from ..layers.norms import plain_norm
from ..layers.opened import Block, open_block
from ..network import Network
from ..nnsight_internals import module_of
from ..rows import spans
from ..torch_internals import is_hooked

# A power of two is exact in every dtype, and lifts the weight clear of a bias's rounding.
PROBE_SCALE = 256.0
# The step of central differences, relative to the input's root mean square, by bytes a number.
DIFFERENCE_STEPS = {2: 1.0, 4: 0.03, 8: 1e-4}
# The same for the test of a Jacobian, relative to the input.
TEST_STEPS = {2: 0.125, 4: 0.004, 8: 1e-4}


class Weights:
    """Makes the copies, and remembers in ``routes`` how their derivatives were obtained."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.settings: Any = network.architecture["opened"]
        self.routes: set[str] = set()

    def matrix(self, envoy: Any, inputs: int, device: torch.device) -> tuple[Any, Any]:
        """A linear module's weight [outputs, inputs] and bias (or None), in the model's dtype."""
        module = module_of(envoy)
        transposed = type(module).__name__ == "Conv1D"
        is_bare = (transposed or type(module) is torch.nn.Linear) and not is_hooked(module)
        if is_bare and type(module.weight) is torch.nn.Parameter and not module.weight.is_meta:
            self.routes.add("autograd")
            weight = module.weight.detach()
            weight = weight.clone() if weight.is_inference() else weight  # autograd refuses those
            bias = None if module.bias is None else module.bias.detach()
            return weight.T if transposed else weight, bias

        self.routes.add("identity probes")
        bias = call(envoy, torch.zeros(1, inputs, dtype=self.network.dtype, device=device))[0]
        weight = bias.new_empty(inputs, len(bias))
        # Each row of this view is the one before, moved by one. Only its storage crosses a socket.
        spike = bias.new_zeros(2 * inputs - 1)
        spike[inputs - 1] = PROBE_SCALE
        reversed_identity = spike.as_strided((inputs, inputs), (1, 1))
        for at in spans(inputs, self.network.limits["probe_numbers"] // max(inputs, len(bias))):
            found = (envoy(reversed_identity[at]).to(device).float() - bias) / PROBE_SCALE
            weight[inputs - at.stop : inputs - at.start] = found.flip(0)
        return weight.T, bias

    def linear(self, envoy: Any, inputs: int, device: torch.device) -> Any:
        """Made at its first call: order 0 never calls most of an attention's projections."""
        held: list[Any] = []

        def product(x: torch.Tensor) -> torch.Tensor:
            if not held:
                with torch.no_grad():
                    held.extend(
                        t if t is None else t.float() for t in self.matrix(envoy, inputs, device)
                    )
            return torch.nn.functional.linear(x, *held)

        return product

    def final_norm(self) -> Any:
        """On the general route, the model's own."""
        network = self.network
        if self.settings is None:
            return network.normed
        norm = network.model.get(network.architecture["before_head"][0])
        return plain_norm(network, norm, "final_norm", network.devices[network.depth])

    def logits(self) -> Any:
        """The final norm and the head. No float32 copy of the whole head is kept."""
        network, norm = self.network, self.final_norm()
        weight, bias = self.matrix(network.head(), network.width, network.devices[network.depth])
        chunks = spans(len(weight), network.limits["probe_numbers"] // network.width)

        def logits(x: torch.Tensor) -> torch.Tensor:
            normed = norm(x)
            pieces = [_product_without_copy(normed, weight[at]) for at in chunks]
            product = torch.cat(pieces, dim=-1) + (0 if bias is None else bias.float())
            return product * network.architecture["logit_scale"]

        return logits

    def block(self, layer: int, length: int) -> Block:
        block = open_block(self.network, layer, length, modules_only=True)
        device, mixed = (
            self.network.devices[layer],
            self.settings["heads"] * self.settings["head_width"],
        )
        parts = {}
        for role, envoy in block.parts.items():
            if role == "mlp":
                parts[role] = self._mlp(envoy, device)
            elif role.endswith("norm"):
                parts[role] = plain_norm(self.network, envoy, role, device)
            else:
                parts[role] = self.linear(
                    envoy, mixed if role == "output" else self.network.width, device
                )
        rotary: Any = block.rotary and tuple(table.float() for table in block.rotary)
        return Block(layer, parts, self.settings, rotary, block.limits)

    def _mlp(self, envoy: Any, device: torch.device) -> Any:
        settings = self.settings["mlp"]
        if settings["experts"]:
            return lambda x: self._linearised_experts(envoy, x)
        activation = _activation(settings["activation"])
        *first, last = (envoy.get(path) for path in settings["parts"])
        ups = [self.linear(part, self.network.width, device) for part in first]
        down = self.linear(last, settings["width"], device)
        if len(ups) == 1:
            return lambda x: down(activation(ups[0](x)))
        return lambda x: down(activation(ups[0](x)) * ups[1](x))

    def _linearised_experts(self, envoy: Any, x: torch.Tensor) -> torch.Tensor:
        """A mixture of experts at x, with its Jacobian there. Experts are no modules to probe."""
        with torch.no_grad():
            points = x.detach().flatten(0, -2).to(self.network.dtype)
            value = call(envoy, points[None]).float().view_as(x)
            jacobians = torch.stack([self._expert_jacobian(envoy, point) for point in points])
            self._test_jacobians(envoy, points, jacobians)
        step = (x - x.detach()).flatten(0, -2)
        return value + (jacobians @ step[..., None]).view_as(x)

    def _test_jacobians(self, envoy: Any, points: torch.Tensor, jacobians: torch.Tensor) -> None:
        """Against the module's own change along its input, which keeps the choice of experts."""
        step = TEST_STEPS[points.dtype.itemsize]
        ends = torch.stack([points * (1 + step), points * (1 - step)])
        plus, minus = call(envoy, ends).float()
        predicted = (jacobians @ (ends[0].float() - ends[1].float())[..., None])[..., 0]
        error = relative_error(predicted, plus - minus)
        require_close(self.network.dtype, {"the derivative of its experts": error})

    def _expert_jacobian(self, envoy: Any, point: torch.Tensor) -> torch.Tensor:
        width = len(point)
        identity = torch.eye(width, dtype=point.dtype, device=point.device)
        router = module_of(envoy.gate).weight
        if not (router.is_meta or router.is_inference()):
            self.routes.add("autograd")
            with torch.enable_grad():
                copies = point.repeat(1, width, 1).requires_grad_()
                return torch.autograd.grad(envoy(copies), copies, identity[None])[0][0].float()

        # The choice of experts is held fixed: a difference across a switch would be garbage.
        self.routes.add("central differences")
        step = DIFFERENCE_STEPS[point.dtype.itemsize] * point.float().square().mean().sqrt()
        probes = torch.cat([point + step * identity, point - step * identity])
        chosen = envoy.gate(point[None].clone())[2].repeat(len(probes), 1)
        shares = envoy.gate(probes)[0].float().gather(1, chosen).softmax(-1)
        plus, minus = envoy.experts(probes, chosen, shares).float().chunk(2)
        taken = probes[:width].diagonal().float() - probes[width:].diagonal().float()
        return (plus - minus).T / taken


def _product_without_copy(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """``x @ weight.T`` in float32. Autograd keeps the weight as it is, and widens it again."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: weight, lambda kept: kept.float().T):
        return x @ weight.float().T


def _activation(name: str) -> Any:
    functional = torch.nn.functional
    if name in ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"):
        return lambda x: functional.gelu(x, approximate="tanh")
    if name in ("silu", "gelu", "relu"):
        return getattr(functional, name)
    raise RuntimeError(f"{MISMATCH} it has no derivative for the activation {name}")
