"""OLMo 3 7B at true size on a GPU, with random bfloat16 weights. Without one, the counts.

Each row is printed as soon as it is measured, and none is begun after the time is up.
"""

from __future__ import annotations

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gpu_calls import (
    NEW_TOKENS,
    TRUE_HEAD_WIDTH,
    calls,
    ids_of,
    plain_pass,
    random_model,
    sweep_by_hooks,
    text_of,
    tokenizer,
)
from gpu_counts import PLAIN_PASS, print_counts
from shared import CALIBRATION_SEQUENCES, print_header, print_row, seconds
from torch.profiler import ProfilerActivity, profile

import lexframe_remote as lfr

LAST_START_SECONDS = 400
REPEATS = 3


class Bench:
    def __init__(self, device: str, head_width: int) -> None:
        self.is_cuda = device == "cuda"
        self.began = time.monotonic()
        self.times: dict[str, float] = {}
        x, weight = (
            torch.randn(rows * head_width, 32 * head_width, dtype=torch.bfloat16, device=device)
            for rows in (128, 86)
        )
        best = min(seconds(lambda: x @ weight.T)[0] for _ in range(20))
        self.rate = 2 * x.numel() * len(weight) / best

    def has_time(self) -> bool:
        return time.monotonic() - self.began < LAST_START_SECONDS

    def row(
        self, name: str, work: Callable[[], Any], operations: float | None = None, beside: str = ""
    ) -> Any:
        """The median time after a first use. ``beside`` names our row that does the same."""
        if not self.has_time():
            print_row(name, "left out for time", *[""] * 4)
            return None
        result = work()
        held = 0
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        taken = self.times[name] = statistics.median(seconds(work)[0] for _ in range(REPEATS))
        peak = (torch.cuda.max_memory_allocated() - held) / 1e9 if self.is_cuda else ""
        print_row(
            name,
            round(1e3 * taken),
            f"{operations / taken / self.rate:.0%}" if operations else "",
            f"{self.launches(work):,}" if self.is_cuda and not beside else "",
            peak,
            taken / self.times[beside] if beside in self.times else "",
        )
        return result

    def launches(self, work: Callable[[], Any]) -> int:
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            seconds(work)
        return sum(
            event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events()
        )


def measure(device: str, head_width: int) -> None:
    bench, ours = Bench(device, head_width), calls(head_width)
    # The peers get a model of their own, free of nnsight's wrappers, which would slow them.
    model, twin = random_model(head_width, device), random_model(head_width, device)
    frame = lfr.LexFrame(model, tokenizer=tokenizer, progress=False)
    text = text_of(128 * CALIBRATION_SEQUENCES + 8)
    calibrating, _ = seconds(lambda: frame.calibrate(text, cache=False))
    print(
        f"{torch.cuda.get_device_name() if bench.is_cuda else device}: {bench.rate / 1e12:.3g} "
        f"TFLOP/s in bfloat16, and a budget of {frame._backend.memory_budget / 1e9:.0f} GB. The "
        f"first use, with a calibration on {CALIBRATION_SEQUENCES} sequences: {calibrating:.0f} s."
    )
    print_header("Call", "ms", "Share of the matrix rate", "Launches", "Peak (GB)", "Over our time")
    bench.row(PLAIN_PASS, partial(plain_pass, twin))
    results = {
        key: bench.row(call.name, partial(call.ours, frame), call.operations)
        for key, call in ours.items()
    }
    hooked = bench.row(
        "The sweep by hooks", partial(sweep_by_hooks, twin), None, ours["sweep"].name
    )

    generating = f"Generate {NEW_TOKENS} tokens after 64"
    start = torch.tensor([ids_of(64)], device=device)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    bench.row(generating, lambda: frame.generate(ids_of(64), max_new_tokens=NEW_TOKENS))
    bench.row("transformers' generate", lambda: twin.generate(start, **options), None, generating)

    if not find_spec("lexframe") or not bench.has_time():
        print_row("The authors' package", "not installed, or left out for time", *[""] * 4)
    else:
        import lexframe

        peer = lexframe.LexFrame(twin, tokenizer, order=1)
        peer = peer.init([text], size=CALIBRATION_SEQUENCES, cache=False, progress=False)
        for key, positions in (("last", [127]), ("all", None)):
            view = partial(peer.view, text_of(128), k=5, positions=positions)
            bench.row(f"The authors' package, {key} of 128", view, None, ours[key].name)
    if hooked is not None and results["sweep"] is not None:
        values = np.stack([each.values for each in results["sweep"]], 1)
        error = np.sqrt(np.square(values - hooked.numpy()).mean())
        noise = np.mean([each.noise for each in results["sweep"]])
        print(f"\nThe sweep differs from the hooks' by {error:.2g}, and its noise is {noise:.2g}.")
    print(f"All took {time.monotonic() - bench.began:.0f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="to time on; by default cuda, if there is one")
    parser.add_argument("--head-width", type=int, default=TRUE_HEAD_WIDTH, help="of a thin model")
    options = parser.parse_args()
    warnings.simplefilter("ignore", lfr.LexFrameWarning)  # random weights on random text
    if options.device or torch.cuda.is_available():
        measure(options.device or "cuda", options.head_width)
    else:
        print_counts()


if __name__ == "__main__":
    main()
