"""States out of the model, and a user's own vectors into it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..carrying import carry
from ..forward import wanted_pass
from ..network import Network
from ..rows import Rows, spans
from ..scheduling import row_bytes
from ..sources import edited_pass, with_sources
from ..targets import divergence

if TYPE_CHECKING:
    from ..types import Answer, EditStep, Work


def read_states(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    layers: list[int],
    edits: list[EditStep],
    functions: list[Any],
) -> Work[Answer]:
    """[S, N, d]"""
    edits = yield from with_sources(network, edits)
    truth = yield from edited_pass(network, sequences, layers, edits, functions)
    rows = Rows(positions)
    return {"states": torch.stack([rows.take(truth.states[layer]).cpu() for layer in layers])}


def read_vectors(
    network: Network,
    ids: list[int],
    position: int,
    layer: int,
    vectors: torch.Tensor,
    scale: float | None,
    method: str,
    top_k: int,
    is_listed: torch.Tensor | None,
) -> Work[Answer]:
    """Add each vector at ``scale`` times |x|, or without a scale put it in place of x."""
    truth = yield wanted_pass([ids], network.layers_from(layer))
    x = truth.states[layer][0, position].float()
    vectors = vectors.to(x)
    if scale is not None:
        vectors = x + vectors * (scale * x.norm() / vectors.norm(dim=1, keepdim=True))

    pieces = []
    for at in spans(len(vectors), network.limits["stream_bytes"] // row_bytes(network)):
        moved = torch.cat([x[None], vectors[at]])[None]
        rows = Rows([[position] * moved.shape[1]])
        carried = yield from carry(network, truth, [layer], rows, [method], torch.clone, moved)
        finals = carried[method][0]
        base = network.logits(finals[0, 0])
        for logits in network.logits_in_chunks(finals[0, 1:]):
            change = logits - base
            change -= change.mean(-1, keepdim=True)
            kl = divergence(network.log_probabilities(base), network.log_probabilities(logits))
            unlisted = 0 if is_listed is None else torch.where(is_listed, 0, torch.inf).to(change)
            promoted = (change - unlisted).topk(top_k)
            pieces.append((*promoted, *(change + unlisted).topk(top_k, largest=False), kl))
    names = ("promoted_change", "promoted_ids", "suppressed_change", "suppressed_ids", "kl")
    return {name: torch.cat([piece[i] for piece in pieces]) for i, name in enumerate(names)}
