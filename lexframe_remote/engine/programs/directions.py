"""Readouts and basis vectors at a state, and steering along them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..carrying import carry
from ..derivatives.vocabulary import Directions
from ..forward import Truth, wanted_pass
from ..network import Network
from ..rows import Rows
from ..targets import divergence

if TYPE_CHECKING:
    from ..types import Answer, Work


def directions(
    network: Network,
    ids: list[int],
    position: int,
    tokens: list[int],
    layers: list[int],
    method: str,
    solver: str | None,
    gram: dict[str, Any],
) -> Work[Answer]:
    """Basis vectors, or readouts where there is no solver: [layer, token, d]."""
    truth = yield wanted_pass([ids], network.layers_from(layers[0]))
    return (yield from _vectors(network, truth, position, tokens, layers, method, solver, gram))


def steer(
    network: Network,
    ids: list[int],
    position: int,
    members: list[int],
    layer: int,
    method: str,
    solver: str | None,
    gram: dict[str, Any],
    steps: list[float],
    top_k: int,
) -> Work[Answer]:
    """Move toward the likeliest member and away from the top token, in the complete model."""
    truth = yield wanted_pass([ids], network.layers_from(layer))
    log_before = truth.output(network, Rows([[position]]))[0]
    top, runner_up = log_before.topk(2).indices.tolist()
    toward = max(members, key=lambda token: float(log_before[token]), default=runner_up)
    if toward == top:
        return {"toward": toward, "top": top}

    result = yield from _vectors(
        network, truth, position, [toward, top], [layer], method, solver, gram
    )
    pair = result.pop("vectors")[0]
    x = truth.states[layer][0, position].to(pair)
    unit = (pair[0] - pair[1]) * x.norm() / (pair[0] - pair[1]).norm()
    moved = x + torch.tensor(steps, device=x.device)[:, None] * unit
    rows = Rows([[position] * len(steps)])
    logits = yield from carry(
        network, truth, [layer], rows, ["native"], network.logits, moved[None]
    )
    log_after = network.log_probabilities(logits["native"][0][0])

    others = torch.ones_like(log_before, dtype=torch.bool)
    others[[toward, top]] = False
    side = divergence(log_before[others].log_softmax(-1), log_after[:, others].log_softmax(-1))
    best_rival = torch.maximum(log_after[:, others].amax(-1), log_after[:, top])
    probs, top_ids = torch.cat([log_before[None], log_after]).exp().topk(top_k)
    margins = log_after[:, toward] - best_rival
    sweep = {"unit": unit, "sides": side, "margins": margins, "ids": top_ids, "probs": probs}
    return {**result, **sweep, "toward": toward, "top": top}


def _vectors(
    network: Network,
    truth: Truth,
    position: int,
    tokens: list[int],
    layers: list[int],
    method: str,
    solver: str | None,
    gram: dict[str, Any],
) -> Work[Answer]:
    """``gram`` holds the Gram matrix's "inverse", if known, and whether to "return" it."""
    found = Directions(network, tokens, gram["inverse"], needs_basis=solver is not None)
    if solver is None:
        vectors = yield from found.readouts(truth, layers, position, method)
    else:
        vectors = yield from found.basis(truth, layers, position, method, solver)
    result = {"vectors": vectors, "derivatives": found.routes()}
    if gram["return"] and gram["inverse"] is None and solver is not None:
        result["gram_inverse"] = found.gram_inverse
    return result
