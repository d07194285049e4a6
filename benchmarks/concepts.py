"""Recall at 10 on the second halves of four sets of the jacobian-lens release.

Usage: python benchmarks/concepts.py FOLDER MODEL METHODS. The default texts saw the first halves.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from shared import print_header, print_row

import lexframe_remote as lfr

SETS = ("typo", "multihop", "multilingual", "association")


def main(folder: str, model: str, methods: str) -> None:
    items = []
    for name in SETS:
        prompts = lfr.read_prompts(Path(folder) / f"lens-eval-{name}.json")
        items += [
            replace(each, columns={**each.columns, "set": name})
            for each in prompts[len(prompts) // 2 :]
        ]
    study = lfr.studies.concepts(lfr.LexFrame(model, progress=False), items, methods=methods)
    print("Layers", study.layers, study.details["counts"])
    print_header("Method", *SETS, "Mean", "Control")
    for method, whole in study.methods.items():
        by_set = [f"{study.details['sets'][name][method]['recall']['mean']:.2f}" for name in SETS]
        mean = "{mean:.3f} [{low:.3f}, {high:.3f}]".format(**whole["recall"])
        print_row(method, *by_set, mean, f"{whole['control']['mean']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
