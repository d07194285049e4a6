"""The effect of each write q of layer k:  c(x_k) - c(x_k - q),  both carried from layer k.

The direct effect is instead q through the final norm, at the scale of the true x_L, and the head.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..carrying import carry
from ..derivatives.vocabulary import Directions
from ..forward import Truth, wanted_pass
from ..network import Network
from ..rows import Rows
from ..sharing import shared_pass
from ..targets import Targets, last_rows
from ..writes import at_scale_of

if TYPE_CHECKING:
    from ..types import Answer, Work


def attribute(
    network: Network,
    sequences: list[list[int]],
    targets: list[list[list[int]]],
    sources: list[list[int]] | None,
    method: str,
    linear: bool,
    heads: bool,
) -> Work[Answer]:
    """Effects [B, layer 1..L, part] at each last token: the layer, attention, the MLP, the heads.

    The linear form takes one sequence.
    """
    layers = list(range(1, network.depth + 1))
    baseline: Any = (0, 0)
    if sources is not None:
        truth = yield from shared_pass(
            network, wanted_pass(sources, [0], layers, layers if heads else [])
        )
        baseline = _pieces(network, truth, heads)
    wanted = wanted_pass(sequences, [0, *layers], layers, layers if heads else [])
    truth = yield from shared_pass(network, wanted)
    embedding, writes = (
        ours - theirs for ours, theirs in zip(_pieces(network, truth, heads), baseline, strict=True)
    )
    rows = last_rows(truth)
    aims, final = Targets(network, truth, targets, rows), rows.take(truth.states[network.depth])
    result: Answer = {
        "targets": aims.sets,
        "top": aims.top,
        "base": aims.from_states(final, aims.each),
    }

    if method == "direct":
        embedded, effects = _direct(network, aims, final, embedding, writes)
        # What remains is the biases, and for a set what its logsumexp adds to its members' mean.
        weights = aims.weights(final, aims.each)
        spread = result["base"] - aims.from_states(final, aims.each, weights)
        bias = aims.from_states(0 * final, aims.each, weights) + spread
        result |= {"embedding": embedded, "bias": bias * (sources is None)}
    elif linear:
        readout, result["derivatives"] = yield from _readout(network, truth, aims, method)
        effects = (writes * readout[:, None, None]).sum(-1)
    else:
        x = torch.stack([rows.take(truth.states[layer]).to(writes) for layer in layers])[:, :, None]
        moved = torch.cat([x, x - writes], dim=2)
        copies = Rows([positions * moved.shape[2] for positions in rows.positions])
        owners = copies.index("sequence", aims.each)
        carried = yield from carry(
            network,
            truth,
            layers,
            copies,
            [method],
            lambda x: aims.from_states(x, owners),
            moved.flatten(1, 2),
        )
        coefficients = torch.cat(carried[method]).view(moved.shape[:3])
        effects = coefficients[..., :1] - coefficients[..., 1:]
    return {**result, "effects": effects.transpose(0, 1)}


def _direct(
    network: Network,
    aims: Targets,
    final: torch.Tensor,
    embedding: torch.Tensor,
    writes: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A layer that scales the stream scales all that came before it."""
    keeps = [shape["keep"] for shape in network.architecture["layers"]]
    reaching = torch.tensor([*keeps, 1.0]).flip(0).cumprod(0).flip(0).to(writes)
    by_part = (reaching[1:, None, None, None] * writes).transpose(1, 2)  # [layer, part, B, d]
    pieces = torch.cat([reaching[0] * embedding[None], by_part.flatten(0, 1)])
    weights = aims.weights(final, aims.each)

    def of_target(x: torch.Tensor) -> torch.Tensor:
        return aims.from_states(x, aims.each, weights)[..., None]

    effects = at_scale_of(final, pieces, of_target, network.architecture["norm_centres"])[0][..., 0]
    return effects[0], effects[1:].view(by_part.shape[:3]).transpose(1, 2)


def _readout(
    network: Network, truth: Truth, aims: Targets, method: str
) -> Work[tuple[torch.Tensor, list[str]]]:
    """The gradient of the one sequence's target, [layer, d]."""
    layers, rows = list(range(1, network.depth + 1)), last_rows(truth)
    directions = Directions(network, aims.ids[0].clamp_min(0).flatten().tolist(), None, False)
    readouts = yield from directions.readouts(truth, layers, rows.length - 1, method)
    readouts = readouts.unflatten(1, aims.ids.shape[1:])
    if readouts.shape[2] > 1:
        carried = yield from carry(network, truth, layers, rows, [method], torch.clone)
        weights = aims.weights(torch.cat(carried[method])[:, 0], aims.each.expand(len(layers)))
        readouts = readouts * weights[..., None]
    by_set = readouts.sum(2)
    return by_set[:, 0] - by_set[:, 1] * aims.is_contrast[0], directions.routes()


def _pieces(network: Network, truth: Truth, heads: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """In float32: the embedding [B, d], and the writes [layer, B, part, d]."""
    rows, device = last_rows(truth), network.devices[network.depth]
    every_head = list(range(network.architecture["heads"]))
    layers = []
    for layer in range(1, network.depth + 1):
        attention = rows.take(truth.writes["attention"][layer]).to(device, torch.float32)
        mlp = rows.take(truth.writes["mlp"][layer]).to(attention)
        parts = [torch.stack([attention + mlp, attention, mlp])]
        if heads:
            parts.append(truth.head_writes(network, layer, rows, every_head).to(attention))
        layers.append(torch.cat(parts).transpose(0, 1))
    return rows.take(truth.states[0]).to(device, torch.float32), torch.stack(layers)
