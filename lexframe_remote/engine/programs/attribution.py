"""The effect of each write q of layer k:  c(x_k) - c(x_k - q),  both carried from layer k.

The direct effect is instead q through the final norm, at the scale of the true x_L, and the head.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from ..derivatives.vocabulary import Directions
from ..forward import Truth, wanted_pass
from ..network import Network
from ..rows import Rows
from ..scheduling import carry
from ..targets import coefficient, resolve_target


def attribute(
    network: Network,
    ids: list[int],
    position: int,
    target: list[int],
    method: str,
    linear: bool,
    heads: bool,
    source: list[int] | None,
    source_position: int | None,
) -> Generator[Any, Truth, dict[str, Any]]:
    """Effects [layer 1..L, part]: the layer, attention, the MLP, then each head if asked."""
    layers = list(range(1, network.depth + 1))
    baseline: Any = 0
    other_embedding: Any = 0
    if source is not None and source_position is not None:
        truth = yield wanted_pass([source], [0], layers, layers if heads else [])
        baseline = _writes(network, truth, source_position, heads)
        other_embedding = truth.states[0][0, source_position].float()
    truth = yield wanted_pass([ids], [0, *layers], layers, layers if heads else [])
    writes = _writes(network, truth, position, heads) - baseline
    target = resolve_target(network, truth, target, position)
    logits = network.logits(truth.states[network.depth][0, position])
    result = {"target": target, "base": coefficient(logits, target)}

    if method == "direct":
        embedding = truth.states[0][0, position].float() - other_embedding
        pieces = torch.cat([embedding[None].to(writes), writes.flatten(0, 1)])
        effects, bias = _direct(network, truth.states[network.depth][0, position], pieces, target)
        ends = {"embedding": effects[0], "bias": bias if source is None else 0 * bias}
        return {**result, **ends, "effects": effects[1:].view(writes.shape[:2])}
    if linear:
        directions = Directions(network, target, None, needs_basis=False)
        readouts = directions.readouts(truth, layers, position, method)
        readout = readouts[:, 0] - readouts[:, 1:].sum(1)
        effects = (writes * readout[:, None]).sum(-1)
        return {**result, "effects": effects, "derivatives": directions.routes()}

    x = torch.stack([truth.states[layer][0, position].to(writes) for layer in layers])[:, None]
    moved = torch.cat([x, x - writes], dim=1)
    rows = Rows([[position] * moved.shape[1]])
    carried = [
        coefficient(logits, target)
        for _, finals in carry(network, truth, layers, rows, [method], moved)
        for logits in network.logits_in_chunks(finals)
    ]
    coefficients = torch.cat(carried).view(len(layers), -1)
    return {**result, "effects": coefficients[:, :1] - coefficients[:, 1:]}


def _direct(
    network: Network, final: torch.Tensor, pieces: torch.Tensor, target: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """What each of the ``pieces`` [n, d] says to the target, and what the biases do.

    Stretched to the size of the final state, a piece gets that state's scale from the norm itself.
    """

    def size(x: torch.Tensor) -> torch.Tensor:
        is_centred = network.architecture["norm_centres"]
        return (x - x.mean(-1, keepdim=True) if is_centred else x).norm(dim=-1)

    shares = size(pieces) / size(final.float())
    stretched = pieces / torch.where(shares > 0, shares, 1)[:, None]
    chunks = network.logits_in_chunks(torch.cat([0 * pieces[:1], stretched]))
    values = torch.cat([coefficient(logits, target) for logits in chunks])
    return (values[1:] - values[0]) * shares, values[0]


def _writes(network: Network, truth: Truth, position: int, heads: bool) -> torch.Tensor:
    """Float32 [layer, part, d]."""
    rows = Rows([[position]])
    every_head = list(range(network.architecture["heads"]))
    layers = []
    for layer in range(1, network.depth + 1):
        attention = rows.take(truth.writes["attention"][layer]).float()
        mlp = rows.take(truth.writes["mlp"][layer]).float()
        parts = [attention + mlp, attention, mlp]
        if heads:
            parts.append(truth.head_writes(network, layer, rows, every_head)[:, 0].float())
        layers.append(torch.cat(parts).to(network.devices[network.depth]))
    return torch.stack(layers)
