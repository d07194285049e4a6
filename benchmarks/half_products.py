"""Does a GPU's arithmetic cost precision? Readings and directions in bfloat16, against float32.

"Widened" has typical attention in float32, and widens each weight for derivatives and the head.
"As on a GPU" is what CUDA runs, on the tests' pretend GPU. All three share one calibration.
"""

from __future__ import annotations

import argparse
import importlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from shared import TEST_TEXT, load, print_header, print_row

import lexframe_remote as lfr
from lexframe_remote.models.aliases import ALIASES

counted_gpu, pretend_gpus = map(importlib.import_module, ("counted_gpu", "pretend_gpus"))
PASSAGES, LENGTH = 4, 24
TOKENS = [" Paris", " sea"]


def measured(frame: lfr.LexFrame) -> dict[str, np.ndarray]:
    """Each array's last axis is one vector, or holds single numbers."""
    passages = frame.sequences(TEST_TEXT, most=PASSAGES, length=LENGTH)
    layers = [frame.depth * sixth // 6 for sixth in range(1, 6)]
    found = {}
    for order in (0, 1):
        readings = frame.read_many(passages, order=order, layers=layers, positions="1:")
        found[f"KL of order {order}"] = np.stack([each.kl for each in readings])
    found["Readouts"] = np.stack(
        [frame.readout(ids, TOKENS, layers=layers).vectors for ids in passages]
    )
    found["Bases"] = frame.basis(passages[0], TOKENS, layers=layers[-1:]).vectors
    return found


def describe(name: str, found: np.ndarray, true: np.ndarray) -> str:
    if name.startswith("KL"):
        return f"{found.mean():.4f}, each off by {np.abs(found - true).mean():.4f}"
    errors = np.linalg.norm(found - true, axis=-1) / np.linalg.norm(true, axis=-1)
    return f"off by {errors.mean():.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--sequences", type=int, help="of the calibration")
    options = parser.parse_args()
    model, tokenizer = load(ALIASES.get(options.model, options.model), torch.bfloat16)

    def frame_with(calibration: Any) -> lfr.LexFrame:
        return lfr.LexFrame(model, tokenizer=tokenizer, calibration=calibration, progress=False)

    with counted_gpu.SummedInFloat32():
        calibration = frame_with(None).calibrate(sequences=options.sequences)
        maps = {
            layer: {name: each for name, each in affine.items() if name != "y_mean"}
            for layer, affine in calibration.maps.items()
        }
        assert "y_mean" in calibration.maps[1], "it is from an earlier release: clear the cache"
        widened = measured(frame_with(replace(calibration, maps=maps)))
        pretend_gpus.place(model, "cuda")
        with pretend_gpus.PretendGpus():
            on_a_gpu = measured(frame_with(calibration))
    for weight in model.parameters():  # the buffers stay as they are
        weight.data = weight.data.float()
    true = measured(frame_with(calibration))

    print_header(options.model, "Float32", "Widened", "As on a GPU")
    for name, values in true.items():
        reference = f"{values.mean():.4f}" if name.startswith("KL") else ""
        print_row(name, reference, *(describe(name, x[name], values) for x in (widened, on_a_gpu)))


if __name__ == "__main__":
    main()
