"""Steps in fitting the rival lenses. They need gradients through the model, so run locally only."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from ..forward import Truth, wanted_pass
from ..maps import apply_map
from ..network import Network
from ..rows import Rows, spans, whole_rows
from ..scheduling import true_prefix
from ..targets import divergence

# Attention sinks make the first positions unlike the rest, so the Jacobian lens skips them.
SKIPPED_POSITIONS = 16


def mean_jacobians(
    network: Network, ids: list[int], layers: list[int], on_progress: Any
) -> Generator[Any, Truth, dict[int, torch.Tensor]]:
    """d (sum over t of x_L(t)) / d x_l(s), averaged over the sources s: [d, d] for each layer.

    Earlier positions cannot depend on a source, so only the later rows are differentiated.
    """
    truth = yield wanted_pass([ids], range(min(layers), network.depth + 1))
    rows, whole = Rows([list(range(SKIPPED_POSITIONS, len(ids)))]), whole_rows([len(ids)])
    with torch.enable_grad():
        states = {
            min(layers): truth.states[min(layers)][:, SKIPPED_POSITIONS:].clone().requires_grad_()
        }
        for layer in range(min(layers) + 1, network.depth + 1):
            block, x = (
                network.block(layer, len(ids), modules_only=True),
                states[layer - 1].to(network.devices[layer]),
            )
            own = block.project(block.apply("attention_norm", x), rows)
            true = true_prefix(block, truth.states[layer - 1].to(x.device), whole)
            prefix = [
                torch.cat([fixed.detach()[:, :, :SKIPPED_POSITIONS], part[None]], dim=2)
                for fixed, part in zip(true, own[1:], strict=True)
            ]
            states[layer] = block.finish(x, block.attention(own, prefix, rows))
        total = states[network.depth][0].float().sum(0)

    sources = [states[layer] for layer in layers]

    def pull(cotangent: torch.Tensor) -> list[torch.Tensor]:
        gradients = torch.autograd.grad(total, sources, cotangent, retain_graph=True)
        return [gradient[0, :-1].float().mean(0).cpu() for gradient in gradients]

    identity, pieces = torch.eye(network.width, device=total.device), []
    together = min(network.limits["mlp_rows"], 1024) // rows.count
    for at in spans(network.width, 1 if network.architecture["mlp"]["experts"] else together):
        alone = at.stop - at.start == 1  # the routing of experts cannot be vectorised
        pieces.append(
            [g[None] for g in pull(identity[at][0])] if alone else torch.vmap(pull)(identity[at])
        )
        on_progress(at.stop)
    return {layer: torch.cat([piece[i] for piece in pieces]) for i, layer in enumerate(layers)}


def tuned_gradients(
    network: Network, sequences: list[list[int]], maps: dict[int, dict[str, torch.Tensor]]
) -> Generator[Any, Truth, dict[str, Any]]:
    """For each layer, the mean KL from the output to the head on M x + b, and its gradient."""
    truth = yield wanted_pass(sequences, maps)
    rows = whole_rows([len(ids) for ids in sequences])
    losses: dict[int, Any] = dict.fromkeys(maps, 0.0)
    gradients = {
        k: {name: torch.zeros_like(t) for name, t in own.items()} for k, own in maps.items()
    }
    for at in spans(rows.count, network.limits["head_rows"]):
        log_true = truth.output(network, rows, at)
        for layer, own in maps.items():
            x = rows.take(truth.states[layer])[at].float()
            moved = apply_map(own, x)
            with torch.enable_grad():
                log_probs = network.log_probabilities(network.logits(moved.requires_grad_()))
                loss = divergence(log_true, log_probs).sum() / rows.count
                pulled = torch.autograd.grad(loss, moved)[0]
            losses[layer] += float(loss.detach())
            gradients[layer]["matrix"] += (pulled.T @ x).cpu()
            gradients[layer]["bias"] += pulled.sum(0).cpu()
    return {"losses": losses, "gradients": gradients}
