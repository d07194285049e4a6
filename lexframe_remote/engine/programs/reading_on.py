"""A reading of one text that runs only what is new since the last."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..edits.layer import Edits
from ..network import Network
from ..passes.sharing import marks_of
from ..passes.sources import load_edits
from ..rows import Rows
from ..transport.methods import Method, carry, method_named
from ..watched import Watched
from .kept import Kept
from .reading import Reducer, concatenate

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import SentEdits
    from .reading import Output, Readings


def read_on(
    network: Network,
    kept: Kept,
    ids: list[int],
    positions: list[int],
    following: list[list[int]],
    tracked: list[list[int]],
    layers: list[int],
    methods: list[str],
    top_k: int,
    edits: SentEdits,
    through_edits: bool,
    is_listed: torch.Tensor | None,
    judges: bool,
) -> Work[Readings]:
    """As ``read``. What is ``kept`` must be of the same model, methods and layers."""
    loaded = yield from load_edits(network, edits)
    kept.turn_to(marks_of(ids, loaded.steps))
    carriers = [method_named(network, name) for name in methods]
    needed = {layer for method in carriers for layer in method.true_layers(layers)}
    activations = yield from kept.edited.run(network, ids, needed, loaded)
    activations.carries_edits = through_edits
    plain = None
    if judges and loaded:
        plain = yield from kept.unedited.run(network, ids, set(), Edits())
    next_sets = dict(zip(positions, following, strict=True))
    asked = {at: (next_sets[at], tracked, top_k, is_listed is None, judges) for at in positions}
    if new := sorted(at for at in asked if kept.numbers.get(at, [None])[0] != asked[at]):
        finals = yield from _finals(kept, carriers, activations, layers, new)
        rows, device = Rows([new]), network.devices[network.depth]
        watched = Watched(rows, [next_sets[at] for at in new], [tracked], device)
        reducer = Reducer(network, activations, rows, watched, top_k, is_listed)
        found: Readings = {
            "methods": {name: reducer.summarise(states) for name, states in finals.items()},
            "output": reducer.output_tokens(),
            "unedited": None,
        }
        if plain is not None:
            found["unedited"] = Reducer(network, plain, rows, watched, 1, None).output_tokens()
        kept.numbers |= {at: (asked[at], _one_row(found, row)) for row, at in enumerate(new)}
    return _joined([kept.numbers[at][1] for at in positions])


def _finals(
    kept: Kept, methods: list[Method], activations: Activations, layers: list[int], asked: list[int]
) -> Work[dict[str, torch.Tensor]]:
    """The head's input [S, N, d], by method. Only positions that are not kept are carried."""
    if new := [at for at in asked if at not in kept.finals]:
        kept.prefixes.length = min(kept.prefixes.length, new[0])
        activations.prefixes = kept.prefixes
        pieces = yield from carry(methods, activations, layers, Rows([new]), lambda x: x)
        kept.prefixes.length = new[-1] + 1
        carried = {name: torch.cat(each) for name, each in pieces.items()}
        for row, at in enumerate(new):
            kept.finals[at] = {name: states[:, row].clone() for name, states in carried.items()}
    names = [method.name for method in methods]
    return {name: torch.stack([kept.finals[at][name] for at in asked], 1) for name in names}


def _one_row(found: Readings, row: int) -> Readings:
    def of_output(output: Output) -> Output:
        return {name: each[row : row + 1] for name, each in output.items()}

    return {
        "methods": {
            method: {name: each[:, row : row + 1] for name, each in statistics.items()}
            for method, statistics in found["methods"].items()
        },
        "output": of_output(found["output"]),
        "unedited": found["unedited"] and of_output(found["unedited"]),
    }


def _joined(rows: list[Readings]) -> Readings:
    unedited = [row["unedited"] for row in rows if row["unedited"]]
    return {
        "methods": {
            method: concatenate([row["methods"][method] for row in rows], 1)
            for method in rows[0]["methods"]
        },
        "output": concatenate([row["output"] for row in rows], 0),
        "unedited": concatenate(unedited, 0) if unedited else None,
    }
