"""Whether a move along a token's direction raises that token, and what else it changes."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..directions import DirectionName
from ..engine.types import Solver
from ..errors import InputError
from ..frame import LexFrame
from ..operations import runner
from ..operations.directions import Fisher, FisherOptions
from ..resolving.corpus import Texts
from ..results.steering import Steering
from ..results.study import Study
from ..support.selection import finite_number
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(8, ("order1", "native"))
KINDS: tuple[DirectionName, ...] = ("readout", "basis", "fisher")
# Model-written: concrete nouns that most tokenizers have whole, and that few texts are about.
WORDS = """purple banana tiger piano ocean hammer candle rabbit pizza castle violin desert
pencil dragon butter rocket garden mirror spider coffee blanket monkey jacket thunder"""
MOVE = 0.1
CLEAN_SIDE = 0.1


def selectivity(
    frame: LexFrame,
    text: Texts = None,
    *,
    tokens: int = 64,
    solver: Solver = "exact",
    **options: Any,
) -> Study:
    """After a move of 0.1 |x|, how often the intended token gains most in the model's output."""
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
                found[f"{name}-fisher"] = _fisher(arm, ids, FisherOptions(chosen, **state))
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
    frame: LexFrame,
    text: Texts = None,
    *,
    states: int = 1,
    solver: Solver = "lsmr",
    margin: float = 0.1,
    **options: Any,
) -> Study:
    """Steer to the runner-up and to an unrelated word, at ``states`` positions of each sequence.

    Every direction stops ``margin`` nats past the flip. With 0 it stops at the first of 25 steps
    that flips, as in the paper.
    """
    margin = finite_number(margin, "The margin", 0)
    run = Run("steering", frame, text, Protocol(**options), DEFAULTS)
    _require_every_layer(run)
    positions = [run.positions(index, states) for index in range(run.count)]
    arms = {
        f"{name}-{kind}": (*value, kind) for name, value in run.arms().items() for kind in KINDS
    }

    def work(indices: list[int]) -> Iterator[Measured]:
        for index in indices:
            measured: Measured = {}
            ids = run.sequences[index]
            words = [
                unrelated_word(frame, ids[: at + 1], run.random(index)) for at in positions[index]
            ]
            for name, (arm, how, kind) in arms.items():
                steer = partial(
                    arm.steer, ids, direction=kind, method=how, solver=solver, margin=margin
                )
                cells = [
                    _cells(
                        steer(layer=layer, position=at),
                        steer(layer=layer, position=at, toward=word),
                    )
                    for layer in run.layers
                    for at, word in zip(positions[index], words, strict=True)
                ]
                columns = np.array(cells, dtype=float).T.reshape(-1, len(run.layers), states)
                measured |= {f"{name}/{key}": c for key, c in zip(reported, columns, strict=True)}
            yield measured

    reported = ("reach", "side", "clean", "word_reach", "word_kl")
    measured = run.measure(work, states=states, solver=solver, clean_side=CLEAN_SIDE, margin=margin)
    return run.finish(
        {
            name: {key: run.mean_by_layer(measured, f"{name}/{key}") for key in reported}
            for name in arms
        }
    )


def unrelated_word(frame: LexFrame, ids: list[int], random: np.random.Generator) -> int:
    """The first token of one of the words: one that is not in the text, nor about to be said."""
    reading = frame.read(ids, method="logit", layers=-1, top_k=10)
    near = {*ids, *reading.output_ids[0].tolist()}
    words = random.permutation(np.roll(WORDS.split(), len(ids))).tolist()
    spelt = (frame.tokenizer.encode(f" {word}", add_special_tokens=False) for word in words)
    # Whole words come first. A small vocabulary has only pieces of them.
    for token in (token for pieces in sorted(spelt, key=len) for token in pieces):
        if token not in near:
            return int(token)
    raise InputError("This text holds every one of the unrelated words. Give a shorter length.")


def _cells(runner_up: Steering, word: Steering) -> tuple[float, ...]:
    side = runner_up.side if runner_up.met else np.nan
    return runner_up.met, side, side < CLEAN_SIDE, word.met, word.kl if word.met else np.nan


def _fisher(frame: LexFrame, ids: list[int], options: FisherOptions) -> np.ndarray:
    operation = Fisher(frame._supplier, options)
    return runner.run(operation, [operation.check(ids)])[0].vectors


def _require_every_layer(run: Run) -> None:
    for kind, lens in run.lenses.items():
        if missing := set(run.layers) - {*lens.layers, run.frame.depth}:
            raise InputError(
                f"The {kind} lens lacks layer {min(missing)}. Choose from {lens.layers}."
            )
