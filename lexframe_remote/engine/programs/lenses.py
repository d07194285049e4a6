"""Steps in fitting the rival lenses. They need gradients through the model, so run locally only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..forward import steered_pass, wanted_pass
from ..maps import apply_map
from ..network import Network
from ..rows import spans, whole_rows
from ..scheduling import row_bytes
from ..site import Site
from ..targets import divergence

if TYPE_CHECKING:
    from ..types import Answer, Work

# Attention sinks make the first positions unlike the rest, so the Jacobian lens skips them.
SKIPPED_POSITIONS = 16


def mean_jacobians(
    network: Network, ids: list[int], layers: list[int], on_progress: Any
) -> Work[Answer]:
    """d (sum over t of x_L(t)) / d x_l(s), averaged over the sources s: [d, d] for each layer.

    The model's own pass runs on a few copies of the text, and each copy takes one coordinate.
    """
    kept = (
        len(ids)
        * (network.depth - min(layers))
        * (row_bytes(network) + 12 * network.architecture["mlp_width"])
    )
    copies = max(1, min(network.width, 2 * network.limits["stream_bytes"] // kept))
    yield steered_pass([ids] * copies)
    sources: list[torch.Tensor] = []
    site = Site(network, layers[0])
    with torch.enable_grad():
        for following in [*layers[1:], network.depth]:
            sources.append(site.x if sources else site.x.detach().requires_grad_())
            site.set(sources[-1].clone())  # a layer may write in its input
            site = Site(network, following)
        last = site.x
        network.dtype, total = last.dtype, last[:, SKIPPED_POSITIONS:].float().sum(1)

    identity, pieces = torch.eye(network.width, device=total.device), []
    for at in spans(network.width, copies):
        count = at.stop - at.start
        cotangents = torch.nn.functional.pad(identity[at], (0, 0, 0, copies - count))
        gradients = torch.autograd.grad(total, sources, cotangents, retain_graph=True)
        pieces.append([g[:count, SKIPPED_POSITIONS:-1].float().mean(1).cpu() for g in gradients])
        on_progress(at.stop)
    return {str(layer): torch.cat([piece[i] for piece in pieces]) for i, layer in enumerate(layers)}


def tuned_gradients(
    network: Network, sequences: list[list[int]], maps: dict[int, dict[str, torch.Tensor]]
) -> Work[Answer]:
    """For each layer, the mean KL from the output to the head on M x + b, and its gradient."""
    truth = yield wanted_pass(sequences, maps)
    rows = whole_rows([len(ids) for ids in sequences])
    losses: dict[int, Any] = dict.fromkeys(maps, 0.0)
    gradients = {
        k: {name: torch.zeros_like(t) for name, t in affine.items()} for k, affine in maps.items()
    }
    for at in spans(rows.count, network.limits["head_rows"]):
        log_true = truth.output(network, rows, at)
        for layer, affine in maps.items():
            x = rows.take(truth.states[layer])[at].float()
            moved = apply_map(affine, x)
            with torch.enable_grad():
                log_probs = network.log_probabilities(network.logits(moved.requires_grad_()))
                loss = divergence(log_true, log_probs).sum() / rows.count
                pulled = torch.autograd.grad(loss, moved)[0]
            losses[layer] += float(loss.detach())
            gradients[layer]["matrix"] += (pulled.T @ x).cpu()
            gradients[layer]["bias"] += pulled.sum(0).cpu()
    return {"losses": losses, "gradients": gradients}
