"""Whether a move along a token's direction raises that token, and what else it changes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import InputError
from ..frame import LexFrame
from ..results.study import Study
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(8, ("order1", "native"))
KINDS = ("readout", "basis")
MOVE = 0.1
CLEAN_SIDE = 0.1


def selectivity(
    frame: LexFrame, text: Any = None, *, tokens: int = 64, solver: str = "exact", **options: Any
) -> Study:
    """After a move of 0.1 |x|, how often the intended token gains most in the complete model."""
    run = Run("selectivity", frame, text, Protocol(**options), DEFAULTS)
    _require_every_layer(run)
    chosen, arms = run.spread_tokens(tokens), run.arms()

    def work(indices: list[int]) -> Iterator[Measured]:
        for index in indices:
            ids, at = run.sequences[index], run.positions(index)[0]
            last = frame.basis(ids, chosen, layers=-1, order="inf", position=at).vectors
            found = {"output-basis": last.repeat(len(run.layers), axis=0)}
            for name, (arm, how) in arms.items():
                state: dict[str, Any] = {"layers": run.layers, "method": how, "position": at}
                found[f"{name}-readout"] = arm.readout(ids, chosen, **state).vectors
                found[f"{name}-basis"] = arm.basis(ids, chosen, solver=solver, **state).vectors
            moves = np.concatenate(list(found.values()), axis=1)
            move: dict[str, Any] = {"prompt": ids, "position": at, "scale": MOVE, "order": "inf"}
            winners = [
                frame.read_vectors(each, layer=layer, top_k=1, **move).promoted.ids
                for layer, each in zip(run.layers, moves, strict=True)
            ]
            hits = np.reshape(winners, (len(run.layers), len(found), -1)) == chosen
            yield {name: hits[:, i].astype(float) for i, name in enumerate(found)}

    measured = run.measure(work, tokens=chosen, solver=solver, move=MOVE)
    names = ["output-basis", *(f"{name}-{kind}" for name in arms for kind in KINDS)]
    return run.finish({name: {"selective": run.mean_by_layer(measured, name)} for name in names})


def steering(
    frame: LexFrame, text: Any = None, *, states: int = 1, solver: str = "lsmr", **options: Any
) -> Study:
    """Steer the runner-up over the top token, at ``states`` positions of each sequence."""
    run = Run("steering", frame, text, Protocol(**options), DEFAULTS)
    _require_every_layer(run)
    positions = [run.positions(index, states) for index in range(run.count)]
    arms = {
        f"{name}-{kind}": (*value, kind) for name, value in run.arms().items() for kind in KINDS
    }

    def work(indices: list[int]) -> Iterator[Measured]:
        for index in indices:
            measured: Measured = {}
            for name, (arm, how, kind) in arms.items():
                shared: dict[str, Any] = {"direction": kind, "method": how, "solver": solver}
                sweeps = [
                    arm.steer(run.sequences[index], layer=layer, position=at, **shared)
                    for layer in run.layers
                    for at in positions[index]
                ]
                cells = [(s.flipped, s.side, s.flipped and s.side < CLEAN_SIDE) for s in sweeps]
                columns = np.array(cells, dtype=float).T.reshape(3, len(run.layers), states)
                measured |= {f"{name}/{key}": c for key, c in zip(reported, columns, strict=True)}
            yield measured

    reported = ("reach", "side", "clean")
    measured = run.measure(work, states=states, solver=solver, clean_side=CLEAN_SIDE)
    return run.finish(
        {
            name: {key: run.mean_by_layer(measured, f"{name}/{key}") for key in reported}
            for name in arms
        }
    )


def _require_every_layer(run: Run) -> None:
    for kind, lens in run.lenses.items():
        if missing := set(run.layers) - {*lens.layers, run.frame.depth}:
            raise InputError(
                f"The {kind} lens lacks layer {min(missing)}. Choose from {lens.layers}."
            )
