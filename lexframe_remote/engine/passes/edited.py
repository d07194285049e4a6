"""An edited pass, after the other passes from which its edits take their values."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..calls import call
from ..checks.compare import NO_WEIGHTS
from ..network import Network
from ..rows import Rows, spans
from ..writes import at_place
from .activations import Activations
from .edits import by_layer, edited_positions
from .observing import wanted_pass
from .sharing import shared_pass

if TYPE_CHECKING:
    from ..types import EditFunction, Pass, Past, Work
    from .steps import EditStep, SetStep, Source, UnreadStep

TOKENS_IN_A_PASS = 1024


def with_sources(network: Network, edits: list[EditStep]) -> Work[list[EditStep]]:
    """Give each patch its "value": the mean over its source prompts, of which most have one."""
    edits = [edit.copy() for edit in edits]
    by_prompts: dict[tuple[tuple[int, ...], ...], list[tuple[SetStep, Source]]] = {}
    for edit in edits:
        if edit["kind"] != "set" or (source := edit["source"]) is None:
            continue
        name = _name_of_value(edit, source)
        if name in network.earlier_means:
            network.means[name] = network.earlier_means[name]
        if name in network.means:
            edit["value"] = network.means[name]
        else:
            by_prompts.setdefault(tuple(map(tuple, source["ids"])), []).append((edit, source))
    for served in by_prompts.values():
        yield from _take_values(network, served)
    return edits


def edited_pass(
    network: Network,
    sequences: list[list[int]],
    states: Iterable[int],
    edits: list[EditStep],
    functions: list[EditFunction],
    pasts: tuple[Past, Past] | None = None,
) -> Work[Activations]:
    """A swap needs the unedited pass first, and an unreading one with the edits below it.

    The sequences may go on from ``pasts``: of the unedited pass, and of the edited one.
    """
    wanted = wanted_pass(sequences, states, edits=edits, functions=functions)
    return _with_found_values(network, wanted, pasts)


def studied_pass(network: Network, wanted: Pass, edits: list[EditStep]) -> Work[Activations]:
    """A pass of the edited model, whose edits then act on whatever is carried through it."""
    edits = yield from with_sources(network, edits)
    activations = yield from _with_found_values(network, {**wanted, "edits": edits}, None)
    activations.lasting = by_layer(edits)
    return activations


def _with_found_values(
    network: Network, last: Pass, pasts: tuple[Past, Past] | None
) -> Work[Activations]:
    sequences, edits, functions = last["sequences"], last["edits"], last["functions"]
    if swaps := [edit for edit in edits if edit["kind"] == "project" and edit["swaps"]]:
        wanted = wanted_pass(sequences, [edit["place"]["layer"] for edit in swaps])
        plain = yield from _run(network, wanted, pasts[0] if pasts else None)
        for swap in swaps:
            x = plain.states[swap["place"]["layer"]][swap["sequence"]].float()
            earlier = [swap["coordinates"]] if plain.offset else []
            swap["coordinates"] = torch.cat([*earlier, (x @ swap["dual"].to(x)).flip(-1)])
    unreads = [edit for edit in edits if edit["kind"] == "unread"]
    for layer in sorted({edit["place"]["layer"] for edit in unreads}):
        below = [edit for edit in edits if edit["place"]["layer"] < layer]
        wanted = wanted_pass(sequences, range(layer + 1), edits=below, functions=functions)
        before = yield from shared_pass(network, wanted)
        yield from _find_unread(
            network, before, layer, [e for e in unreads if e["place"]["layer"] == layer]
        )
    return (yield from _run(network, last, pasts[1] if pasts else None))


def _run(network: Network, wanted: Pass, past: Past | None) -> Work[Activations]:
    if past is None:
        return (yield from shared_pass(network, wanted))
    # The pass makes the logits of one token in any case.
    is_one_token = len(wanted["sequences"][0]) == past["length"] + 1
    return (yield {**wanted, "past": past, "logits": is_one_token})


def _take_values(network: Network, served: list[tuple[SetStep, Source]]) -> Work[None]:
    """For edits that have the same source prompts."""
    prompts, places = served[0][1]["ids"], [edit["place"] for edit, _ in served]
    distinct = {_name_of_value(edit, source): (edit["place"], source) for edit, source in served}
    sums: dict[str, torch.Tensor] = {}
    for at in spans(len(prompts), TOKENS_IN_A_PASS // max(map(len, prompts))):
        activations = yield wanted_pass(
            prompts[at],
            states=[place["layer"] for place in places],
            writes=[each["layer"] for each in places if each["part"] in ("attention", "mlp")],
            heads=[e["layer"] for e in places if e["head"] is not None or e["part"] == "heads"],
            neurons=[each["layer"] for each in places if each["part"] == "neurons"],
        )
        for name, (place, source) in distinct.items():
            rows = Rows(source["positions"][at])
            values = at_place(network, activations, place, rows).float()
            total = values.sum(0) if source["pooled"] else rows.pad(values[None])[0].sum(0)
            sums[name] = total + sums.get(name, 0)
    for name, (_, source) in distinct.items():
        sums[name] /= sum(map(len, source["positions"])) if source["pooled"] else len(prompts)
        if source["key"]:
            network.means[name] = sums[name]
    for edit, source in served:
        edit["value"] = sums[_name_of_value(edit, source)]


def _name_of_value(edit: SetStep, source: Source) -> str:
    return repr([edit["place"], source["key"] or source["positions"]])


def _find_unread(
    network: Network, activations: Activations, layer: int, edits: list[UnreadStep]
) -> Work[None]:
    """Give each edit its "value" [T, d]. What several name is taken out by the first alone."""
    shape = network.shape(layer)
    for index, edit in enumerate(edits):
        length = len(activations.sequences[edit["sequence"]])
        edit["value"] = torch.zeros(length, network.width, device=network.devices[layer])
        earlier = [each for each in edits[:index] if each["sequence"] == edit["sequence"]]
        alike: dict[tuple[int, ...], list[int]] = {}
        for head in _heads_of(edit, shape["heads"]):
            takers = (
                i for i, each in enumerate(earlier) if head in _heads_of(each, shape["heads"])
            )
            alike.setdefault(tuple(takers), []).append(head)
        for takers_before, heads in alike.items():
            links = _links_of(edit, length)
            for taker in takers_before:
                links &= ~_links_of(earlier[taker], length)
            if len(readers := links.any(1).nonzero()[:, 0]):
                read = _read_by(network, activations, edit, heads, readers, links[readers])
                edit["value"][readers] += yield from read


def _read_by(
    network: Network,
    activations: Activations,
    edit: UnreadStep,
    heads: list[int],
    readers: torch.Tensor,
    chosen: torch.Tensor,
) -> Work[torch.Tensor]:
    """What these heads read at the chosen sources, through the projection: [reader, d]."""
    layer = edit["place"]["layer"]
    found = yield from network.route.read_from(
        activations, layer, edit["sequence"], readers, chosen
    )
    if found is None or found[0][:, heads].isnan().any():
        raise RuntimeError(f"{NO_WEIGHTS} layer {layer} shows no attention weights here")
    weights, mixed = map(torch.zeros_like, found)
    weights[:, heads], mixed[:, heads] = found[0][:, heads], found[1][:, heads]
    with_zero = torch.nn.functional.pad(mixed.flatten(1), (0, 0, 0, 1)).to(network.dtype)
    projected = call(network.layer(layer, network.shape(layer)["projection"]), with_zero).float()
    kept_bias = (1 - weights.mean(1, keepdim=True)) * projected[-1]
    return projected[:-1] - kept_bias


def _heads_of(edit: UnreadStep, count: int) -> list[int]:
    return list(range(count)) if edit["heads"] is None else edit["heads"]


def _links_of(edit: UnreadStep, length: int) -> torch.Tensor:
    """[reader, source]: whether the edit takes out what that position reads at this one."""
    is_reader, is_source = torch.zeros(2, length, dtype=torch.bool, device="cpu")
    is_reader[edited_positions(edit, 0, length)] = True
    is_source[[source for source in edit["read_at"] if source < length]] = True
    return (is_reader[:, None] & is_source).tril()
