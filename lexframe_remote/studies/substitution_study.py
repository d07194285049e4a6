"""Which distance between two states predicts what swapping them does to the output."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from ..errors import InputError
from ..frame import LexFrame
from ..resolving.corpus import Texts
from ..results.study import Study
from ..support.records import JsonObject
from ..support.selection import whole_number
from . import statistics
from .protocol import Defaults, Measured, Protocol, Run

DEFAULTS = Defaults(8, ("order1",), with_lenses=True)
GRAPH_NEIGHBOURS = 10
PRINCIPAL_DIRECTIONS = 64
LOCAL_STATES = 128
ROWS_PER_CHUNK = 1024


def substitution(frame: LexFrame, text: Texts = None, *, pairs: int = 32, **options: Any) -> Study:
    """One state of each sequence is replaced, in turn, by ``pairs`` others from the test text."""
    run = Run("substitution", frame, text, Protocol(**options), DEFAULTS)
    starts = np.cumsum([0] + [len(ids) - 1 for ids in run.sequences])
    needed = max(whole_number(pairs, "The number of pairs", 3), GRAPH_NEIGHBOURS) + 1
    if starts[-1] < needed:
        raise InputError(f"The study needs {needed} states, and has {starts[-1]}. Give more text.")
    arms = run.arms() | {"effect": (frame, "native")}
    local = min(LOCAL_STATES, int(starts[-1]) - 1)
    kept = min(PRINCIPAL_DIRECTIONS, frame.width // 2, local // 2)

    def work(indices: list[int]) -> Iterator[Measured]:
        # Position 0 is left out: its states are often far larger than all others.
        each = [frame.states_by_position(ids, layers=run.layers)[1:] for ids in run.sequences]
        pool = np.concatenate(each).swapaxes(0, 1)
        graph_of = cache(lambda i: neighbour_graph(pool[i], GRAPH_NEIGHBOURS))
        global_of = cache(lambda i: statistics.principal_directions(pool[i], kept))
        for index in indices:
            ids, at = run.sequences[index], run.positions(index)[0]
            host = starts[index] + at - 1
            donors = run.random(index).choice(np.delete(np.arange(starts[-1]), host), pairs, False)
            top = frame.read(ids, method="logit", layers=-1, positions=at).output_ids[0, 0]
            readouts = frame.readout(
                ids, [top], layers=run.layers, order="inf", position=at
            ).vectors
            layers = []
            for i, layer in enumerate(run.layers):
                distances = np.linalg.norm(pool[i] - pool[i, host], axis=1)
                nearest = pool[i, distances.argsort()[1 : local + 1]]
                measures = {
                    "cosine": 1 - statistics.cosine(pool[i, donors], pool[i, host]),
                    "euclidean": distances[donors],
                    "geodesic": sparse.csgraph.dijkstra(graph_of(i), False, host)[donors],
                    "global": [statistics.share_in(global_of(i), readouts[i, 0])],
                    "local": [
                        statistics.share_in(
                            statistics.principal_directions(nearest, kept), readouts[i, 0]
                        )
                    ],
                }
                for name, (reader, how) in arms.items():
                    measures[name] = np.full(pairs, np.nan)
                    if how not in run.lenses or layer in [*run.lenses[how].layers, frame.depth]:
                        state: dict[str, Any] = {
                            "layer": layer,
                            "prompt": ids,
                            "position": at,
                            "mode": "replace",
                        }
                        measures[name] = reader.read_vectors(
                            pool[i, donors], method=how, **state
                        ).kl
                layers.append(measures)
            yield {name: np.array([each[name] for each in layers]) for name in layers[0]}

    measured = run.measure(
        work,
        pairs=pairs,
        neighbours=GRAPH_NEIGHBOURS,
        principal_directions=kept,
        local_states=local,
    )
    effects = np.stack([sample["effect"] for sample in measured])

    def correlation(name: str) -> JsonObject:
        distances = np.stack([sample[name] for sample in measured])
        return run.by_layer(
            lambda drawn: statistics.spearman(
                np.hstack(distances[drawn]), np.hstack(effects[drawn])
            )  # type: ignore[call-overload]
        )

    names = [name for name in arms if name != "effect"] + ["cosine", "euclidean", "geodesic"]
    methods = {name: {"spearman": correlation(name)} for name in names}
    methods |= {name: {"share": run.mean_by_layer(measured, name)} for name in ("local", "global")}
    return run.finish(methods, random_share=kept / frame.width)


def neighbour_graph(states: np.ndarray, neighbours: int) -> Any:
    """Each state joined to its nearest, with their distances as weights."""
    states = (states - states.mean(0)).astype(float)
    squares = np.square(states).sum(1)
    ends, lengths = [], []
    for start in range(0, len(states), ROWS_PER_CHUNK):
        at = slice(start, start + ROWS_PER_CHUNK)
        squared = squares[at, None] + squares - 2 * states[at] @ states.T
        ends.append(squared.argpartition(neighbours, axis=1)[:, : neighbours + 1].copy())
        lengths.append(np.take_along_axis(squared, ends[-1], axis=1))
    weights = np.sqrt(np.concatenate(lengths).clip(1e-20))  # a weight of zero would be no edge
    sources = np.repeat(np.arange(len(states)), neighbours + 1)
    shape = (len(states), len(states))
    return sparse.csr_matrix((weights.ravel(), (sources, np.concatenate(ends).ravel())), shape)
