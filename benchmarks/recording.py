"""Activations beside batched hooks, and the memory of examples as their corpus grows."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
from shared import MODEL, Case, print_header, print_row, relative, seconds_and_peak

import lexframe_remote as lfr

PROMPTS, HOOKS_BATCH = 500, 64
MOST_TIME_OVER_HOOKS = 1.3
FEW_TEXTS, TEXT_TOKENS = 64, 64
# The allocator moves a peak by a fifth from run to run. To keep the activations would quadruple it.
MOST_GROWTH = 1.25


def recording_cases(frame: lfr.LexFrame, model: Any) -> list[Case]:
    lengths = np.random.default_rng(0).integers(6, 25, PROMPTS)
    stretches = frame.sequences(most=PROMPTS, length=24)
    prompts = [ids[:length] for ids, length in zip(stretches, lengths, strict=True)]
    every_block = range(frame.depth)
    return [
        Case(
            f"{title} of {PROMPTS} prompts, against batched hooks",
            lambda names=names: frame.activations(prompts, names),
            lambda names=names: by_hooks(model, prompts, names),
            lambda ours, peers: max(relative(ours[name], peers[name]) for name in peers),
            floor=1 / MOST_TIME_OVER_HOOKS,
        )
        for title, names in (
            ("One block's MLP and neurons", ["15.mlp", "15.neurons"]),
            ("Every block's", [f"{b}.{part}" for b in every_block for part in ("mlp", "neurons")]),
        )
    ]


@torch.no_grad()
def by_hooks(model: Any, prompts: list[list[int]], names: list[str]) -> dict[str, np.ndarray]:
    """As a careful user writes them: sorted by length, and with no head and no cache."""
    order = np.argsort(list(map(len, prompts)), kind="stable")
    found: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    last: list[int] = []

    def hook_of(name: str) -> Any:
        block, part = name.split(".")

        def note(_: Any, inputs: Any, output: torch.Tensor) -> None:
            values = inputs[0] if part == "neurons" else output
            found[name].append(values[range(len(last)), last].cpu())

        return model.model.layers[int(block)].mlp.down_proj.register_forward_hook(note)

    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(hook_of(name))
        for first in range(0, len(order), HOOKS_BATCH):
            batch = [torch.tensor(prompts[index]) for index in order[first : first + HOOKS_BATCH]]
            last[:] = [len(ids) - 1 for ids in batch]
            padded = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
            model.model(padded.to(model.device), use_cache=False)
    return {name: torch.cat(each).numpy()[order.argsort()] for name, each in found.items()}


def search(count: int) -> tuple[float, int]:
    frame = lfr.LexFrame(MODEL, progress=False)
    texts = frame.sequences(length=TEXT_TOKENS)
    frame.examples(texts[:1], "15.mlp.0")
    corpus = itertools.islice(itertools.cycle(texts), count)
    taken, _, peak = seconds_and_peak(lambda: frame.examples(corpus, "15.neurons,15.3", skip=1))
    return taken, peak


def memory_of_examples() -> bool:
    """Each in a fresh process. Gives whether ten times the text takes the same memory."""
    print_header("Examples of a block's neurons and a head", "Seconds", "Peak over the model (MB)")
    peaks = []
    for count in (FEW_TEXTS, 10 * FEW_TEXTS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            taken, peak = fresh.submit(search, count).result()
        print_row(f"{count * TEXT_TOKENS:,} tokens", taken, round(peak / 1e6))
        peaks.append(peak)
    return peaks[1] <= MOST_GROWTH * peaks[0]
