"""Derivatives of the transport at one position, with the prefix held fixed.

J is the Jacobian of final_norm(transport(x)). One transport records each layer's input and
prefix; a reverse pass then pulls cotangents back through one plain layer at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..check import relative_error, require_close
from ..forward import Truth
from ..layers.opened import Block
from ..maps import apply_map
from ..network import Network
from ..rows import Rows, spans
from ..scheduling import Transport, order_of, start_groups, typical_attention
from .copies import Weights


def pull_back(
    weights: Weights,
    truth: Truth,
    starts: list[int],
    position: int,
    method: str,
    cotangents: torch.Tensor,
) -> Iterator[torch.Tensor]:
    """Yield ``cotangents @ J``, [C, d], for each starting layer in turn."""
    network = weights.network
    rows = Rows([[position]])
    order = order_of(method, network.depth)
    kept_bytes = 4 * network.width * (3 * len(cotangents) + 2 * network.depth * rows.length)
    for group in start_groups(network, len(starts), rows, [] if order is None else [order]):
        own = starts[group]
        for at in spans(len(own), network.limits["stream_bytes"] // kept_bytes):
            x = torch.stack([rows.take(truth.states[layer]).to(cotangents) for layer in own[at]])
            if order is None:
                pulled = _through_lens(weights, own[at], method, x, cotangents)
            else:
                transport = Transport(network, truth, own[at], rows, [order], moved=x)
                pulled = _through_layers(weights, transport, order, cotangents)
            yield from pulled[:, :, 0].unbind(1)


def _through_lens(
    weights: Weights, starts: list[int], method: str, x: torch.Tensor, cotangents: torch.Tensor
) -> torch.Tensor:
    norm, maps = _final_norm(weights), weights.network.lenses.get(method, {})

    def read(states: torch.Tensor) -> torch.Tensor:
        pairs = zip(starts, states, strict=True)
        return norm(torch.stack([apply_map(maps[k], s) if k in maps else s for k, s in pairs]))

    return _vjp(weights.network, read, x, _for_each_start(cotangents, x), 1)[1]


def _through_layers(
    weights: Weights, transport: Transport, order: int, cotangents: torch.Tensor
) -> torch.Tensor:
    network, rows = weights.network, transport.rows
    transport.tape = {}
    after = transport.run()[order]
    pulled = _vjp(network, _final_norm(weights), after, _for_each_start(cotangents, after), 1)[1]
    errors = {}
    for layer in sorted(transport.tape, reverse=True):
        x, prefix = transport.tape.pop(layer)
        step = _plain_step(network, weights.block(layer, rows.length), layer, prefix, rows)
        active = pulled[:, : len(x)]
        value, gradient = _vjp(network, step, x, active.to(x.device), rows.length * len(x))
        active.copy_(gradient)
        errors[f"the plain copy of layer {layer}"] = relative_error(value, after[: len(x)])
        after = x
        del step  # frees this layer's weights before the next are made
    require_close(network, errors)
    return pulled


def _plain_step(network: Network, block: Block, layer: int, prefix: Any, rows: Rows) -> Any:
    def step(x: torch.Tensor) -> torch.Tensor:
        y = block.apply("attention_norm", x)
        if prefix is None:
            return block.finish(x, typical_attention(block, network.typical[layer], y, rows))
        return block.finish(x, block.attention(block.project(y, rows), prefix, rows))

    return step


def _final_norm(weights: Weights) -> Any:
    network = weights.network
    return weights.norm(network.module("final_norm"), network.width, network.devices[network.depth])


def _for_each_start(cotangents: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return cotangents[:, None, None].expand(-1, *x.shape)


def _vjp(
    network: Network, function: Any, x: torch.Tensor, cotangents: torch.Tensor, prefix_rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The function's value at x, and each of the cotangents [C, ...] pulled back through it."""
    # A batched backward pass copies the prefix for each cotangent.
    each = 8 * (network.width * prefix_rows + 4 * len(x) * network.architecture["mlp"]["width"])
    if network.architecture["mlp"]["experts"]:
        each += 4 * len(x) * network.width**2
    with torch.enable_grad():
        x = x.detach().float().requires_grad_()
        value = function(x)

        def backward(cotangent: torch.Tensor) -> torch.Tensor:
            return torch.autograd.grad(value, x, cotangent, retain_graph=True)[0]

        chunk = max(1, network.limits["stream_bytes"] // (2 * each))
        return value.detach(), torch.vmap(backward, chunk_size=chunk)(cotangents)
