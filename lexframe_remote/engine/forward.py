"""The model's own forward pass: read what a program wants of it, and apply the edits.

Reads follow the order of the forward pass, as nnsight requires. The client puts edits in the order
in which they apply.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from .calls import call, first, with_first
from .finite import require_finite
from .layers.opened import open_block
from .network import Network
from .rows import Rows, whole_rows
from .site import Site
from .writes import head_writes

if TYPE_CHECKING:
    from .types import EditStep, Pass


class Truth:
    """What one pass gave. Tensors are [B, T, ...], by layer, from position ``offset`` on."""

    def __init__(self, sequences: list[list[int]], is_edited: bool, offset: int = 0) -> None:
        self.sequences = sequences
        self.is_edited, self.offset = is_edited, offset
        self.nodes: list[list[int]] = []  # see ``sharing``
        self.states: dict[int, torch.Tensor] = {}
        self.writes: dict[str, dict[int, torch.Tensor]] = {"attention": {}, "mlp": {}}
        self.mixed: dict[int, torch.Tensor] = {}  # the output projection's input
        self.attention: dict[int, torch.Tensor] = {}  # and its output
        self.token_inputs: dict[int, dict[Any, torch.Tensor]] = {}
        self.logits: Any = None  # only where a user's function may change them

    def tables(self) -> list[dict[Any, torch.Tensor]]:
        by_layer = [self.states, self.mixed, self.attention]
        return [*by_layer, *self.writes.values(), *self.token_inputs.values()]

    def head_writes(self, network: Network, layer: int, rows: Rows, heads: list[int]) -> Any:
        """[heads, N, d], with zeros for a head that this layer does not have."""
        if not network.shape(layer)["heads"]:
            return torch.zeros_like(rows.take(self.writes["attention"][layer])).repeat(
                len(heads), 1, 1
            )
        mixed, a = rows.take(self.mixed[layer]), rows.take(self.attention[layer])
        return head_writes(network, layer, mixed, a, heads)

    def output(self, network: Network, rows: Rows, at: slice = slice(None)) -> torch.Tensor:
        """The model's log-probabilities at some of the rows."""
        if self.logits is None:
            final = rows.take(self.states[network.depth])[at]
            logits = network.capped(network.logits(final))
        else:
            sequence, position = (
                rows.index(name, self.logits)[at] for name in ("sequence", "position")
            )
            logits = self.logits[sequence, position].to(network.devices[network.depth]).float()
        require_finite(logits.amax(-1), network.dtype)  # a user's function may mask with -inf
        return logits.log_softmax(-1)


def wanted_pass(
    sequences: list[list[int]],
    states: Iterable[int],
    writes: Iterable[int] = (),
    heads: Iterable[int] = (),
    edits: Iterable[EditStep] = (),
    functions: Iterable[Any] = (),
    mixers: Iterable[int] = (),
) -> Pass:
    """Ask for the states, writes, heads and mixers' outputs of these layers, and the last state."""
    return {
        "sequences": sequences,
        "observed": True,
        "states": set(states),
        "writes": set(writes) | set(heads),
        "heads": set(heads),
        "mixers": set(mixers),
        "edits": list(edits),
        "functions": list(functions),
        "logits": bool(functions),
        "past": None,
    }


def steered_pass(sequences: list[list[int]], logits: bool = False) -> Pass:
    """Ask for a pass whose modules the program reads and sets itself, in their order."""
    return {**wanted_pass(sequences, []), "observed": False, "logits": logits}


def observe(network: Network, wanted: Pass) -> Truth:
    past, is_edited = wanted["past"], bool(wanted["edits"] or wanted["functions"])
    truth = Truth(wanted["sequences"], is_edited, past["length"] if past else 0)
    edited = {edit["layer"] for edit in wanted["edits"] if "part" in edit}
    written = wanted["writes"] | wanted["mixers"] | edited
    # NDIF 0.1.2 puts what a sandbox has read back on the first GPU. An input is then moved again by
    # its module, but a part's output would meet the stream on the wrong one.
    by_calls = (
        bool(written and network.architecture["opened"])
        and not wanted["functions"]
        and network.is_sandboxed()
    )
    # Without a module that makes the MLP's write, it is what remains of the layer's change.
    by_difference = {k for k in written if by_calls or not network.shape(k)["mlp_writer"]}
    read = (
        wanted["states"] | by_difference | {layer - 1 for layer in by_difference} | {network.depth}
    )
    # A user's function, or a layer that we do not know, may go on to change a tensor in place.
    may_change = bool(wanted["functions"]) or network.architecture["opened"] is None
    for layer in range(network.depth + 1):
        edits = [edit for edit in wanted["edits"] if edit["layer"] == layer]
        removed: Any = 0
        if layer in written and by_calls:
            truth.mixed[layer] = network.layer(layer, network.shape(layer)["projection"]).input
        elif layer in written:
            removed = _observe_attention(network, truth, layer, edits, wanted)
            if layer not in by_difference:
                writer = network.layer(layer, network.shape(layer)["mlp_writer"])
                removed = removed + _observe_write(network, truth, layer, "mlp", writer, edits)
        if edits or layer in read:
            site = Site(network, layer)
            x = site.x
            network.dtype, network.devices[layer] = x.dtype, x.device
            if layer in written and by_calls:
                x, removed = _attention_by_calls(network, truth, layer, x, edits)
            if layer in by_difference:
                removed = removed + _observe_remainder(network, truth, layer, x, edits)
            if edits:
                x = _edit_state(truth, x - removed, edits)
                site.set(x)
            truth.states[layer] = x.clone() if may_change else x
            keys = network.shape(layer + 1)["token_inputs"] if layer < network.depth else []
            truth.token_inputs[layer + 1] = {key: site.arguments[key] for key in keys}
    if wanted["logits"] or past is not None:
        output = network.model.output
        truth.logits = output.logits if wanted["logits"] else None
        if past is not None:
            past["cache"] = output[network.cache_name]
            past["length"] = len(truth.sequences[0])
    unpadded = whole_rows([len(ids) - truth.offset for ids in truth.sequences])
    require_finite(unpadded.take(truth.states[network.depth]), network.dtype)
    return truth


def edited_positions(edit: EditStep, start: int, stop: int) -> list[int]:
    onward = () if edit["onward"] is None else range(max(edit["onward"], start), stop)
    return [t for t in (*edit["positions"], *onward) if start <= t < stop]


def _target(truth: Truth, edit: EditStep, like: torch.Tensor) -> tuple[Any, Any]:
    """The index of an edit's rows in [B, T, d], and the value for them."""
    positions = edited_positions(edit, truth.offset, len(truth.sequences[edit["sequence"]]))
    value = torch.as_tensor(edit.get("value", 0)).to(like)
    if value.dim() == 2 and len(value) > 1:
        value = value[list(map(edit["positions"].index, positions))]
    return (edit["sequence"], [position - truth.offset for position in positions]), value


def _edit_state(truth: Truth, x: torch.Tensor, edits: list[EditStep]) -> torch.Tensor:
    for edit in (each for each in edits if "part" not in each):
        index, value = _target(truth, edit, x)
        if edit["kind"] == "state":
            x[index] = value
        elif edit["kind"] == "add":
            x[index] += value
        elif edit["kind"] == "project":
            states = x[index].float()
            wanted = (
                edit["coordinates"][truth.offset :].to(states)[index[1]] if edit["swaps"] else 0
            )
            change = (wanted - states @ edit["dual"].to(states)) @ edit["basis"].to(states)
            x[index] = (states + change).to(x)
    return x


def _observe_attention(
    network: Network, truth: Truth, layer: int, edits: list[EditStep], wanted: Pass
) -> Any:
    """Read and edit the mixer's write. Returns what to subtract from the layer's output."""
    shape = network.shape(layer)
    if shape["mixer"] is None:
        truth.writes["attention"][layer] = torch.zeros_like(truth.states[layer - 1])
        return 0
    is_opened = network.architecture["opened"] is not None
    bare = network.layer(layer, shape["projection" if is_opened else "mixer"])
    has_heads = layer in wanted["heads"] or any(edit.get("head") is not None for edit in edits)
    if shape["heads"] and has_heads:
        mixed = network.layer(layer, shape["projection"]).input
        truth.mixed[layer] = mixed.reshape(len(truth.sequences), -1, mixed.shape[-1])
    if layer in truth.mixed or layer in wanted["mixers"] or _unreads(edits):
        truth.attention[layer] = first(bare.output).clone()
    writer = network.layer(layer, shape["post_norm"]) if shape["post_norm"] else bare
    return _observe_write(network, truth, layer, "attention", writer, edits)


def _attention_by_calls(
    network: Network, truth: Truth, layer: int, x: torch.Tensor, edits: list[EditStep]
) -> tuple[torch.Tensor, Any]:
    """The same after the layer has run, which is finished anew if its MLP is to see an edit."""
    block = open_block(network, layer, 1)
    truth.attention[layer] = block.apply("output", truth.mixed[layer].to(x.device))
    write = truth.writes["attention"][layer] = block.apply(
        "attention_post_norm", truth.attention[layer]
    )
    edits = [edit for edit in edits if edit.get("part") == "attention"]
    if not edits:
        return x, 0
    seen, kept = _edit_write(network, truth, layer, write, edits)
    truth.writes["attention"][layer] = seen
    if any(edit["propagate"] for edit in edits):
        x = block.finish_from_write(truth.states[layer - 1].to(x.device), seen)
    return x, seen - kept


def _observe_write(
    network: Network, truth: Truth, layer: int, part: str, writer: Any, edits: list[EditStep]
) -> Any:
    gain = network.shape(layer)["gain"] if part == "attention" else 1.0
    output = writer.output
    truth.writes[part][layer] = write = first(output) * gain
    network.devices[layer] = write.device
    edits = [edit for edit in edits if edit.get("part") == part]
    if not edits:
        return 0
    seen, kept = _edit_write(network, truth, layer, write, edits)
    truth.writes[part][layer], writer.output = seen, with_first(output, seen / gain)
    return seen - kept


def _observe_remainder(
    network: Network, truth: Truth, layer: int, x: torch.Tensor, edits: list[EditStep]
) -> Any:
    before = network.shape(layer)["keep"] * truth.states[layer - 1].to(x.device).float()
    write = (x - before - truth.writes["attention"][layer].to(x.device)).to(x.dtype)
    truth.writes["mlp"][layer] = write
    edits = [edit for edit in edits if edit.get("part") == "mlp"]
    return write - _edit_write(network, truth, layer, write, edits)[1] if edits else 0


def _edit_write(
    network: Network, truth: Truth, layer: int, write: torch.Tensor, edits: list[EditStep]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The write that the rest of the layer sees, and the one that stays in the stream.

    Edits assign, so two that overlap never remove a write twice.
    """
    heads = sorted({edit["head"] for edit in edits if edit["head"] is not None})
    shares = {}
    if heads:
        everywhere = Rows([list(range(write.shape[1]))] * len(write))
        stacked = everywhere.pad(truth.head_writes(network, layer, everywhere, heads))
        shares = dict(zip(heads, stacked.to(write), strict=True))

    versions = []
    for propagated_only in (True, False):
        version, current = write.clone(), {head: share.clone() for head, share in shares.items()}
        applied = [edit for edit in edits if edit["propagate"] or not propagated_only]
        if _unreads(applied):
            version = _write_without(network, truth, layer, _unreads(applied)).to(write)
        for edit in applied:
            if edit["kind"] == "write":
                index, value = _target(truth, edit, write)
                if edit["head"] is None:
                    version[index] = value
                else:
                    version[index] += value - current[edit["head"]][index]
                    current[edit["head"]][index] = value
        versions.append(version)
    return versions[0], versions[1]


def _unreads(edits: list[EditStep]) -> list[EditStep]:
    return [edit for edit in edits if edit["kind"] == "unread"]


def _write_without(
    network: Network, truth: Truth, layer: int, edits: list[EditStep]
) -> torch.Tensor:
    """The attention's write, once each edit's value [T, d] is out of the mixer's output."""
    shape, a = network.shape(layer), truth.attention[layer].clone()
    for edit in edits:
        value = edit["value"][truth.offset :][: a.shape[1]]
        a[edit["sequence"], : len(value)] -= value.to(a)
    return shape["gain"] * (
        call(network.layer(layer, shape["post_norm"]), a) if shape["post_norm"] else a
    )
