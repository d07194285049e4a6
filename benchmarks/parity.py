"""Our answers beside the authors' package, and the basis judged by transformers alone.

Exits with status 1 if a bound is passed.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from shared import load, open_frame, open_peer, print_header, print_row, prompt_of

PROMPTS = [
    "The Eiffel Tower is located in the city of",
    "def add(a, b):\n    return a +",
    "When Mary and John went to the store, John gave a drink to",
]
TOKENS = [" Paris", " Mary", " b"]


def report(name: str, value: float, bound: float, at_least: bool = False) -> bool:
    holds = value >= bound if at_least else value <= bound
    limit = f"{'at least' if at_least else 'at most'} {100 * bound:g}%"
    print_row(name, f"{100 * value:.3g}%", limit + ("" if holds else " (MISSED)"))
    return holds


def distance(ours: np.ndarray, peers: np.ndarray) -> float:
    return float(np.linalg.norm(ours - peers) / np.linalg.norm(peers))


def readings(frame: Any, peer: Any, order: int, prompts: list[str]) -> list[bool]:
    pairs = [
        (frame.read(prompt, order=order, positions="all"), peer.view(prompt)) for prompt in prompts
    ]
    kl = max(np.abs(ours.kl - peers.kl).mean() / peers.kl.mean() for ours, peers in pairs)
    same = min((ours.ids[..., 0] == peers.ids[..., 0]).mean() for ours, peers in pairs)
    return [
        report(f"Order {order}: difference in KL", kl, 0.08),
        report(f"Order {order}: same top token", same, 0.9, at_least=True),
    ]


def interventions(frame: Any, peer: Any, order: Any, bound: float) -> list[bool]:
    effects, readouts = [], []
    for prompt in PROMPTS:
        peers = np.stack([peer.attr(prompt, part)[:, -1] for part in (None, "attn", "mlp")], 1)
        effects.append(distance(frame.attribute(prompt, order=order).effects, peers))
        for layer in (5, 15, 25):
            ours = frame.readout(prompt, TOKENS, layers=[layer], order=order).vectors[0]
            peers = peer.view(prompt, layers=layer).readout(TOKENS).numpy()
            readouts.append(distance(ours, peers.reshape(-1, *ours.shape)[-1]))
    return [
        report(f"Order {order}: attribution", max(effects), bound),
        report(f"Order {order}: readouts", max(readouts), bound),
    ]


def selectivity(frame: Any, model: Any, prompts: list[str]) -> float:
    """The share of moves of 0.1 |x| along a native basis vector that raise its token most."""
    tokens = np.random.default_rng(0).choice(20_000, 16, replace=False)
    hits = []
    for prompt in prompts:
        ids = torch.tensor(frame.tokenize(prompt).ids).repeat(len(tokens) + 1, 1)
        basis = frame.basis(prompt, tokens, layers=[3, 15, 24], order="inf")
        for layer, vectors in zip(basis.layers, torch.tensor(basis.vectors), strict=True):

            def move(_: Any, arguments: Any, vectors: torch.Tensor = vectors) -> Any:
                x = arguments[0].clone()
                x[1:, -1] += 0.1 * x[0, -1].norm() * torch.nn.functional.normalize(vectors, dim=1)
                return x, *arguments[1:]

            with model.model.layers[layer].register_forward_pre_hook(move), torch.no_grad():
                logits = model(ids, logits_to_keep=1).logits[:, -1]
            hits.append((logits[1:] - logits[0]).argmax(1).numpy() == tokens)
    return float(np.mean(hits))


def main() -> int:
    frame, (twin, tokenizer) = open_frame(*load()), load()
    prompts = [*PROMPTS, prompt_of(tokenizer, 40)]
    print_header("The worst of the prompts", "Measured", "Bound")
    held = []
    for order in (0, 1, 2):
        held += readings(frame, open_peer(twin, tokenizer, order), order, prompts)
    for order, bound in ((1, 0.08), ("inf", 0.002)):
        held += interventions(frame, open_peer(twin, tokenizer, order), order, bound)
    share = selectivity(frame, twin, prompts)
    held.append(report("The native basis raises its token most (all moves)", share, 0.85, True))
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
