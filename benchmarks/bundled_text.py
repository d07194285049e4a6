"""Order-1 KL with the bundled calibration, beside one on as much WikiText.

Usage: python benchmarks/bundled_text.py WIKITEXT_VALIDATION WIKITEXT_TEST
"""

from __future__ import annotations

import argparse
import inspect
import sys
from pathlib import Path

import numpy as np
from shared import print_header, print_row

import lexframe_remote as lfr

SEQUENCES = 6
LAYERS = "5:30:10"


def main(validation: Path, test: Path) -> None:
    bundled = lfr.LexFrame("smollm2")
    wiki = bundled.with_calibration()
    wiki.calibrate(validation, sequences=bundled.calibration.sequences)
    print(f"Both calibrations have {bundled.calibration.tokens:,} tokens.")
    texts = {
        "WikiText test": test,
        "Code: Python's argparse module": inspect.getsource(argparse),
        "Chat: benchmarks/chat.txt": Path(__file__).with_name("chat.txt"),
    }
    print_header("Test text", "Sequences", "Bundled", "WikiText", "Ratio")
    for name, text in texts.items():
        every = bundled.sequences(text)
        spread = every[:: max(1, len(every) // SEQUENCES)][:SEQUENCES]
        ours, theirs = (
            float(np.mean([r.kl for r in frame.read_many(spread, layers=LAYERS, positions="all")]))
            for frame in (bundled, wiki)
        )
        print_row(name, len(spread), ours, theirs, ours / theirs)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
