"""Requests, upload, time and agreement with a local run, for each operation.

It needs the test server: `make bench-ndif`.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from parity import selectivity
from shared import load, print_header, print_row, seconds

import lexframe_remote as lfr
from lexframe_remote.studies import statistics

PROMPT = "The Eiffel Tower is located in the city of"
SOURCE = "The Colosseum is located in the city of"
EDITS = [lfr.Ablate(12, "mlp"), lfr.Patch(5, SOURCE)]
TOKENS = [" Paris", " Rome"]


def largest(one: np.ndarray, other: np.ndarray) -> str:
    return f"{np.abs(one - other).max():.1g}"


def cosine(one: np.ndarray, other: np.ndarray) -> str:
    return f"cosine {statistics.cosine(one, other).min():.4f}"


def tracked(frame: lfr.LexFrame, **options: Any) -> np.ndarray:
    found = frame.compare(PROMPT, track=[*TOKENS, " the"], **options)
    return np.stack([reading.tracked_probability for reading in found.values()])


OPERATIONS: dict[str, tuple[Callable[[lfr.LexFrame], Any], Callable[[Any, Any], str]]] = {
    "Reading": (tracked, largest),
    "Reading, orders 0 to 2": (lambda f: tracked(f, methods="order0,order1,order2"), largest),
    "Edited reading": (lambda f: tracked(f, edits=EDITS), largest),
    "Native attribution": (lambda f: f.attribute(PROMPT, order="inf").effects, largest),
    "Patching": (lambda f: f.patch(PROMPT, source=SOURCE, positions=[3, -1]).effects, largest),
    "Readouts at 3, 15, 24": (
        lambda f: f.readout(PROMPT, TOKENS, layers=[3, 15, 24]).vectors,
        cosine,
    ),
    "Basis at 15": (lambda f: f.basis(PROMPT, TOKENS, layers=[15]).vectors, cosine),
    "Steering at 24": (lambda f: f.steer(PROMPT, layer=24).edit.vector, cosine),
    "Generating 5 tokens": (lambda f: f.generate(PROMPT, max_new_tokens=5).ids, largest),
}


def main() -> None:
    assert os.environ["NDIF_HOST"].startswith("http://127.0.0.1:"), "run it with make bench-ndif"
    hosted = lfr.LexFrame("smollm2", remote=True, progress=False)
    server = hosted._backend.server
    hosted.read("Warm up", method="logit")
    taken, calibration = seconds(lambda: hosted.calibrate(sequences=16, cache=False))
    local = lfr.LexFrame("smollm2", rank=calibration.rank, progress=False)
    local.calibrate(sequences=16)
    local.read("Warm up")
    print(f"A {calibration.dtype} server; rank {calibration.rank}, calibrated in {taken:.0f} s")
    print_header(
        "Operation",
        "Requests",
        "Upload (MB)",
        "Remote (s)",
        "Local (s)",
        "Difference",
    )
    for name, (work, compare) in OPERATIONS.items():
        requests, uploaded = server.requests, server.uploaded_bytes
        (there, remote), (here, answer) = (
            seconds(lambda w=work: w(hosted)),
            seconds(lambda w=work: w(local)),
        )
        sent = server.requests - requests, (server.uploaded_bytes - uploaded) / 1e6
        print_row(name, *sent, there, here, compare(remote, answer))
    share = selectivity(hosted, load()[0], [PROMPT])
    print(f"\nThe native basis raises its token most in {share:.0%} of moves.")


if __name__ == "__main__":
    main()
