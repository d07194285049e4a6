"""Time and peak memory over the loaded model, each case in a fresh process. Needs Linux.

lengths   SmolLM2-135M, order 1, all layers and positions, from 128 to 1,280 tokens
long      the same at 4,096 tokens, from layers 0, 28, 29 and 30
stream    iter_compare over more and more prompts
olmo      a random OLMo 3 of two layers and true width, under a server's budget
smollm3   one reading on SmolLM3-3B
"""

from __future__ import annotations

import multiprocessing
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from operations import Operations
from shared import (
    MODEL,
    load,
    open_frame,
    print_header,
    print_row,
    sandbox,
    seconds_and_peak,
)
from speed import matrix_rate

import lexframe_remote as lfr

OLMO_3_7B = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 100278}


def measure(name: str, work: Callable[[], Any]) -> Any:
    taken, result, peak = seconds_and_peak(work)
    print_row(name, f"{taken:.1f}", f"{peak / 1e9:.2f}")
    return taken, result


def warm_frame() -> tuple[lfr.LexFrame, list[int]]:
    frame = open_frame(*load())
    frame.read("Warm up")
    return frame, [token for ids in frame.sequences() for token in ids]


def reading(length: int) -> None:
    """At 4,096 tokens the layers go one at a time, so the first sets the peak for all."""
    frame, ids = warm_frame()
    layers = "0,28:" if length >= 4096 else None
    measure(f"{length:,} tokens", lambda: frame.read(ids[:length], positions="all", layers=layers))


def stream(count: int) -> None:
    frame, ids = warm_frame()
    prompts = (ids[8 * i : 8 * i + 8] for i in range(count))
    measure(
        f"{count:,} prompts", lambda: deque(frame.iter_compare(prompts, layers="26:"), maxlen=0)
    )


def olmo(_: Any) -> None:
    """As in the sandbox, but in one process: a peak holds our tensors and the modules' both."""
    torch.manual_seed(0)
    model = transformers.Olmo3ForCausalLM(
        transformers.Olmo3Config(**OLMO_3_7B, num_hidden_layers=2)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    frame = lfr.LexFrame(sandbox.make_opaque(model), tokenizer=tokenizer, rank=256, progress=False)
    ids = [token for each in frame.sequences(most=8) for token in each]
    frame.read(ids[:2], method="logit")
    with sandbox.sandboxed():
        measure("Calibration, 8 sequences", lambda: frame.calibrate(sequences=8, cache=False))
        measure("Reading, all positions of 512", lambda: frame.read(ids[:512], positions="all"))
        measure("Basis at layer 1, 32 tokens", lambda: frame.basis(ids[:32], [5, 6], layers=[1]))


def smollm3(_: Any) -> None:
    """Any calibration takes the same time to apply, so this one is of zeros."""
    model, tokenizer = load("HuggingFaceTB/SmolLM3-3B")
    frame = lfr.LexFrame(model, tokenizer=tokenizer)
    zeros = {"matrix": (frame.width, frame.width), "bias": (frame.width,)}
    maps = {
        layer: {name: np.full(shape, 0, np.float32) for name, shape in zeros.items()}
        for layer in range(1, frame.depth + 1)
    }
    empty = lfr.Calibration(frame._backend.identity(), "float32", "none", 0, 0, frame.width)
    frame.use_calibration(replace(empty, maps=maps))
    ids = frame.sequences(most=1)[0][:16]
    frame.read(ids[:2], layers=-3)
    taken, _ = measure("SmolLM3-3B, the last of 16 tokens", lambda: frame.read(ids))
    needed = Operations(model.config).reading(16, 1, every_position=False)
    share = needed / taken / matrix_rate(torch.float32, "cpu")
    print(f"{needed / 1e9:.0f} GFLOP, {share:.0%} of the rate")


PARTS: dict[str, tuple[Callable[[Any], None], list[Any]]] = {
    "lengths": (reading, [128, 512, 1024, 1280]),
    "long": (reading, [4096]),
    "stream": (stream, [128, 512]),
    "olmo": (olmo, [None]),
    "smollm3": (smollm3, [None]),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        print_header(part, "Seconds", "Peak over the model (GB)")
        for argument in PARTS[part][1]:
            process = multiprocessing.get_context("spawn").Process(
                target=PARTS[part][0], args=(argument,)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)
