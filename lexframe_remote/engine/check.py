"""Compare the engine's layers with the model's own, on real activations."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from .finite import require_finite
from .forward import Truth, wanted_pass
from .network import Network
from .rows import pad_ids, whole_rows

# The client looks for these words, since a server's errors come back as text.
MISMATCH = "LexFrame does not match this model:"
CHECK_TOKENS = 16
# Relative errors. Rounding gives about 1e-6 and 1e-2; a wrong layout gives about 1.
FLOAT32_TOLERANCE = 2e-3
HALF_TOLERANCE = 0.15


def relative_error(ours: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
    """The mean over rows, so that one row of huge coordinates cannot hide the others."""
    true = true.float()
    distance = (ours.to(true) - true).norm(dim=-1)
    return (distance / true.norm(dim=-1).clamp_min(1e-6)).mean()


def require_close(network: Network, errors: dict[str, torch.Tensor]) -> None:
    tolerance = FLOAT32_TOLERANCE if network.dtype.itemsize >= 4 else HALF_TOLERANCE
    for name, error in errors.items():
        require_finite(error, network.dtype)
        if not float(error) <= tolerance:
            raise RuntimeError(f"{MISMATCH} {name} differs by {float(error):.2g} of its size")


def check_ids(vocabulary: int, max_length: int | None) -> list[int]:
    length = min(CHECK_TOKENS, max_length or CHECK_TOKENS)
    return [(vocabulary // 97 + 37 * i * (i + 3)) % vocabulary for i in range(length)]


def check(network: Network) -> Generator[Any, Truth, None]:
    """Also learns each layer's device, and whether the model applies its cap on scores."""
    ids = check_ids(network.architecture["vocabulary"], network.architecture["max_length"])
    layers = range(1, network.depth + 1)
    wanted = wanted_pass([ids], states=[0, *layers], heads=layers)
    truth = yield {**wanted, "logits": True}

    errors = _layer_errors(network, truth)
    if network.architecture["score_cap"] is not None:
        # transformers applies the cap with eager attention, and leaves it out with SDPA.
        cap, network.architecture["score_cap"] = network.architecture["score_cap"], None
        uncapped = _layer_errors(network, truth)
        if sum(map(float, uncapped.values())) < sum(map(float, errors.values())):
            errors = uncapped
        else:
            network.architecture["score_cap"] = cap

    embedded = network.embed(pad_ids([ids]), whole_rows([len(ids)]))
    errors["the embedding"] = relative_error(embedded, truth.states[0])
    logits = network.capped(network.logits(truth.states[network.depth]))
    assert truth.logits is not None
    errors["the head"] = relative_error(logits, truth.logits)
    require_close(network, errors)


def _layer_errors(network: Network, truth: Truth) -> dict[str, torch.Tensor]:
    rows = whole_rows([len(truth.sequences[0])])
    errors = {}
    for layer in range(1, network.depth + 1):
        block = network.block(layer, rows.length)
        x, true = truth.states[layer - 1].to(network.devices[layer]), truth.attention[layer]
        twice = block.apply("attention_norm", x.repeat(1, 2, 1))
        a = block.self_attention(twice, whole_rows([rows.length] * 2))
        errors[f"the attention of layer {layer}"] = relative_error(a, true.repeat(1, 2, 1))
        # In another order, as the engine packs them: a hook on one position would then miss it.
        finished = block.finish(x.roll(1, 1), true.roll(1, 1)).roll(-1, 1)
        errors[f"the output of layer {layer}"] = relative_error(finished, truth.states[layer])
    return errors
