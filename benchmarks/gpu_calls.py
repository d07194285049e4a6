"""The calls that the GPU benchmark times or counts, on a model of OLMo 3 7B's shape."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from operations import Operations
from shared import sandbox  # noqa: F401  (it puts the tests' helpers on the path)

import lexframe_remote as lfr

counted_gpu = importlib.import_module("counted_gpu")
tokenizer = importlib.import_module("tiny_models").tiny_tokenizer()

TRUE_HEAD_WIDTH, DEPTH = 128, 32
TARGET = lfr.Contrast(5, 6)
WINDOWS = {k: [j for j in range(k - 2, k + 3) if 1 <= j <= DEPTH] for k in range(1, DEPTH + 1)}
NEW_TOKENS = 32


@dataclass
class Call:
    """``operations`` are those that its result needs, where they are known."""

    name: str
    ours: Callable[[lfr.LexFrame], Any]
    operations: float | None = None


def random_model(head_width: int, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = counted_gpu.olmo3_7b(head_width)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def text_of(length: int, seed: int = 0) -> str:
    """Random letters, each of which is a token."""
    return "".join(map(chr, np.random.default_rng(seed).integers(ord("a"), ord("z"), length)))


def ids_of(length: int, seed: int = 0) -> list[int]:
    return tokenizer(text_of(length, seed), add_special_tokens=False).input_ids


def calls(head_width: int = TRUE_HEAD_WIDTH) -> dict[str, Call]:
    needs = Operations(counted_gpu.olmo3_7b(head_width))
    short, long = ids_of(16), ids_of(128)
    prompts = [ids_of(16, seed) for seed in range(64)]
    variants = {k: lfr.Ablate(layers, "mlp", propagate=True) for k, layers in WINDOWS.items()}
    return {
        "logit": Call(
            "Logit lens, the last of 128 tokens",
            lambda frame: frame.read(long, method="logit"),
            needs.forward(128) + (DEPTH + 1) * needs.head,
        ),
        "short": Call(
            "Order 1, the last of 16", lambda frame: frame.read(short), needs.reading(16, 1, False)
        ),
        "last": Call(
            "Order 1, the last of 128", lambda frame: frame.read(long), needs.reading(128, 1, False)
        ),
        "all": Call(
            "Order 1, all of 128",
            lambda frame: frame.read(long, positions="all"),
            needs.reading(128, 1, True),
        ),
        "many": Call(
            "Order 1, 64 prompts of 16",
            lambda frame: frame.read_many(prompts),
            len(prompts) * needs.reading(16, 1, False),
        ),
        "sweep": Call(
            "A sweep of 32 windows on 8 prompts",
            lambda frame: frame.sweep_many(prompts[:8], variants, target=TARGET),
        ),
        "ledger": Call("The ledger of 32 tokens", lambda frame: frame.ledger(ids_of(32))),
        "readout": Call(
            "A readout at layer 16", lambda frame: frame.readout(ids_of(32), [5], layers=[16])
        ),
    }


@torch.no_grad()
def plain_pass(model: Any) -> torch.Tensor:
    ids = torch.tensor([ids_of(128)], device=model.device)
    return model(ids, use_cache=False, logits_to_keep=1).logits


@torch.no_grad()
def sweep_by_hooks(model: Any) -> torch.Tensor:
    """The same sweep as one batch: [window, prompt]."""
    ids = torch.tensor([ids_of(16, seed) for seed in range(8)] * len(WINDOWS), device=model.device)

    def hook_of(layer: int) -> Callable[..., None]:
        windows = [index for index, layers in enumerate(WINDOWS.values()) if layer in layers]
        rows = slice(8 * windows[0], 8 * (windows[-1] + 1))

        def ablate(_module: Any, _inputs: Any, write: torch.Tensor) -> None:
            write[rows, -1] = 0

        return ablate

    hooks = [
        block.post_feedforward_layernorm.register_forward_hook(hook_of(layer))
        for layer, block in enumerate(model.model.layers, start=1)
    ]
    logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1].float()
    for hook in hooks:
        hook.remove()
    return (logits[:, 5] - logits[:, 6]).view(len(WINDOWS), -1).cpu()
