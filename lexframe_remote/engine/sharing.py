"""Sequences that start alike, under the same edits, have equal states there.

Streams keep one row for each such *node*. The true pass runs the start that a whole batch shares
once, and the rest over the model's own cache of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .forward import Truth, edited_positions
from .network import Network

if TYPE_CHECKING:
    from .types import EditStep, Pass, Past, Work

# A second pass costs about as much as this many tokens.
LEAST_TOKENS_SAVED = 32


def shared_pass(network: Network, wanted: Pass) -> Work[Truth]:
    sequences = wanted["sequences"]
    nodes = nodes_of(sequences, wanted["edits"]) if len(sequences) > 1 else []
    alike = sum(len(set(column)) == 1 for column in zip(*nodes, strict=False))
    common = min(alike, min(map(len, sequences)) - 1)
    # A recurrent mixer need not go on from its cache with several tokens at once.
    is_attention = network.architecture["opened"] is not None or all(
        shape["side_by_side"] for shape in network.architecture["layers"] if shape["mixer"]
    )
    truth: Truth
    if common * (len(sequences) - 1) < LEAST_TOKENS_SAVED or not (
        is_attention and network.cache_name
    ):
        truth = yield wanted
    else:
        past: Past = {"cache": None, "length": 0}
        own = [edit for edit in wanted["edits"] if edit["sequence"] == 0]
        start = yield {**wanted, "sequences": [sequences[0][:common]], "edits": own, "past": past}
        past["cache"].reorder_cache(torch.zeros(len(sequences), dtype=torch.long))
        truth = yield {**wanted, "past": past}
        _prepend(start, truth)
    truth.nodes = nodes
    return truth


def nodes_of(sequences: list[list[int]], edits: list[EditStep]) -> list[list[int]]:
    """[B][T]. Two positions have the same number if their tokens and edits so far are the same."""
    marks: list[list[list[int]]] = [[[token] for token in ids] for ids in sequences]
    known: dict[Any, int] = {}
    for edit in edits:
        mark, own = known.setdefault(_meaning(edit), len(known)), marks[edit["sequence"]]
        for position in edited_positions(edit, 0, len(own)):
            own[position].append(mark)
    nodes = []
    for own in marks:
        path = [-1]
        for each in own:
            path.append(known.setdefault((path[-1], *each), len(known)))
        nodes.append(path[1:])
    return nodes


def _meaning(edit: EditStep) -> str:
    """Without what follows from the sequence itself."""
    follows = {"sequence", "coordinates", "value" if edit["kind"] == "unread" else ""}
    given = (item for name, item in sorted(edit.items()) if name not in follows)
    return repr([item.tolist() if isinstance(item, torch.Tensor) else item for item in given])


def _prepend(start: Truth, rest: Truth) -> None:
    for first, second in zip(start.tables(), rest.tables(), strict=True):
        for key, later in second.items():
            second[key] = torch.cat(
                [first[key].expand(len(later), *first[key].shape[1:]), later], 1
            )
    rest.offset = 0
