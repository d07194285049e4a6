"""How close each method's readouts are to the native ones, and how those turn with depth."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..frame import LexFrame
from ..resolving.corpus import Texts
from ..results.study import Study
from ..support.records import JsonObject
from ..support.selection import whole_number
from . import statistics
from .probe_fit import probe
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(8, ("logit", "order0", "order1", "order2"), with_lenses=True)


def directions(
    frame: LexFrame,
    text: Texts = None,
    *,
    tokens: int = 64,
    probe_sequences: int = 8,
    **options: Any,
) -> Study:
    """Cosine and angle to the native readout, at one state of each sequence.

    The probe is fitted on the ``probe_sequences`` that follow the test ones; 0 leaves it out.
    """
    spare = whole_number(probe_sequences, "The number of probe sequences", 0)
    run = Run("directions", frame, text, Protocol(**options), DEFAULTS, spare)
    chosen, arms = run.spread_tokens(tokens), run.arms()
    probed = probe(frame, chosen, run.spare, layers=run.layers) if spare else None

    def work(indices: list[int]) -> Iterator[Measured]:
        for index in indices:
            ids, at = run.sequences[index], run.positions(index)[0]
            with_last = frame.readout(
                ids, chosen, layers=[*run.layers, -1], order="inf", position=at
            )
            native, last = with_last.vectors[:-1], with_last.vectors[-1]
            found = {
                name: arm.readout(ids, chosen, layers=run.layers, method=how, position=at).vectors
                for name, (arm, how) in arms.items()
            }
            found |= {"last": last} | ({} if probed is None else {"probe": probed})
            cosines = {name: statistics.cosine(item, native) for name, item in found.items()}
            angles = {
                f"{name}/angle": np.degrees(np.arccos(cosine)) for name, cosine in cosines.items()
            }
            yield cosines | angles | {"unit readouts": statistics.unit(native)}

    measured = run.measure(work, tokens=chosen, probe_sequences=spare)
    methods = {
        name: {
            "cosine": run.mean_by_layer(measured, name),
            "angle": run.mean_by_layer(measured, f"{name}/angle"),
        }
        for name in [*arms, *["probe"][:spare]]
    }
    readouts = np.stack([sample["unit readouts"] for sample in measured], axis=2)
    pairs = readouts @ readouts.swapaxes(2, 3)  # [layer, token, state, state]
    methods["native"] = methods.get("native", {}) | {
        "coherence": run.by_layer(lambda drawn: statistics.coherence(pairs, drawn).mean(1)),
        "bound": run.by_layer(
            lambda drawn: statistics.coherence_bound(
                statistics.coherence(pairs, drawn), run.count
            ).mean(1)
        ),
    }
    fits = {"native_to_last_layer": _fit(run, measured, "last", saturates=True)}
    if "order1" in arms:
        fits["order1_to_native"] = _fit(run, measured, "order1", saturates=False)
    return run.finish(
        methods, fits=fits, angle_to_last_layer=run.mean_by_layer(measured, "last/angle")
    )


def _fit(run: Run, measured: list[Measured], name: str, saturates: bool) -> JsonObject:
    angles = np.stack([sample[f"{name}/angle"].mean(1)[run.inner] for sample in measured])
    layers = np.array(run.layers)[run.inner]
    steps = run.frame.depth - layers if saturates else layers
    found = run.interval(
        lambda drawn: statistics.fit_exponential(steps, angles[drawn].mean(0), saturates)
    )
    names = ("height", "rate", "r_squared")
    return {name: {key: item[i] for key, item in found.items()} for i, name in enumerate(names)}
