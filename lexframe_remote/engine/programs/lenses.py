"""Steps in fitting the rival lenses. They need gradients through the model, so run locally only."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..derivatives.choice import is_backward_true
from ..derivatives.differences import require_derivative
from ..maps import apply_map
from ..network import Network
from ..passes.running import run_pass, steered_pass
from ..passes.site import Site
from ..rows import spans, whole_rows
from ..targets import divergence

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Affine


# Attention sinks make the first positions unlike the rest, so the Jacobian lens skips them.
SKIPPED_POSITIONS = 16


def require_backward(network: Network, layers: list[int]) -> Work[None]:
    """Refuse a model whose gradients are not true through these layers and the head."""
    is_true = yield from is_backward_true(network, "modules", layers)
    require_derivative(is_true, "a lens is fitted by its backward pass, which is not true here")


def mean_jacobians(
    network: Network, ids: list[int], layers: list[int], on_progress: Callable[[int], None]
) -> Work[dict[int, torch.Tensor]]:
    """d (sum over t of x_L(t)) / d x_l(s), averaged over the sources s: [d, d] for each layer.

    The model's own pass runs on a few copies of the text, and each copy takes one coordinate.
    """
    copies = network.budget.copies_with_gradients(len(ids), network.depth - min(layers))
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
        means = (g[:count, SKIPPED_POSITIONS:-1].float().mean(1) for g in gradients)
        pieces.append(torch.stack([each.to(total.device) for each in means]).cpu())
        on_progress(at.stop)
    return dict(zip(layers, torch.cat(pieces, dim=1), strict=True))


def tuned_losses(
    network: Network,
    sequences: list[list[int]],
    maps: dict[int, Affine],
    gradients: dict[int, Affine],
) -> Work[dict[int, torch.Tensor]]:
    """For each layer, the mean KL from the output to the head on M x + b.

    Its gradient is added to ``gradients``, which so stay on the optimiser's device.
    """
    activations = yield from run_pass(network, sequences, Record(maps), may_share=False)
    rows = whole_rows([len(ids) for ids in sequences])
    losses: dict[int, torch.Tensor] = {}
    for at in spans(rows.count, network.budget.head_rows):
        log_true = network.output(activations, rows, at)
        for layer, affine in maps.items():
            x = rows.take(activations.states[layer])[at].float()
            moved = apply_map(affine, x)
            with torch.enable_grad():
                log_probs = network.log_probabilities(network.logits(moved.requires_grad_()))
                loss = divergence(log_true, log_probs).sum() / rows.count
                pulled = torch.autograd.grad(loss, moved)[0]
            losses[layer] = loss.detach() + losses.get(layer, 0)
            gradient = gradients[layer]
            gradient["matrix"] += (pulled.T @ x).to(gradient["matrix"].device)
            gradient["bias"] += pulled.sum(0).to(gradient["bias"].device)
    return losses
