"""States out of the model, and a user's own vectors into it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..network import Near, Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..rows import Rows, spans
from ..targets import divergence
from ..transport.methods import final_states, method_named

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Work
    from ..types import SentEdits

    class GatheredStates(TypedDict):
        states: torch.Tensor  # [S, N, d]

    class PromotedTokens(TypedDict):
        """[vector, k], and the KL [vector]."""

        promoted_change: torch.Tensor
        promoted_ids: torch.Tensor
        suppressed_change: torch.Tensor
        suppressed_ids: torch.Tensor
        kl: torch.Tensor


def read_states(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    layers: list[int],
    edits: SentEdits,
) -> Work[GatheredStates]:
    loaded = yield from load_edits(network, edits)
    activations = yield from run_pass(network, sequences, Record(layers), loaded)
    rows = Rows(positions)
    return {"states": torch.stack([rows.take(activations.states[layer]).cpu() for layer in layers])}


def _neuron_vectors(network: Network, layer: int, neurons: list[int]) -> torch.Tensor:
    """[neuron, d]: what each writes at an activation of one, through a norm that may follow."""
    writer = network.neuron_writer(layer)
    ones = torch.ones(1, writer.count, dtype=network.dtype, device=network.devices[layer])
    unit_scale = 1.0 - 2.0 * (torch.arange(network.width, device=ones.device) % 2)
    return writer.shares(ones, unit_scale[None].to(ones), neurons)[:, 0].float()


def read_vectors(
    network: Network,
    ids: list[int],
    layer: int,
    vectors: torch.Tensor | list[int],
    scale: float | None,
    method: str,
    top_k: int,
    is_listed: torch.Tensor | None,
    before_mlp: bool,
    edits: SentEdits,
) -> Work[PromotedTokens]:
    """Add each vector at ``scale`` times |x|, or without a scale put it in place of the state.

    That is the state after the layer or, ``before_mlp``, the one that attention has just written.
    A list names neurons of that layer.
    """
    own_layer = [layer] if before_mlp else []
    carrier, position = method_named(network, method), len(ids) - 1
    states = [*carrier.true_layers([layer]), *(k - 1 for k in own_layer)]
    loaded = yield from load_edits(network, edits)
    activations = yield from run_pass(network, [ids], Record(states, own_layer), loaded)
    x = here = activations.states[layer][0, position].float()
    if before_mlp:
        before = activations.states[layer - 1][0, position].to(x.device)
        kept = network.shape(layer)["keep"] * before.float()
        here = kept + activations.seen_attention(layer)[0, position].to(x)
    placed = _neuron_vectors(network, layer, vectors) if isinstance(vectors, list) else vectors
    placed = placed.to(x)
    if scale is not None:
        placed = here + placed * (scale * x.norm() / placed.norm(dim=1, keepdim=True))

    pieces = []
    for at in spans(len(placed), network.budget.rows()):
        network.expect(network.depth - layer)
        moved = torch.cat([here[None], placed[at]])[None]
        rows = Rows([[position] * moved.shape[1]])
        for block in (yield from network.route.layers(activations, own_layer, 1)):
            device = network.devices[layer]
            write = (moved - kept).to(device, network.dtype)
            moved = block.finish_from_write(before.to(device).expand_as(write), write, rows)
        finals = yield from final_states(carrier, activations, [layer], rows, moved)
        near = Near(network, finals[0, :1])
        base = near.logits(finals[0, :1])[0]
        for some in spans(finals.shape[1] - 1, network.budget.head_rows):
            logits = near.logits(finals[0, 1:][some])
            change = logits - base
            change -= change.mean(-1, keepdim=True)
            kl = divergence(network.log_probabilities(base), network.log_probabilities(logits))
            unlisted = 0 if is_listed is None else torch.where(is_listed, 0, torch.inf).to(change)
            promoted = (change - unlisted).topk(top_k)
            pieces.append((*promoted, *(change + unlisted).topk(top_k, largest=False), kl))
    rises, risen, falls, fallen, kl = map(torch.cat, zip(*pieces, strict=True))
    return {
        "promoted_change": rises,
        "promoted_ids": risen,
        "suppressed_change": falls,
        "suppressed_ids": fallen,
        "kl": kl,
    }
