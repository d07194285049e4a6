"""How well each attribution predicts the effect of removing a write after its layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import InputError
from ..frame import LexFrame
from ..resolving.corpus import Texts
from ..results.study import Study
from ..support.records import JsonObject
from ..support.selection import WRITE_PARTS
from . import statistics
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(8, ("logit", "order0", "order1"), every_layer=True)


def attribution(frame: LexFrame, text: Texts = None, *, states: int = 2, **options: Any) -> Study:
    """How each method's attributions of the top token correlate with the native ones, by layer."""
    run = Run("attribution", frame, text, Protocol(**options), DEFAULTS)
    positions = [run.positions(index, states) for index in range(run.count)]
    if run.layers[0] == 0:
        raise InputError("Layer 0 is the embedding, which no part writes. Leave it out.")
    if run.count * states < 3:
        raise InputError("A correlation needs three states or more. Ask for more sequences.")
    arms = {name: (*value, False) for name, value in run.arms().items()}
    arms |= {"native-linear": (frame, "native", True), "true": (frame, "native", False)}
    rows = np.array(run.layers) - 1

    def work(indices: list[int]) -> Iterator[Measured]:
        for index in indices:
            ids, measured = run.sequences[index], {}
            for name, (arm, how, linear) in arms.items():
                each = [
                    arm.attribute(ids, method=how, position=at, linear=linear)
                    for at in positions[index]
                ]
                measured[name] = np.stack([one.effects[rows] for one in each], axis=-1)
            yield measured

    measured = run.measure(work, states=states)

    def correlation(name: str, part: int) -> JsonObject:
        ours, true = ([sample[key][:, part] for sample in measured] for key in (name, "true"))
        return run.by_layer(
            lambda drawn: statistics.pearson(
                *(np.hstack([each[i] for i in drawn]) for each in (ours, true))
            )
        )

    names = [name for name in arms if name != "true"]
    return run.finish(
        {name: {part: correlation(name, i) for i, part in enumerate(WRITE_PARTS)} for name in names}
    )
