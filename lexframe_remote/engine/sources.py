"""Edits whose values come from other passes: a source's, a mean's, or the unedited one's."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from .forward import Truth, wanted_pass
from .network import Network
from .rows import Rows, spans

if TYPE_CHECKING:
    from .types import EditStep, Work

TOKENS_IN_A_PASS = 1024


def with_sources(network: Network, edits: list[EditStep]) -> Work[list[EditStep]]:
    """Give each patch its "value": the mean over its sources, of which most have one."""
    edits = [edit.copy() for edit in edits]
    by_sources: dict[Any, list[EditStep]] = {}
    for edit in edits:
        if "sources" in edit:
            by_sources.setdefault(tuple(map(tuple, edit["sources"])), []).append(edit)
    for sources, served in by_sources.items():
        writes = [edit for edit in served if edit["kind"] == "write"]
        distinct = {_place_of(edit): edit for edit in served}
        sums: dict[str, Any] = dict.fromkeys(distinct, 0)
        for at in spans(len(sources), TOKENS_IN_A_PASS // max(map(len, sources))):
            truth = yield wanted_pass(
                [list(ids) for ids in sources[at]],
                states=[edit["layer"] for edit in served],
                writes=[edit["layer"] for edit in writes],
                heads=[edit["layer"] for edit in writes if edit["head"] is not None],
            )
            for place, edit in distinct.items():
                rows = Rows(edit["source_positions"][at])
                values = _values(network, truth, edit, rows).float()
                sums[place] += (
                    values.sum(0) if edit.get("pooled") else rows.pad(values[None])[0].sum(0)
                )
        for edit in served:
            count = sum(map(len, edit["source_positions"])) if edit.get("pooled") else len(sources)
            edit["value"] = sums[_place_of(edit)] / count
    return edits


def edited_pass(
    sequences: list[list[int]],
    states: Iterable[int],
    edits: list[EditStep],
    functions: list[Any],
) -> Work[Truth]:
    """A swap holds its coordinates at the unedited pass's, swapped, so that pass runs first."""
    if swaps := [edit for edit in edits if edit.get("swaps")]:
        plain = yield wanted_pass(sequences, [edit["layer"] for edit in swaps])
        for edit in swaps:
            x = plain.states[edit["layer"]][edit["sequence"]].float()
            edit["coordinates"] = (x @ edit["dual"].to(x)).flip(-1)
    truth: Truth = yield wanted_pass(sequences, states, edits=edits, functions=functions)
    return truth


def _place_of(edit: EditStep) -> str:
    return repr(
        [edit.get(key) for key in ("kind", "layer", "part", "head", "source_positions", "pooled")]
    )


def _values(network: Network, truth: Truth, edit: EditStep, rows: Rows) -> torch.Tensor:
    if edit["kind"] == "state":
        return rows.take(truth.states[edit["layer"]])
    if edit["head"] is None:
        return rows.take(truth.writes[edit["part"]][edit["layer"]])
    return truth.head_writes(network, edit["layer"], rows, [edit["head"]])[0]
