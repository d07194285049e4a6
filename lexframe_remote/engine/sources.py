"""Edits whose values come from other passes: a source's, a mean's, or the prompt's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from .attended import attended
from .calls import call
from .checks.compare import NO_WEIGHTS
from .forward import Truth, edited_positions, wanted_pass
from .network import Network
from .rows import Rows, spans
from .scheduling import row_bytes
from .sharing import shared_pass

if TYPE_CHECKING:
    from .types import EditStep, Pass, Past, Work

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
    network: Network,
    sequences: list[list[int]],
    states: Iterable[int],
    edits: list[EditStep],
    functions: list[Any],
    pasts: tuple[Past, Past] | None = None,
) -> Work[Truth]:
    """A swap needs the unedited pass first, and an unreading one with the edits below it.

    One sequence may go on from ``pasts``: of the unedited pass, and of the edited one.
    """
    if swaps := [edit for edit in edits if edit.get("swaps")]:
        wanted = wanted_pass(sequences, [edit["layer"] for edit in swaps])
        plain = yield from _run(network, wanted, pasts and pasts[0])
        for edit in swaps:
            x = plain.states[edit["layer"]][edit["sequence"]].float()
            earlier = [edit["coordinates"]] if plain.offset else []
            edit["coordinates"] = torch.cat([*earlier, (x @ edit["dual"].to(x)).flip(-1)])
    for layer in sorted({edit["layer"] for edit in edits if edit["kind"] == "unread"}):
        below = [edit for edit in edits if edit["layer"] < layer]
        wanted = wanted_pass(sequences, range(layer + 1), edits=below, functions=functions)
        before = yield from shared_pass(network, wanted)
        unreads = [edit for edit in edits if edit["layer"] == layer and edit["kind"] == "unread"]
        yield from _find_unread(network, before, layer, unreads)
    wanted = wanted_pass(sequences, states, edits=edits, functions=functions)
    return (yield from _run(network, wanted, pasts and pasts[1]))


def _run(network: Network, wanted: Pass, past: Past | None) -> Work[Truth]:
    if past is None:
        return (yield from shared_pass(network, wanted))
    # The pass makes the logits of one token in any case.
    is_one_token = len(wanted["sequences"][0]) == past["length"] + 1
    truth: Truth = yield {**wanted, "past": past, "logits": is_one_token}
    return truth


def _find_unread(network: Network, truth: Truth, layer: int, edits: list[EditStep]) -> Work[None]:
    """Give each edit its "value" [T, d]. What several name is taken out by the first alone."""
    shape, device = network.shape(layer), network.devices[layer]
    projection, taken = network.layer(layer, shape["projection"]), set()
    for edit in edits:
        b, length = edit["sequence"], len(truth.sequences[edit["sequence"]])
        readers = sorted(edited_positions(edit, 0, length))
        links = [(b, t, s) for t in readers for s in sorted(edit["read_at"]) if s <= t]
        heads = range(shape["heads"]) if edit["heads"] is None else edit["heads"]
        edit["value"] = torch.zeros(length, network.width, device=device)
        for at in spans(len(links), network.limits["stream_bytes"] // row_bytes(network)):
            found = (yield from attended(network, truth, [layer], links[at])).get(layer)
            if found is None or found[0].isnan().any():
                raise RuntimeError(f"{NO_WEIGHTS} layer {layer} shows no attention weights here")
            is_new = [
                [h in heads and (link, h) not in taken for h in range(shape["heads"])]
                for link in links[at]
            ]
            taken |= {(link, h) for link in links[at] for h in heads}
            chosen = torch.tensor(is_new, device=device)
            reader = torch.tensor([link[1] for link in links[at]], device=device)
            rows, slots = reader.unique(return_inverse=True)
            weight, mixed = (
                part.new_zeros(len(rows), *part.shape[1:]).index_add(0, slots, part)
                for part in (found[0] * chosen, (found[1] * chosen[..., None]).flatten(1))
            )
            projected = call(
                projection, torch.cat([mixed, 0 * mixed[:1]]).to(network.dtype)
            ).float()
            edit["value"][rows] += (
                projected[:-1] - (1 - weight.mean(1, keepdim=True)) * projected[-1]
            )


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
