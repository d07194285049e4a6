"""The effect of each write q of layer k:  c(x_k) - c(x_k - q),  both carried from layer k.

The direct effect is instead q through the final norm, at the scale of the true x_L, and the head.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..derivatives.vocabulary import Directions
from ..forward import Truth, wanted_pass
from ..network import Network
from ..rows import Rows
from ..scheduling import carry
from ..targets import coefficient, resolve_target
from ..writes import at_scale_of

if TYPE_CHECKING:
    from ..types import Answer, Work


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
) -> Work[Answer]:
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
        direct = _direct(
            network, truth.states[network.depth][0, position], embedding, writes, target
        )
        return {**result, **direct, "bias": direct["bias"] * (source is None)}
    if linear:
        directions = Directions(network, target, None, needs_basis=False)
        readouts = yield from directions.readouts(truth, layers, position, method)
        readout = readouts[:, 0] - readouts[:, 1:].sum(1)
        effects = (writes * readout[:, None]).sum(-1)
        return {**result, "effects": effects, "derivatives": directions.routes()}

    x = torch.stack([truth.states[layer][0, position].to(writes) for layer in layers])[:, None]
    moved = torch.cat([x, x - writes], dim=1)
    rows = Rows([[position] * moved.shape[1]])

    def reduce(finals: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [coefficient(logits, target) for logits in network.logits_in_chunks(finals)]
        )

    carried = yield from carry(network, truth, layers, rows, [method], reduce, moved)
    coefficients = torch.cat(carried[method]).view(len(layers), -1)
    return {**result, "effects": coefficients[:, :1] - coefficients[:, 1:]}


def _direct(
    network: Network,
    final: torch.Tensor,
    embedding: torch.Tensor,
    writes: torch.Tensor,
    target: list[int],
) -> Answer:
    """A layer that scales the stream scales all that came before it."""
    keeps = [shape["keep"] for shape in network.architecture["layers"]]
    reaching = torch.tensor([*keeps, 1.0]).flip(0).cumprod(0).flip(0).to(writes)
    pieces = torch.cat(
        [
            reaching[0] * embedding[None].to(writes),
            (reaching[1:, None, None] * writes).flatten(0, 1),
        ]
    )

    def of_target(x: torch.Tensor) -> torch.Tensor:
        values = [coefficient(logits, target) for logits in network.logits_in_chunks(x)]
        return torch.cat(values)[:, None, None]

    effects, bias = at_scale_of(
        final[None], pieces[:, None], of_target, network.architecture["norm_centres"]
    )
    return {
        "embedding": effects[0, 0, 0],
        "bias": bias[0, 0],
        "effects": effects[1:].view(writes.shape[:2]),
    }


def _writes(network: Network, truth: Truth, position: int, heads: bool) -> torch.Tensor:
    """Float32 [layer, part, d]."""
    rows = Rows([[position]])
    every_head = list(range(network.architecture["heads"]))
    layers = []
    for layer in range(1, network.depth + 1):
        attention = rows.take(truth.writes["attention"][layer]).float()
        mlp = rows.take(truth.writes["mlp"][layer]).to(attention)
        parts = [attention + mlp, attention, mlp]
        if heads:
            parts.append(truth.head_writes(network, layer, rows, every_head)[:, 0].float())
        layers.append(torch.cat(parts).to(network.devices[network.depth]))
    return torch.stack(layers)
