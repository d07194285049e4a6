"""The model's own forward pass: read what a program wants of it, and apply the edits.

Reads follow the order of the forward pass, as nnsight requires.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..calls import first, with_first
from ..finite import require_finite
from ..network import Network
from ..rows import Rows, whole_rows
from ..writes import attention_write, head_writes
from .activations import Activations
from .edits import LayerEdits, by_layer
from .site import Site

if TYPE_CHECKING:
    from ..types import EditFunction, Envoy, Pass
    from .steps import EditStep, UnitPart, WritePart


def wanted_pass(
    sequences: list[list[int]],
    states: Iterable[int],
    writes: Iterable[int] = (),
    heads: Iterable[int] = (),
    edits: Iterable[EditStep] = (),
    functions: Iterable[EditFunction] = (),
    mixers: Iterable[int] = (),
    neurons: Iterable[int] = (),
) -> Pass:
    """Ask for the states, writes and so on of these layers, and for the last state."""
    return {
        "sequences": sequences,
        "observed": True,
        "states": set(states),
        "writes": set(writes) | set(heads),
        "heads": set(heads),
        "mixers": set(mixers),
        "neurons": set(neurons),
        "edits": list(edits),
        "functions": list(functions),
        "logits": bool(functions),
        "past": None,
        "resumed": None,
    }


def steered_pass(sequences: list[list[int]], logits: bool = False) -> Pass:
    """Ask for a pass whose modules the program reads and sets itself, in their order."""
    return {**wanted_pass(sequences, []), "observed": False, "logits": logits}


class Observer:
    """Goes along with one pass, and reads and sets each write as its module makes it."""

    def __init__(self, network: Network, wanted: Pass) -> None:
        self.network, self.wanted = network, wanted
        sequences, past = wanted["sequences"], wanted["past"]
        is_edited = bool(wanted["edits"] or wanted["functions"])
        self.found = Activations(sequences, is_edited, past["length"] if past else 0)
        self.lengths = list(map(len, sequences))
        self.rows = Rows([list(range(self.found.offset, max(self.lengths)))] * len(sequences))
        self.steps, resumed = by_layer(wanted["edits"]), wanted["resumed"]
        self.joining = resumed["joining"] if resumed else {}
        self.first = min(self.joining, default=0)
        self.last = resumed["until"] if resumed else network.depth
        self.vehicles = resumed["vehicles"] if resumed else len(sequences)
        places = (step["place"] for step in wanted["edits"])
        edited = {place["layer"] for place in places if place["part"] in ("attention", "mlp")}
        self.written = wanted["writes"] | wanted["mixers"] | edited
        self.by_remainder = {layer for layer in self.written if not self.sees_mlp(layer)}
        before = {layer - 1 for layer in self.by_remainder}
        self.read = {*wanted["states"], *self.by_remainder, *before, *self.joining, self.last}

    def run(self) -> Activations:
        network, size = self.network, (self.vehicles, self.rows.length)
        network.skip(range(1, self.first + 1), *size)
        for layer in range(self.first, self.last + 1):
            edits = LayerEdits(self.steps.get(layer, []), self.rows, self.lengths)
            unseen = self._through(layer, edits) if layer > self.first else 0
            if edits.has("state") or layer in self.read or isinstance(unseen, torch.Tensor):
                self._after(layer, edits, unseen)
            if self.joining:
                self._forget(layer)
        network.skip(range(self.last + 1, network.depth + 1), *size)
        self._finish()
        return self.found

    def sees_mlp(self, layer: int) -> bool:
        """Without a module that makes the MLP's write, it is what remains of the layer's change."""
        return self.network.shape(layer)["mlp_writer"] is not None

    def attention(self, layer: int, edits: LayerEdits) -> torch.Tensor | int:
        """While the mixer runs. Returns what the layer's output must lose, which it did not see."""
        network, found, shape = self.network, self.found, self.network.shape(layer)
        bare = network.layer(layer, shape["mixer_output"])
        if shape["heads"] and (
            layer in self.wanted["heads"] or edits.heads() or edits.has("heads")
        ):
            found.mixed[layer] = self.units(layer, "heads", shape["projection"], edits)
        if layer not in self.written:
            return 0
        if layer in found.mixed or layer in self.wanted["mixers"] or edits.unreads:
            found.attention[layer] = first(bare.output).clone()
        writer = network.layer(layer, shape["post_norm"]) if shape["post_norm"] else bare
        return self._at_writer(layer, "attention", writer, edits)

    def units(
        self, layer: int, part: UnitPart, path: str | None, edits: LayerEdits
    ) -> torch.Tensor:
        """A projection's input, [B, T, ...], after its edits."""
        projection = self.network.layer(layer, path)
        inputs = projection.input
        if edits.has(part):
            inputs = edits.units(part, inputs.flatten(0, -2)).view_as(inputs)
            projection.input = inputs
        return inputs.reshape(-1, self.rows.most, inputs.shape[-1])

    def redone(
        self, layer: int, x: torch.Tensor, edits: LayerEdits
    ) -> tuple[torch.Tensor, torch.Tensor | int]:
        """For an observer that edits attention only once the layer has run."""
        return x, 0

    def edited_write(
        self, layer: int, part: WritePart, write: torch.Tensor, edits: LayerEdits
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As ``LayerEdits.write``, of [B, T, d]."""
        network, found, shares = self.network, self.found, {}
        if part == "attention" and (heads := edits.heads()):
            mixed, a = found.mixed[layer].flatten(0, 1), found.attention[layer].flatten(0, 1)
            by_head = write.new_zeros(len(heads), *a.shape)
            if at := edits.rows_with_set_heads():
                by_head[:, at] = head_writes(network, layer, mixed[at], a[at], heads).to(write)
            shares = dict(zip(heads, by_head, strict=True))
        seen, kept = edits.write(
            part,
            write.flatten(0, 1),
            shares,
            lambda steps: attention_write(
                network, layer, edits.without(found.attention[layer].flatten(0, 1), steps)
            ),
        )
        found.writes[part][layer] = kept.view_as(write)
        if part == "attention":
            found.seen[layer] = seen.view_as(write)
        return seen.view_as(write), kept.view_as(write)

    def _through(self, layer: int, edits: LayerEdits) -> torch.Tensor | int:
        network, shape = self.network, self.network.shape(layer)
        if edits.has("scores"):
            network.route.hide(layer, edits)
        unseen = self.attention(layer, edits) if shape["mixer"] else 0
        if shape["neurons"] and (layer in self.wanted["neurons"] or edits.has("neurons")):
            path = shape["neurons"]["projection"]
            self.found.neurons[layer] = self.units(layer, "neurons", path, edits)
        if layer in self.written - self.by_remainder:
            writer = network.layer(layer, shape["mlp_writer"])
            unseen = unseen + self._at_writer(layer, "mlp", writer, edits)
        return unseen

    def _at_writer(
        self, layer: int, part: WritePart, writer: Envoy, edits: LayerEdits
    ) -> torch.Tensor | int:
        gain = self.network.shape(layer)["gain"] if part == "attention" else 1.0
        output = writer.output
        self.found.writes[part][layer] = write = first(output) * gain
        self.network.devices[layer] = write.device
        if not edits.of_write(part):
            return 0
        seen, kept = self.edited_write(layer, part, write, edits)
        writer.output = with_first(output, seen / gain)
        return 0 if all(step["propagate"] for step in edits.of_write(part)) else seen - kept

    def _after(self, layer: int, edits: LayerEdits, unseen: torch.Tensor | int) -> None:
        network, site = self.network, Site(self.network, layer)
        x, joining = site.x, self.joining.get(layer)
        if joining is not None and layer == self.first:
            x = joining[:0]  # the layers so far were skipped
        else:
            network.dtype, network.devices[layer] = x.dtype, x.device
        if layer in self.by_remainder:
            x, by_attention = self.redone(layer, x, edits)
            unseen = unseen + by_attention + self._remainder(layer, x, edits)
        if edits.steps or joining is not None:
            x = x - unseen if joining is None else torch.cat([x - unseen, joining.to(x)])
            x = edits.state(x.flatten(0, 1)).view_as(x)
            site.set(x)
        # A user's function, or a layer that we do not know, may go on to change it in place.
        may_change = self.wanted["functions"] or network.route.runs_whole_layers
        self.found.states[layer] = x.clone() if may_change else x
        keys = network.shape(layer + 1)["token_inputs"] if layer < network.depth else []
        self.found.token_inputs[layer + 1] = {key: site.arguments[key] for key in keys}

    def _remainder(self, layer: int, x: torch.Tensor, edits: LayerEdits) -> torch.Tensor | int:
        found, shape = self.found, self.network.shape(layer)
        if shape["mixer"] is None:
            found.writes["attention"][layer] = torch.zeros_like(x)
        before = shape["keep"] * found.states[layer - 1].to(x.device).float()
        write = (x - before - found.seen_attention(layer).to(x.device)).to(x.dtype)
        found.writes["mlp"][layer] = write
        return (
            write - self.edited_write(layer, "mlp", write, edits)[1] if edits.of_write("mlp") else 0
        )

    def _forget(self, layer: int) -> None:
        """A large batch of variants keeps only what was asked for."""
        found = self.found
        if layer - 1 not in self.wanted["states"]:
            found.states.pop(layer - 1, None)
        if layer not in self.wanted["writes"]:
            made = (found.mixed, found.attention, found.seen, found.neurons)
            for by_number in (*found.writes.values(), *made):
                by_number.pop(layer, None)

    def _finish(self) -> None:
        network, found, past = self.network, self.found, self.wanted["past"]
        if self.wanted["logits"] or past is not None:
            output = network.model.output
            found.logits = output.logits if self.wanted["logits"] else None
            if past is not None:
                past["cache"], past["length"] = output[network.cache_name], self.lengths[0]
        unpadded = whole_rows([length - found.offset for length in self.lengths])
        require_finite(unpadded.take(found.states[self.last]), network.dtype)
