"""Go along with the model's own forward pass: record what is wanted, and apply the edits.

nnsight lets code wait for a module's input or output, and replace it. It must do so in the order of
the forward pass, which is the order of the methods here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..calls import first, length_of, tensors_in, with_first
from ..compare import cannot, is_unchanged
from ..edits.layer import EditedLayer, Heads
from ..edits.steps import WRITES
from ..finite import require_finite
from ..network import Network
from ..rows import Rows, whole_rows
from ..writer import Writer
from .site import Site

if TYPE_CHECKING:
    from ..protocols import Pass
    from ..types import Part


# A row of weights adds up to 1, or to less beside a sink. Half precision adds under this much.
WEIGHTS_ROUNDING = 0.02


class Observer:
    """One pass. It reads and sets each write as its module makes it.

    A write that the MLP is not to see is taken out of the layer's output. That difference, the
    write seen less the write kept, is called ``unseen``, and is 0 where there is none.
    """

    def __init__(self, network: Network, wanted: Pass) -> None:
        assert wanted["record"] is not None
        self.network = network
        self.wanted = wanted
        self.record = wanted["record"]
        self.functions = wanted["edits"].functions
        sequences = wanted["sequences"]
        offset = wanted["past"]["length"] if wanted["past"] else 0
        self.found = Activations(sequences, wanted["edits"], offset)
        self.found.doubtful = dict(wanted["doubtful"])
        self.rows = Rows([list(range(offset, max(map(len, sequences))))] * len(sequences))

        resumed = wanted["resumed"] or {
            "joining": {},
            "until": network.depth,
            "given": len(sequences),
        }
        self.joining = resumed["joining"]
        self.first_layer = min(self.joining, default=0)
        self.last_layer = resumed["until"]
        self.batch_size = resumed["given"]

        places = (step.at for step in wanted["edits"].steps)
        edited = {at["layer"] for at in places if at["part"] in ("weights", *WRITES)}
        self.with_writes = self.record.writes | self.record.mixers | edited
        # In these layers the MLP's write is what remains of the change from the state before.
        self.by_remainder = {layer for layer in self.with_writes if not self.sees_mlp(layer)}
        self.with_states = {*self.record.states, *self.joining, self.last_layer}
        self.with_states |= self.by_remainder | {layer - 1 for layer in self.by_remainder}

    def run(self) -> Activations:
        size = (self.batch_size, self.rows.length)
        self.network.skip(range(1, self.first_layer + 1), *size)
        for layer in range(self.first_layer, self.last_layer + 1):
            edits = self.found.edits_at(layer, self.rows)
            unseen = self._within_layer(layer, edits) if layer > self.first_layer else 0
            if edits.of("state") or layer in self.with_states or isinstance(unseen, torch.Tensor):
                self._after_layer(layer, edits, unseen)
            if self.joining:
                self._forget(layer)
        self.network.skip(range(self.last_layer + 1, self.network.depth + 1), *size)
        self._after_pass()
        return self.found

    def note_outputs(self) -> None:
        """Run before a user's functions, so that their change to a state is not the MLP's write."""
        for layer in sorted(self.by_remainder):
            if self.first_layer < layer <= self.last_layer:
                self.wanted["outputs"][layer] = first(self.network.layer(layer).output).clone()

    def sees_mlp(self, layer: int) -> bool:
        """Whether we know the module whose output is the MLP's write."""
        return self.network.shape(layer)["mlp_writer"] is not None

    def attention(
        self, layer: int, edits: EditedLayer, dropped: torch.Tensor | None
    ) -> torch.Tensor | int:
        """While the mixer runs: its heads, its output, and its write. Returns what is unseen."""
        network = self.network
        found = self.found
        shape = network.shape(layer)
        edits_heads = any(step.at["part"] != "scores" for step in edits.of_heads())
        if shape["heads"] and (edits_heads or layer in self.record.heads):
            found.mixed[layer] = self.units(layer, "heads", shape["projection"], edits)
        if layer in self.record.weights:
            self._weights(layer)
        if layer not in self.with_writes:
            return 0
        # A user's function may act anywhere up to the mixer's end, and acts before the steps.
        mixer = network.layer(layer, shape["mixer"] if self.functions else shape["mixer_output"])
        if layer in found.mixed or layer in self.record.mixers:
            found.attention[layer] = first(mixer.output).clone()
        module = network.layer(layer, shape["post_norm"]) if shape["post_norm"] else mixer
        output = module.output
        write = found.writes["attention"][layer] = first(output) * shape["gain"]
        network.devices[layer] = write.device
        if self.functions and layer in self.record.heads and layer in found.mixed:
            self._require_write_of_heads(layer, write)
        if not edits.of("weights", "attention"):
            return 0
        seen, unseen = self.edit_attention(layer, edits, network.attention_writer(layer), dropped)
        module.output = with_first(output, seen / shape["gain"])
        return unseen

    def attention_after_layer(
        self, layer: int, x: torch.Tensor, edits: EditedLayer
    ) -> torch.Tensor:
        """For an observer that edits attention only once the layer has made the state ``x``."""
        return x

    def units(self, layer: int, part: Part, path: str | None, edits: EditedLayer) -> torch.Tensor:
        """The heads' outputs or the neurons after their edits: a projection's input, [B, T, n]."""
        projection = self.network.layer(layer, path)
        inputs = projection.input
        if edits.of(part):
            inputs = edits.apply(part, inputs.flatten(0, -2)).view_as(inputs)
            projection.input = inputs
        return inputs.reshape(-1, self.rows.most, inputs.shape[-1])

    def edit_attention(
        self, layer: int, edits: EditedLayer, writer: Writer, dropped: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | int]:
        """Edit the recorded write [B, T, d]. Returns the one for the MLP, and what is unseen."""
        found = self.found
        write = found.writes["attention"][layer]
        heads = None
        if layer in found.mixed:
            output = found.attention[layer].flatten(0, 1)
            heads = Heads(writer, found.mixed[layer].flatten(0, 1), output, dropped)
        seen, kept, heads = edits.attention(write.flatten(0, 1), heads)
        if heads is not None:
            found.mixed[layer] = heads.mixed.view(*write.shape[:2], -1)
            found.attention[layer] = heads.output.view_as(write)
        found.seen[layer] = seen.view_as(write)
        found.writes["attention"][layer] = kept.view_as(write)
        return found.seen[layer], 0 if seen is kept else (seen - kept).view_as(write)

    def _within_layer(self, layer: int, edits: EditedLayer) -> torch.Tensor | int:
        """Returns what is unseen."""
        network = self.network
        shape = network.shape(layer)
        dropped = None
        if edits.of("scores", "weights"):
            dropped = network.route.mask_in_pass(layer, edits, self.found)
        unseen = self.attention(layer, edits, dropped) if shape["mixer"] else 0
        if shape["neurons"] and (layer in self.record.neurons or edits.of("neurons")):
            path = shape["neurons"]["projection"]
            self.found.neurons[layer] = self.units(layer, "neurons", path, edits)
        if layer in self.with_writes and layer not in self.by_remainder:
            module = network.layer(layer, shape["mlp_writer"])
            output = module.output
            write = self._edited("mlp", first(output).clone(), edits)
            self.found.writes["mlp"][layer] = write
            if edits.of("mlp"):
                module.output = with_first(output, write)
        return unseen

    def _after_layer(self, layer: int, edits: EditedLayer, unseen: torch.Tensor | int) -> None:
        """Where the pass holds the layer's output. Variants that start from it join here."""
        network = self.network
        site = Site(network, layer)
        joining = self.joining.get(layer)
        if joining is not None and layer == self.first_layer:
            x = joining[:0]  # the layers so far were skipped
        else:
            x = site.x
            network.dtype = x.dtype
            network.devices[layer] = x.device
        if layer in self.by_remainder and layer > self.first_layer:
            x = self.attention_after_layer(layer, x, edits)
            x = self._with_mlp_as_remainder(layer, x, edits)
        elif isinstance(unseen, torch.Tensor):
            x = x - unseen
        if joining is not None:
            x = torch.cat([x, joining.to(x)])
        x = self._edited("state", x, edits)
        if x is not site.x:
            site.set(x)
        # A user's function, or a layer that we do not know, may go on to change it in place.
        may_change = self.functions or network.route.runs_whole_layers
        self.found.states[layer] = x.clone() if may_change else x
        keys = network.shape(layer + 1)["token_inputs"] if layer < network.depth else []
        self.found.token_inputs[layer + 1] = {key: site.arguments[key] for key in keys}

    def _with_mlp_as_remainder(
        self, layer: int, x: torch.Tensor, edits: EditedLayer
    ) -> torch.Tensor:
        """Record and edit the MLP's write. Returns the state with both writes as they are kept."""
        found = self.found
        kept = found.writes["attention"].setdefault(layer, torch.zeros_like(x)).to(x.device)
        seen = found.seen_attention(layer).to(x.device)
        output = self.wanted["outputs"].pop(layer, x).to(x.device)
        write = mlp_remainder(self.network, layer, found.states[layer - 1], seen, output)
        edited = found.writes["mlp"][layer] = self._edited("mlp", write, edits)
        if edits.of("weights", "attention", "mlp"):
            return x - ((seen - kept) + (write - edited))
        return x

    def _edited(self, part: Part, values: torch.Tensor, edits: EditedLayer) -> torch.Tensor:
        """[B, T, d], after the steps of that part."""
        return edits.apply(part, values.flatten(0, 1)).view_as(values) if edits.of(part) else values

    def _weights(self, layer: int) -> None:
        """Record the attention weights, if the mixer gives them beside its output as eager does."""
        shape = self.network.shape(layer)
        output = self.network.layer(layer, shape["mixer"]).output
        expected = (len(self.rows.positions), shape["heads"], self.rows.length, self.rows.length)
        for given in tensors_in(output[1:] if length_of(output) else ()):
            if given.shape == expected and _are_weights(given):
                self.found.weights[layer] = given.cpu()

    def _require_write_of_heads(self, layer: int, write: torch.Tensor) -> None:
        writer = self.network.attention_writer(layer)
        if not is_unchanged(write, writer.write(writer.output(self.found.mixed[layer]))):
            raise cannot(
                f"a function changes the attention of layer {layer} after its heads, so they have "
                "no share of that write. Leave the heads out, or use Ablate or Patch."
            )

    def _forget(self, layer: int) -> None:
        """A large batch of variants keeps only what was asked for."""
        found = self.found
        if layer - 1 not in self.record.states:
            found.states.pop(layer - 1, None)
        if layer not in self.record.writes:
            made = (found.mixed, found.attention, found.seen, found.neurons)
            for by_layer in (*found.writes.values(), *made):
                by_layer.pop(layer, None)

    def _after_pass(self) -> None:
        """Take the logits and the KV cache where they are wanted, and refuse NaN."""
        network = self.network
        found = self.found
        past = self.wanted["past"]
        if self.wanted["logits"] or past is not None:
            output = network.model.output
            found.logits = output.logits if self.wanted["logits"] else None
            if past is not None:
                past["cache"] = output[network.cache_name]
                past["length"] = len(found.sequences[0])
        if found.offset and self.rows.most == 1:  # a new token's output is tested when it is read
            return
        unpadded = whole_rows([len(ids) - found.offset for ids in found.sequences])
        require_finite(unpadded.take(found.states[self.last_layer]), network.dtype)


def mlp_remainder(
    network: Network, layer: int, before: torch.Tensor, attention: torch.Tensor, after: torch.Tensor
) -> torch.Tensor:
    """The MLP's write, as all that a layer added beside the attention's write."""
    kept = network.shape(layer)["keep"] * before.to(after.device).float()
    return (after - kept - attention).to(after.dtype)


def _are_weights(given: torch.Tensor) -> bool:
    """And not scores, or a bias of the same shape."""
    is_causal = ~given.triu(1).any()
    is_in_range = (given.min() >= 0) & (given.float().sum(-1).max() <= 1 + WEIGHTS_ROUNDING)
    return bool(is_causal & is_in_range)
