"""What the quick reading and smaller calibrations lose beside order 1, on WikiText.

Usage: python benchmarks/approximations.py quick|ranks MODEL WIKITEXT_VALIDATION WIKITEXT_TEST
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from scipy import stats
from shared import print_header, print_row

import lexframe_remote as lfr

CALIBRATION_SEQUENCES, SEQUENCES_APART = 64, 50
TEST_SEQUENCES = {"quick": 8, "ranks": 24}
POSITIONS = slice(7, None, 8)


def quick(frame: lfr.LexFrame, validation: Path, sequences: list[list[int]]) -> None:
    frame.calibrate(validation, sequences=CALIBRATION_SEQUENCES)
    found = frame.compare_many(
        sequences, methods="order1,quick", layers="1:-1", positions=POSITIONS, top_k=1
    )
    exact, near = (np.mean([each[name].kl for each in found]) for name in ("order1", "quick"))
    same = np.mean([each["order1"].ids == each["quick"].ids for each in found])
    print_header("Anchors", "Order 1's KL", "Quick's KL", "Ratio", "Same top token")
    print_row(found[0]["quick"].info.anchors, *map(float, (exact, near, near / exact, same)))


def ranks(frame: lfr.LexFrame, validation: Path, sequences: list[list[int]]) -> None:
    """At the shares of the width that 80, 40 and 20 MB allow OLMo 3 7B."""
    large, middle, small = (frame.width * rank // 4096 for rank in (305, 150, 74))
    print_header("Rank", "Order-1 KL", "Over the first's")
    kls = {}
    for rank in (large, middle, f"{middle}+heads", f"{small}+heads"):
        frame.calibrate(validation, rank=rank, sequences=CALIBRATION_SEQUENCES)
        found = frame.read_many(sequences, layers="3:30:6", positions=POSITIONS)
        kls[rank] = np.array([each.kl.mean() for each in found])
        pair = (kls[rank], kls[large])
        ratios = stats.bootstrap(pair, ratio, paired=True, method="percentile", rng=0)
        interval = "[{:.2f}, {:.2f}]".format(*ratios.confidence_interval)
        print_row(rank, kls[rank].mean(), f"{ratio(*pair):.2f} {interval}")


def ratio(one: np.ndarray, other: np.ndarray) -> float:
    return float(one.mean() / other.mean())


if __name__ == "__main__":
    part, model, validation_file, test_file = sys.argv[1:]
    opened = lfr.LexFrame(model, progress=False)
    spread = opened.sequences(Path(test_file), most=TEST_SEQUENCES[part] * SEQUENCES_APART)
    {"quick": quick, "ranks": ranks}[part](opened, Path(validation_file), spread[::SEQUENCES_APART])
