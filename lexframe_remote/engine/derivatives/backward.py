"""Derivatives by a backward pass: through the model's own modules, or through plain copies.

A sandbox gets only ``backward()`` from one scalar, and ``.grad``, as newer servers ask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..calls import call, is_readable
from ..checks.compare import relative_error, require_close
from ..network import Network
from ..passes.activations import Activations
from ..passes.observing import steered_pass
from ..routes.block import Block
from ..rows import Rows, spans
from .copies import Copier
from .weights import weight_and_bias

if TYPE_CHECKING:
    from ..types import Envoy, Function, Layer, Work

    # What a layer does to the states [S, N, d] at some rows.
    LayerFunction = Callable[[Layer, Rows, torch.Tensor], torch.Tensor]


def gradient(
    network: Network, value: torch.Tensor, leaf: torch.Tensor, cotangent: torch.Tensor
) -> torch.Tensor:
    """Of ``value . cotangent``, in float32. Gradients must be enabled."""
    total = (value.float() * cotangent.to(value.device)).sum()
    if not total.requires_grad:
        found = None
    elif network.is_sandboxed():
        total.backward()
        found = leaf.grad
    else:  # beside the weights, ``backward`` would leave gradients on them
        (found,) = torch.autograd.grad(total, leaf, allow_unused=True)
    return torch.zeros_like(leaf, dtype=torch.float32) if found is None else found.float()


class LayerStep:
    """A function of one layer, which took the states ``x`` at ``rows`` to those ``after``.

    The layer's mixer sees ``length`` positions.
    """

    def __init__(
        self,
        number: int,
        length: int,
        function: LayerFunction,
        rows: Rows,
        x: torch.Tensor,
        after: torch.Tensor,
    ) -> None:
        self.number, self.length, self.function = number, length, function
        self.rows, self.x, self.after = rows, x, after

    def again(self, network: Network, layer: Layer, copies: int) -> Function:
        """The function on copies of each row. It must give what it gave the first time."""

        def function(x: torch.Tensor) -> torch.Tensor:
            value = self.function(layer, self.rows.repeated(copies), x)
            error = relative_error(value.detach()[:, ::copies], self.after)
            require_close(network.dtype, {f"the plain copy of layer {self.number}": error})
            return value

        return function


class Backward:
    """Subclasses say which layers, final norm and head the backward pass goes through."""

    def __init__(self, network: Network) -> None:
        self.network = network

    def names(self) -> list[str]:
        """What a result says of its derivatives."""
        return ["autograd"]

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int
    ) -> Work[Iterator[Layer]]:
        raise NotImplementedError

    def release(self) -> Work[None]:
        """Free the graphs of the backward passes so far."""
        yield from ()

    def final_norm(self) -> Function:
        raise NotImplementedError

    def logits(self) -> Function:
        raise NotImplementedError

    def leaf(self, x: torch.Tensor) -> torch.Tensor:
        """A copy to differentiate by, in the dtype that these layers take."""
        return x.detach().clone().requires_grad_()

    def transposed(self, envoy: Envoy, inputs: int, device: torch.device) -> Function:
        """For a linear module with weight W, the function ``cotangents @ W``."""
        return by_weight(
            self.network, weight_and_bias(self.network, envoy, inputs, device)[0], device
        )

    def pull(self, function: Function, x: torch.Tensor, cotangents: torch.Tensor) -> torch.Tensor:
        """Cotangents [C, S, N, ...] through a function of rows [S, N, d], each on its own copy."""
        with torch.enable_grad():
            copies = self.leaf(x.repeat_interleave(len(cotangents), dim=1))
            by_row = cotangents.movedim(0, 2).flatten(1, 2)
            pulled = gradient(self.network, function(copies), copies, by_row)
        return pulled.unflatten(1, (-1, len(cotangents))).movedim(2, 0)

    def pull_through_layer(
        self, activations: Activations, step: LayerStep, cotangents: torch.Tensor
    ) -> Work[torch.Tensor]:
        network, rows = self.network, len(step.x) * step.rows.count
        at_once = network.budget.copied_cotangents(network.shape(step.number), step.length, rows)
        pieces = []
        for at in spans(len(cotangents), at_once):
            for layer in (yield from self.layers(activations, [step.number], step.length)):
                function = step.again(network, layer, at.stop - at.start)
                pieces.append(self.pull(function, step.x, cotangents[at]))
        return torch.cat(pieces)


class ThroughModules(Backward):
    """It needs no weight, and is right only where every module has a backward."""

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int
    ) -> Work[Iterator[Layer]]:
        if not self.network.route.runs_whole_layers:  # such layers begin a pass in any case
            yield from self.release()
        return (yield from self.network.route.layers(activations, numbers, length, bare=True))

    def release(self) -> Work[None]:
        """Both ends of a sandbox's socket keep every graph until the trace ends."""
        if self.network.is_sandboxed():
            yield steered_pass([[0]])

    def final_norm(self) -> Function:
        return self.network.own_normed

    def logits(self) -> Function:
        return self.network.logits

    def transposed(self, envoy: Envoy, inputs: int, device: torch.device) -> Function:
        if is_readable(envoy):
            return Backward.transposed(self, envoy, inputs, device)

        def product(cotangents: torch.Tensor) -> torch.Tensor:
            zeros = torch.zeros(len(cotangents), inputs, dtype=self.network.dtype, device=device)
            with torch.enable_grad():
                leaf = self.leaf(zeros)
                return gradient(self.network, call(envoy, leaf), leaf, cotangents)

        return product


class ThroughCopies(Backward):
    """In float32 whatever the model's dtype. One layer's copy is held at a time."""

    def __init__(self, network: Network) -> None:
        Backward.__init__(self, network)
        self.copier = Copier(network)
        self._held: tuple[int, int, Block] | None = None

    def names(self) -> list[str]:
        return sorted(self.copier.used) or ["autograd"]

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int
    ) -> Work[Iterator[Layer]]:
        yield from ()  # a copy needs no pass of the model
        return (self._block(activations, number, length) for number in numbers)

    def final_norm(self) -> Function:
        return self.copier.final_norm()

    def logits(self) -> Function:
        return self.copier.logits()

    def leaf(self, x: torch.Tensor) -> torch.Tensor:
        return Backward.leaf(self, x.float())

    def pull_through_layer(
        self, activations: Activations, step: LayerStep, cotangents: torch.Tensor
    ) -> Work[torch.Tensor]:
        network, x = self.network, step.x
        if network.is_sandboxed() or self.copier.settings["mlp"]["experts"]:
            return (yield from Backward.pull_through_layer(self, activations, step, cotangents))
        with torch.enable_grad():  # one forward pass serves every cotangent
            leaf = self.leaf(x)
            value = step.again(network, self._block(activations, step.number, step.length), 1)(leaf)

            def backward(cotangent: torch.Tensor) -> torch.Tensor:
                return torch.autograd.grad(value, leaf, cotangent, retain_graph=True)[0]

            chunk = network.budget.batched_cotangents(len(x), step.length, step.rows.count)
            return torch.vmap(backward, chunk_size=chunk)(cotangents.to(x.device))

    def _block(self, activations: Activations, number: int, length: int) -> Block:
        if self._held is None or self._held[:2] != (number, length):
            self._held = None  # frees these weights before the next are made
            self._held = (number, length, self.copier.block(activations, number, length))
        return self._held[2]


def source_names(backward: Backward | None) -> list[str]:
    return ["central differences"] if backward is None else backward.names()


def transposed(
    network: Network, backward: Backward | None, envoy: Envoy, inputs: int, device: torch.device
) -> Function:
    """As ``Backward.transposed``, also where there is no backward pass."""
    return (backward or Backward(network)).transposed(envoy, inputs, device)


def by_weight(network: Network, weight: torch.Tensor, device: torch.device) -> Function:
    """``cotangents @ weight`` in float32. The weight is widened a piece at a time."""
    chunks = spans(len(weight), network.budget.weight_rows(weight.shape[1]))

    def product(cotangents: torch.Tensor) -> torch.Tensor:
        cotangents = cotangents.to(weight.device)
        pieces = [cotangents[:, at] @ weight[at].float() for at in chunks]
        return torch.stack(pieces).sum(0).to(device)

    return product
