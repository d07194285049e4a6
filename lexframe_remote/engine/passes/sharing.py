"""Sequences that start alike, under the same edits, have equal states there.

Streams keep one row for each such *node*. The model's own pass runs the start that a whole batch
shares once, and the rest over its KV cache of that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..nnsight_internals import module_of
from .activations import Activations
from .edits import edited_positions

if TYPE_CHECKING:
    from ..types import Pass, Past, Work
    from .steps import EditStep

# A second pass costs about as much as this many tokens.
LEAST_TOKENS_SAVED = 32


def shared_pass(network: Network, wanted: Pass) -> Work[Activations]:
    sequences = wanted["sequences"]
    nodes = nodes_of(sequences, wanted["edits"]) if len(sequences) > 1 else []
    alike = sum(len(set(column)) == 1 for column in zip(*nodes, strict=False))
    common = min(alike, min(map(len, sequences)) - 1)
    # A recurrent mixer need not go on from its cache with several tokens at once.
    can_share = can_use_cache(network, wanted["edits"]) and network.is_all_attention()
    if can_share and wanted.get("is_baseline"):  # its variants run without a cache, and round so
        can_share = module_of(network.model).dtype.itemsize >= 4
    if can_share and common * (len(sequences) - 1) >= LEAST_TOKENS_SAVED:
        past: Past = {"cache": None, "length": 0}
        own = [edit for edit in wanted["edits"] if edit["sequence"] == 0]
        start = yield {**wanted, "sequences": [sequences[0][:common]], "edits": own, "past": past}
        past["cache"].reorder_cache(torch.zeros(len(sequences), dtype=torch.long))
        activations = yield {**wanted, "past": past}
        activations.prepend(start)
    else:
        activations = yield wanted
    activations.nodes = nodes
    return activations


def can_use_cache(network: Network, edits: list[EditStep]) -> bool:
    """A mask must know which key is which, and a sliding window's cache forgets that."""
    return bool(network.cache_name) and not any(edit["kind"] == "mask" for edit in edits)


def nodes_of(sequences: list[list[int]], edits: list[EditStep]) -> list[list[int]]:
    """[B][T]. Two positions have the same number if their tokens and edits so far are the same."""
    marks: list[list[list[int]]] = [[[token] for token in ids] for ids in sequences]
    known: dict[str | tuple[int, ...], int] = {}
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


def marks_of(ids: list[int], edits: list[EditStep]) -> list[tuple[int | str, ...]]:
    """Each position's token, and the edits that act there. They can be compared between texts."""
    marks: list[tuple[int | str, ...]] = [(token,) for token in ids]
    for edit in edits:
        # A range such as "3:" grows with the text. Only a position's place within it matters.
        anywhere = edit.copy()
        anywhere["positions"] = []
        meaning = _meaning(anywhere)
        places = {position: place for place, position in enumerate(edit["positions"])}
        for position in edited_positions(edit, 0, len(ids)):
            marks[position] += (meaning, places.get(position, -1))
    return marks


def _meaning(edit: EditStep) -> str:
    """Without what the engine finds from the rest, or from the sequence itself."""
    given = {
        name: item for name, item in edit.items() if name not in ("sequence", "coordinates", "last")
    }
    if edit["kind"] != "add":
        given.pop("value", None)
    if edit["kind"] == "set" and edit["source"] and edit["source"]["key"]:
        given["source"] = edit["source"]["key"]
    items = (item for _, item in sorted(given.items()))
    return repr([_numbers(item) if isinstance(item, torch.Tensor) else item for item in items])


def _numbers(tensor: torch.Tensor) -> object:
    return (tensor.nonzero() if tensor.dtype == torch.bool else tensor).tolist()
