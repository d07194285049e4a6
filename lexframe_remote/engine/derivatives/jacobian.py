"""Derivatives of the transport at one position, with the prefix held fixed.

J is the Jacobian of final_norm(transport(x)). One transport records each layer's input and prefix;
a reverse pass then pulls cotangents back through one layer at a time. The opened route does that
through a plain copy of the layer, and the general one through the model's own modules.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..checks.compare import relative_error, require_close
from ..forward import Truth
from ..layers.routes import open_layers
from ..maps import apply_map
from ..network import Network
from ..recurrence import Stream, step
from ..rows import Rows, spans
from ..scheduling import Transport, row_bytes, start_groups
from .copies import Weights
from .differences import by_differences, has_gradients

if TYPE_CHECKING:
    from ..types import Layer, Prefix, Work


def pull_back(
    weights: Weights,
    truth: Truth,
    starts: list[int],
    position: int,
    method: str,
    cotangents: torch.Tensor,
    use: Callable[[torch.Tensor], torch.Tensor],
) -> Work[torch.Tensor]:
    """``use`` of ``cotangents @ J`` [C, d], stacked over the starting layers."""
    network, rows, used = weights.network, Rows([[position]]), []
    if network.architecture["opened"] is None:
        if not has_gradients(network):
            weights.routes.add("central differences")
            for start in starts:
                jacobian = yield from by_differences(network, truth, start, position, method)
                used.append(use(cotangents @ jacobian))
            return torch.stack(used)
        weights.routes.add("autograd")
    order = network.orders[method]
    kept_bytes = 4 * network.width * (3 * len(cotangents) + 2 * network.depth * rows.length)
    for group in start_groups(network, truth, starts, rows, [] if order is None else [order]):
        for at in spans(len(starts[group]), network.limits["stream_bytes"] // kept_bytes):
            some = starts[group][at]
            x = torch.stack([rows.take(truth.states[layer]).to(cotangents) for layer in some])
            if order is None:
                pulled = _through_head(
                    weights, x, cotangents, [network.lenses.get(method, {}).get(k) for k in some]
                )
            else:
                transport = Transport(network, truth, some, rows, [order], moved=x)
                pulled = yield from _through_layers(weights, transport, order, cotangents)
            used += [use(each) for each in pulled[:, :, 0].unbind(1)]
    return torch.stack(used)


def _through_head(
    weights: Weights, x: torch.Tensor, cotangents: torch.Tensor, maps: list[Any]
) -> torch.Tensor:
    """Through each start's lens, if it has one, and the final norm: [C, S, 1, d]."""
    network, norm = weights.network, weights.final_norm()

    def read(states: torch.Tensor) -> torch.Tensor:
        pairs = zip(maps, states, strict=True)
        return norm(
            torch.stack([s if affine is None else apply_map(affine, s) for affine, s in pairs])
        )

    for_each_start = cotangents[:, None, None].expand(-1, len(x), 1, -1)
    if network.architecture["opened"] is None:
        return _pull_copies(read, x, for_each_start)
    return _pull_batched(network, read, x, for_each_start, 1)[1]


def _through_layers(
    weights: Weights, transport: Transport, order: int, cotangents: torch.Tensor
) -> Work[torch.Tensor]:
    network, rows = weights.network, transport.rows
    transport.tape = {}
    after = (yield from transport.run())[order]
    pulled = _through_head(weights, after, cotangents, [None] * len(after))
    errors = {}
    for number in sorted(transport.tape, reverse=True):
        x, prefix = transport.tape.pop(number)
        active = pulled[:, : len(x)]
        if network.architecture["opened"] is None:
            yield from _through_own_layer(transport, number, x, prefix, active)
            continue
        plain = _one_step(network, weights.block(number, rows.length), prefix, rows)
        value, gradient = _pull_batched(
            network, plain, x, active.to(x.device), rows.length * len(x)
        )
        active.copy_(gradient)
        errors[f"the plain copy of layer {number}"] = relative_error(value, after[: len(x)])
        after = x
        del plain  # frees this layer's weights before the next are made
    require_close(network.dtype, errors)
    return pulled


def _through_own_layer(
    transport: Transport, number: int, x: torch.Tensor, prefix: Prefix | None, pulled: torch.Tensor
) -> Work[None]:
    """Changes ``pulled`` in place. Autograd keeps all of a mixer's tokens, so rows go in groups."""
    network, length = transport.network, transport.length
    shape = network.shape(number)
    tokens = 2 if shape["side_by_side"] else max(length, shape["mixer_chunk"])
    each = 2 * len(x) * (row_bytes(network) + (prefix is not None) * tokens * shape["mixer_bytes"])
    for at in spans(len(pulled), network.limits["stream_bytes"] // each):
        rows = Rows([transport.rows.positions[0] * (at.stop - at.start)])
        for layer in (yield from open_layers(network, transport.truth, [number], length)):
            pulled[at] = _pull_copies(_one_step(network, layer, prefix, rows), x, pulled[at])


def _one_step(network: Network, layer: Layer, prefix: Prefix | None, rows: Rows) -> Any:
    def through(x: torch.Tensor) -> torch.Tensor:
        stream = Stream(rows)
        if prefix is not None:
            stream.reads = Stream(rows)
            stream.reads.prefix = prefix
        stream.x = x
        step(layer, [stream], network.typical.get(layer.number))
        return stream.x

    return through


def _pull_copies(function: Any, x: torch.Tensor, cotangents: torch.Tensor) -> torch.Tensor:
    """One backward pass over a copy of the row [S, 1, d] for each cotangent [C, S, 1, ...]."""
    with torch.enable_grad():
        copies = x.detach().repeat(1, len(cotangents), 1).requires_grad_()
        value = function(copies)
        gradient = torch.autograd.grad(
            value, copies, cotangents[:, :, 0].transpose(0, 1).to(value)
        )[0]
    return gradient.transpose(0, 1)[:, :, None].float()


def _pull_batched(
    network: Network, function: Any, x: torch.Tensor, cotangents: torch.Tensor, prefix_rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """A plain function's value at x, and each of the cotangents [C, ...] pulled back through it."""
    settings = network.architecture["opened"]
    assert settings is not None
    # A batched backward pass copies the prefix for each cotangent.
    each = 8 * (network.width * prefix_rows + 4 * len(x) * settings["mlp"]["width"])
    if settings["mlp"]["experts"]:
        each += 4 * len(x) * network.width**2
    with torch.enable_grad():
        x = x.detach().float().requires_grad_()
        value = function(x)

        def backward(cotangent: torch.Tensor) -> torch.Tensor:
            return torch.autograd.grad(value, x, cotangent, retain_graph=True)[0]

        chunk = max(1, network.limits["stream_bytes"] // (2 * each))
        return value.detach(), torch.vmap(backward, chunk_size=chunk)(cotangents)
