"""How faithful each method's reading is to the model's own output."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..frame import LexFrame
from ..resolving.corpus import Texts
from ..results.bootstrap import undefined_is_quiet
from ..results.readings import Reading
from ..results.study import Study
from ..support.records import JsonObject
from . import statistics
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(4, ("logit", "order0", "order1", "order2"), every_layer=True, with_lenses=True)
SEQUENCES_PER_REQUEST = 16
POSITION_EDGES = (0, 16, 32, 64, 128, 256, 512, 1024)


def readings(frame: LexFrame, text: Texts = None, **options: Any) -> Study:
    """KL, top-1 agreement, calibration error, and the settled and skipped shares."""
    run = Run("readings", frame, text, Protocol(**options), DEFAULTS)
    arms = run.arms()

    shared: dict[str, Any] = {"layers": run.layers, "positions": "all", "top_k": 1}

    def work(indices: list[int]) -> Iterator[Measured]:
        together = SEQUENCES_PER_REQUEST if run.info.remote else 1
        for start in range(0, len(indices), together):
            prompts = [run.sequences[index] for index in indices[start : start + together]]
            main = run.frame.compare_many(prompts, methods=run.methods, **shared)
            others = {
                name: arm.read_many(prompts, method=how, **shared)
                for name, (arm, how) in arms.items()
                if name not in run.methods
            }
            for index, comparison in enumerate(main):
                first = comparison.first
                measured = {"model": _gaps(first, first.output_probs, first.output_ids)}
                for name in arms:
                    reading = others[name][index] if name in others else comparison[name]
                    measured |= {f"{name}/{key}": value for key, value in _observe(reading).items()}
                yield measured

    measured = run.measure(work)
    states = np.array([len(ids) - 1 for ids in run.sequences])

    def error_of(name: str) -> Any:
        gaps = np.stack([sample[name] for sample in measured])
        return lambda drawn: statistics.calibration_error(gaps[drawn].sum(0), states[drawn].sum())

    methods, exits = {}, {}
    for name in arms:
        settled, skipped, exits[name] = _depth_statistics(run, measured, name)
        methods[name] = {
            "kl": run.mean_by_layer(measured, f"{name}/kl"),
            "top1": run.mean_by_layer(measured, f"{name}/agrees"),
            "ece": run.by_layer(error_of(f"{name}/gaps")),
            "settled": settled,
            "skipped": skipped,
        }
    by_position = {name: _by_position(run, measured, name) for name in arms}
    return run.finish(
        methods, model_ece=run.interval(error_of("model")), exits=exits, kl_by_position=by_position
    )


def _observe(reading: Reading) -> Measured:
    top = reading.ids[..., 0]
    return {
        "kl": reading.kl,
        "agrees": np.where(top < 0, np.nan, top == reading.output_ids[:, 0]),
        "confidence": reading.probs[..., 0],
        "gaps": _gaps(reading, reading.probs, reading.ids),
    }


def _gaps(reading: Reading, probs: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Against the token that really follows, so without the last position."""
    return statistics.calibration_gaps(
        probs[..., :-1, 0], ids[..., :-1, 0] == reading.prompt.ids[1:]
    )


def _depth_statistics(run: Run, measured: list[Measured], name: str) -> tuple[Any, Any, Any]:
    """The threshold is set on the even sequences, and what it skips is measured on the odd."""
    used = run.inner & ~np.isnan(measured[0][f"{name}/agrees"][:, 0])
    layers, depth = np.array(run.layers)[used], run.frame.depth
    if not used.any():
        return _pooled(run, []), _pooled(run, []), {}
    pairs = [
        (sample[f"{name}/confidence"][used], sample[f"{name}/agrees"][used]) for sample in measured
    ]
    settled = _pooled(run, [statistics.settled_share(agrees) for _, agrees in pairs])
    confidence, agrees = (np.hstack(arrays) for arrays in zip(*pairs[::2], strict=True))
    threshold = statistics.exit_threshold(confidence, agrees, layers, depth)
    exits = [statistics.early_exits(*pair, layers, depth, threshold) for pair in pairs[1::2]]
    details = {"threshold": threshold, "agreement": _pooled(run, [outcome[1] for outcome in exits])}
    return settled, _pooled(run, [outcome[0] for outcome in exits]), details


def _by_position(run: Run, measured: list[Measured], name: str) -> list[dict[str, Any]]:
    length = run.settings["length"]
    edges = [edge for edge in POSITION_EDGES if edge < length] + [length]
    with undefined_is_quiet():
        means = [np.nanmean(sample[f"{name}/kl"][run.inner], axis=0) for sample in measured]
    return [
        {"from": start, "to": end} | _pooled(run, [mean[start:end] for mean in means])
        for start, end in itertools.pairwise(edges)
    ]


def _pooled(run: Run, values: list[np.ndarray]) -> JsonObject:
    """The mean over all states, from an array of them for each sequence."""
    sums, counts = (
        np.array([value.sum() for value in values]),
        np.array([len(each) for each in values]),
    )
    return run.interval(lambda drawn: sums[drawn].sum() / counts[drawn].sum(), len(values))
