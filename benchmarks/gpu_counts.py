"""What each call would ask of a GPU, counted on a CPU. The times are on paper, for an H100.

Three thin models of true depth run on the tests' pretend GPU. Launches, waits and uploads do not
depend on the width. Operations and bytes are quadratic in it, and are read off at the true one.
"""

from __future__ import annotations

import importlib
from collections import Counter
from unittest.mock import patch

import numpy as np
import torch
from gpu_calls import TRUE_HEAD_WIDTH, calls, counted_gpu, plain_pass, random_model, tokenizer
from shared import print_header, print_row

import lexframe_remote as lfr
from lexframe_remote.models import checksums

place = importlib.import_module("pretend_gpus").place

HEAD_WIDTHS = (2, 4, 6)
# So few that thin matrices are summed as true ones are, which keeps their bytes quadratic.
THIN_SUMS = 31
BUDGET = 40e9
# Operations and bytes a second, and the host's seconds for each launch and each wait.
HALF_RATE, FLOAT_RATE, BANDWIDTH = 650e12, 45e12, 2.5e12
LAUNCH, WAIT = 10e-6, 20e-6
PLAIN_PASS = "transformers' pass, 128 tokens"


def counts_at(head_width: int) -> dict[str, Counter[str]]:
    """By call, at its second use. The budget shrinks with the width, as a state does."""
    model = random_model(head_width, "cpu")
    options = {"tokenizer": tokenizer, "progress": False}
    with counted_gpu.SummedInFloat32():
        text = torch.randint(2, 258, (8, 64))
        calibration = lfr.LexFrame(model, **options).calibrate(text, cache=False)
    place(model, "cuda")
    budget = int(BUDGET * head_width / TRUE_HEAD_WIDTH)
    with counted_gpu.counted():
        frame = lfr.LexFrame(model, calibration=calibration, memory_budget=budget, **options)
        frame.ledger([5, 6])
        frame.readout([5, 6], [5], layers=[0])
    with counted_gpu.counted() as counts:
        plain_pass(model)
    found = {PLAIN_PASS: counts}
    for call in calls().values():
        with counted_gpu.counted() as found[call.name]:
            call.ours(frame)
    return found


def print_counts() -> None:
    with patch.object(checksums, "SUMS_PER_TENSOR", THIN_SUMS):
        thin = [counts_at(head_width) for head_width in HEAD_WIDTHS]
    needed = {call.name: call.operations for call in calls().values()}
    print(f"No GPU is here, so these are counts, with a budget of {BUDGET / 1e9:.0f} GB.")
    print_header(
        *("Call", "Launches", "Waits", "Uploads", "Half TFLOP", "Float32 TFLOP", "GB moved"),
        *("Host (ms)", "Device (ms)", "Floor (ms)", "Device over floor"),
    )
    for name, counts in thin[-1].items():
        half, wide, moved = (
            max(0, np.polyval(np.polyfit(HEAD_WIDTHS, series, 2), TRUE_HEAD_WIDTH))
            for series in ([each[name][key] for each in thin] for key in ("half", "float", "bytes"))
        )
        host = LAUNCH * counts["launches"] + WAIT * (counts["waits"] + counts["uploads"])
        device = half / HALF_RATE + wide / FLOAT_RATE + moved / BANDWIDTH
        floor = (needed.get(name) or 0) / HALF_RATE
        print_row(
            *(name, f"{counts['launches']:,}", counts["waits"], counts["uploads"]),
            *(f"{half / 1e12:.1f}", f"{wide / 1e12:.2f}", round(moved / 1e9)),
            *(round(1e3 * host), round(1e3 * device)),
            *((round(1e3 * floor), f"{device / floor:.2f}") if floor else ("", "")),
        )
