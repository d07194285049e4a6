"""The model's own forward pass: read what a program wants of it, and apply the edits.

A program asks for a pass with ``wanted_pass``. Reads follow the order of the forward pass, as
nnsight requires. An edit is a dict of "kind" ("write", "state" or "add"), "layer", "sequence",
"positions", "onward" (every position from there on), and "value"; a write also has "part",
"head" and "propagate". The client puts edits in the order in which they apply.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import torch

from .finite import require_finite
from .network import Network
from .rows import Rows, whole_rows


class Truth:
    """What one pass gave. Tensors are [B, T, ...], by layer."""

    def __init__(self, sequences: list[list[int]], is_edited: bool) -> None:
        self.sequences = sequences
        self.is_edited = is_edited
        self.states: dict[int, torch.Tensor] = {}
        self.writes: dict[str, dict[int, torch.Tensor]] = {"attention": {}, "mlp": {}}
        self.mixed: dict[int, torch.Tensor] = {}  # the output projection's input
        self.attention: dict[int, torch.Tensor] = {}  # and its output
        self.logits: torch.Tensor | None = None  # only where a user's function may change them

    def head_writes(self, network: Network, layer: int, rows: Rows, heads: list[int]) -> Any:
        """[heads, N, d]"""
        mixed, a = rows.take(self.mixed[layer]), rows.take(self.attention[layer])
        return network.block(layer, 1).head_writes(mixed, a, heads)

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
    edits: Iterable[dict[str, Any]] = (),
    functions: Iterable[Any] = (),
) -> dict[str, Any]:
    """Ask for the states, writes and heads of these layers. The last state always comes."""
    return {
        "sequences": sequences,
        "states": set(states),
        "writes": set(writes) | set(heads),
        "heads": set(heads),
        "edits": list(edits),
        "functions": list(functions),
        "logits": bool(functions),
    }


def observe(network: Network, wanted: dict[str, Any]) -> Truth:
    truth = Truth(wanted["sequences"], bool(wanted["edits"] or wanted["functions"]))
    for layer in range(network.depth + 1):
        edits = [edit for edit in wanted["edits"] if edit["layer"] == layer]
        write_edits = [edit for edit in edits if edit["kind"] == "write"]
        removed = None
        if write_edits or layer in wanted["writes"]:
            removed = _observe_writes(network, truth, layer, write_edits, layer in wanted["heads"])
        if edits or layer in wanted["states"] or layer == network.depth:
            reader = network.reader_of(layer)
            x = reader.input
            network.dtype, network.devices[layer] = x.dtype, x.device
            if edits:
                x = _edit_state(truth, x, removed, edits)
                reader.input = x
            # A user's function may go on to change the same tensor in place.
            truth.states[layer] = x.clone() if wanted["functions"] else x
    if wanted["logits"]:
        truth.logits = network.model.output.logits
    unpadded = whole_rows([len(ids) for ids in truth.sequences])
    require_finite(unpadded.take(truth.states[network.depth]), network.dtype)
    return truth


def with_sources(network: Network, edits: list[dict[str, Any]]) -> Generator[Any, Truth, Any]:
    """Run the source prompts of the patches, and give each patch its "value"."""
    edits = [dict(edit) for edit in edits]
    patches = [edit for edit in edits if "source" in edit]
    for source in sorted({tuple(edit["source"]) for edit in patches}):
        own = [edit for edit in patches if tuple(edit["source"]) == source]
        writes = [edit for edit in own if edit["kind"] == "write"]
        truth = yield wanted_pass(
            [list(source)],
            states=[edit["layer"] for edit in own],
            writes=[edit["layer"] for edit in writes],
            heads=[edit["layer"] for edit in writes if edit["head"] is not None],
        )
        for edit in own:
            rows, layer = Rows([edit["source_positions"]]), edit["layer"]
            if edit["kind"] == "state":
                edit["value"] = rows.take(truth.states[layer])
            elif edit["head"] is None:
                edit["value"] = rows.take(truth.writes[edit["part"]][layer])
            else:
                edit["value"] = truth.head_writes(network, layer, rows, [edit["head"]])[0]
    return edits


def _target(truth: Truth, edit: dict[str, Any], like: torch.Tensor) -> tuple[Any, Any]:
    """The index of an edit's rows in [B, T, d], and the value for them."""
    length = len(truth.sequences[edit["sequence"]])
    onward = [] if edit["onward"] is None else list(range(edit["onward"], length))
    kept = [i for i, position in enumerate(edit["positions"]) if position < length]
    value = torch.as_tensor(edit["value"]).to(like)
    if value.dim() == 2 and len(value) > 1:
        value = value[kept]
    return (edit["sequence"], [edit["positions"][i] for i in kept] + onward), value


def _edit_state(
    truth: Truth, x: torch.Tensor, removed: torch.Tensor | None, edits: list[dict[str, Any]]
) -> torch.Tensor:
    x = x.clone() if removed is None else x - removed.to(x)
    for edit in edits:
        index, value = _target(truth, edit, x)
        if edit["kind"] == "state":
            x[index] = value
        elif edit["kind"] == "add":
            x[index] += value
    return x


def _observe_writes(
    network: Network, truth: Truth, layer: int, edits: list[dict[str, Any]], heads: bool
) -> torch.Tensor | None:
    """Read and edit a layer's two writes. Returns what to subtract from the layer's output."""
    paths = network.architecture["parts"]
    projection = network.layer_module(layer, paths["output"])
    if heads or any(edit["head"] is not None for edit in edits):
        truth.mixed[layer] = projection.input
        if "attention_post_norm" in paths:
            truth.attention[layer] = projection.output

    removed = None
    for part, bare in (("attention", "output"), ("mlp", "mlp")):
        writer = network.layer_module(layer, paths.get(part + "_post_norm", paths[bare]))
        write = writer.output
        network.devices[layer] = write.device
        if part == "attention":
            truth.attention.setdefault(layer, write)
        own = [edit for edit in edits if edit["part"] == part]
        if own:
            seen, kept = _edit_write(network, truth, layer, write, own)
            writer.output = write = seen
            removed = seen - kept if removed is None else removed + seen - kept
        truth.writes[part][layer] = write
    return removed


def _edit_write(
    network: Network, truth: Truth, layer: int, write: torch.Tensor, edits: list[dict[str, Any]]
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
        for edit in edits:
            if edit["propagate"] or not propagated_only:
                index, value = _target(truth, edit, write)
                if edit["head"] is None:
                    version[index] = value
                else:
                    version[index] += value - current[edit["head"]][index]
                    current[edit["head"]][index] = value
        versions.append(version)
    return versions[0], versions[1]
