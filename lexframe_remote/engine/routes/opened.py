"""The opened route: a known family's layers, rebuilt from their projections and norms.

It is quicker than the general route, since a prefix needs only keys and values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..budget import FLOAT32
from ..calls import as_table, state_key
from ..checks.opened import check_opened
from ..derivatives.copies import can_read_every_weight
from ..network import Network
from ..passes.activations import Activations
from ..passes.edits import LayerEdits
from ..passes.masking import hide, require_a_source
from ..passes.observing import Observer
from ..rows import Rows, spans, whole_rows
from .attention import attend, readable, weights_over
from .block import open_block, settings_of
from .edited_block import with_edits

if TYPE_CHECKING:
    from ..types import Attended, DerivativeSource, HeadInput, Layer, Link, Pass, Work


class Opened:
    runs_whole_layers = False
    # Its layers are known beforehand: they have heads and writes, and their KV cache is right.
    is_known = True
    takes_head_shares = True  # in a calibration
    grows_batches = carries_edits = True

    def __init__(self, network: Network) -> None:
        self.network = network

    def check(self) -> Work[None]:
        return check_opened(self.network)

    def observe(self, wanted: Pass) -> Activations:
        # A layer that is finished anew would lose what happened within its MLP.
        parts = {step["place"]["part"] for step in wanted["edits"]}
        redoes_neurons = "attention" in parts and ("neurons" in parts or wanted["neurons"])
        by_calls = self.network.is_sandboxed() and not (wanted["functions"] or redoes_neurons)
        return (ObserverOfInputs if by_calls else Observer)(self.network, wanted).run()

    def hide(self, number: int, edits: LayerEdits) -> None:
        """A mask is [T, T]. Where that is too large, we redo the masked rows' attention instead."""
        network, rows = self.network, edits.rows
        heads = (
            network.shape(number)["heads"] if any(each.get("heads") for each in edits.steps) else 1
        )
        if network.budget.has_room(2 * FLOAT32 * heads * rows.count * rows.length):
            hide(network, number, edits)
            return
        arguments = as_table(network.layer(number, network.shape(number)["mixer"]).inputs)
        y = arguments[state_key(arguments)]
        network.dtype, network.devices[number] = y.dtype, y.device
        projection = network.layer(number, network.shape(number)["projection"])
        mixed = projection.input.clone()
        every_masked = edits.masked_rows()
        for sequence in sorted({row // rows.length for row in every_masked} & set(range(len(y)))):
            masked = [row for row in every_masked if row // rows.length == sequence]
            outputs = self._masked_heads(number, y[sequence][None], edits, masked)
            mixed[sequence, [row % rows.length for row in masked]] = outputs
        projection.input = mixed

    def _masked_heads(
        self, number: int, y: torch.Tensor, edits: LayerEdits, masked: list[int]
    ) -> torch.Tensor:
        """[masked, H * D], for rows of the one sequence whose mixer's input is y [1, T, d]."""
        whole, pieces = whole_rows([y.shape[1]]), []
        block = open_block(self.network, number, whole.length)
        heads, scoring, most = block.settings["heads"], block.scoring(), block.budget.scores
        keys_and_values = block.project(y, whole)
        parts = (block.queries(y, whole), *keys_and_values)
        prefix = tuple(map(whole.as_prefix, keys_and_values))
        for at in spans(len(masked), most // (heads * whole.length)):
            some = edits.at_rows(masked[at])
            positions = some.rows.index("position", y)
            hidden = some.hidden(heads, some.rows.length)
            assert hidden is not None
            visible = readable(positions, some.rows.length, scoring["window"])[:, None]
            require_a_source(number, some, visible, hidden.to(y.device))
            own = tuple(part[:, positions] for part in parts)
            pieces.append(attend(own, prefix, some.rows, scoring, most, hidden)[0])
        return torch.cat(pieces)

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int, bare: bool = False
    ) -> Work[Iterator[Layer]]:
        yield from ()  # they need no pass of the model
        blocks = (open_block(self.network, number, length, bare) for number in numbers)
        return (with_edits(block, self.network, activations) for block in blocks)

    def attended(
        self, activations: Activations, layers: list[int], links: list[Link]
    ) -> Work[dict[int, Attended]]:
        yield from ()
        return {number: self._of_links(activations, number, links) for number in layers}

    def read_from(
        self,
        activations: Activations,
        number: int,
        sequence: int,
        readers: torch.Tensor,
        chosen: torch.Tensor,
    ) -> Work[Attended | None]:
        yield from ()
        rows = Rows([readers.tolist()], [sequence])
        queries, keys, values = self._projected(activations, number, rows)
        values = values[0].repeat_interleave(queries.shape[2] // values.shape[2], dim=1).float()
        totals, weighted = [], []
        for at, weights in self._in_chunks(activations, number, rows, queries, keys):
            weights *= chosen[at, None, : rows.length].to(weights.device)
            totals.append(weights.sum(-1))
            weighted.append(torch.einsum("nht,thd->nhd", weights, values))
        return torch.cat(totals), torch.cat(weighted)

    def weights(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        yield from ()
        rows, found = Rows([list(range(len(activations.sequences[sequence])))], [sequence]), {}
        for number in layers:
            queries, keys, _ = self._projected(activations, number, rows)
            chunks = self._in_chunks(activations, number, rows, queries, keys)
            found[number] = torch.cat([weights.cpu() for _, weights in chunks]).transpose(0, 1)
        return found

    def received(
        self,
        activations: Activations,
        number: int,
        states: tuple[torch.Tensor, torch.Tensor],
        choices: list[set[HeadInput]],
    ) -> Work[list[torch.Tensor]]:
        yield from ()
        rows, device = whole_rows([states[0].shape[1]]), self.network.devices[number]
        block = open_block(self.network, number, rows.length)
        both = []
        for y in block.enter([(x.to(device), rows) for x in states]):
            keys, values = block.project(y, rows)
            both.append({"key": keys, "value": values, "query": block.queries(y, rows)})
        hidden = activations.edits_at(number, rows).hidden(block.settings["heads"], rows.length)
        outputs = []
        for choice in choices:
            made = both[0] | {name: both[1][name] for name in choice}
            own = (made["query"], made["key"], made["value"])
            prefix = tuple(map(rows.as_prefix, own[1:]))
            outputs.append(attend(own, prefix, rows, block.scoring(), block.budget.scores, hidden))
        return outputs

    def backward_checks(self) -> list[tuple[DerivativeSource, list[int]]]:
        """Copies of one kind share their code, and each may cost the recovery of its weights."""
        layers = enumerate(settings_of(self.network)["layers"], start=1)
        one_of_each_kind = {(each["window"], each["rotary"]): number for number, each in layers}
        copies: tuple[DerivativeSource, list[int]] = ("copies", sorted(one_of_each_kind.values()))
        if can_read_every_weight(self.network):
            return [copies]
        return [("modules", list(range(1, self.network.depth + 1))), copies]

    def _of_links(self, activations: Activations, number: int, links: list[Link]) -> Attended:
        readers = {
            reader: row for row, reader in enumerate(dict.fromkeys(link[:2] for link in links))
        }
        owners = sorted({sequence for sequence, _ in readers})
        rows = Rows([[t for b, t in readers if b == owner] for owner in owners], owners)
        queries, keys, values = self._projected(activations, number, rows)
        weights = self._weights(activations, number, rows, queries, keys)
        reader = torch.tensor([readers[link[:2]] for link in links], device=keys.device)
        source = torch.tensor([link[2] for link in links], device=keys.device)
        weights = weights[reader, :, source]
        values = values[rows.index("sequence", keys)[reader], source]
        values = values.repeat_interleave(weights.shape[1] // values.shape[1], dim=1)
        return weights, weights[..., None] * values

    def _weights(
        self,
        activations: Activations,
        number: int,
        rows: Rows,
        queries: torch.Tensor,
        keys: torch.Tensor,
    ) -> torch.Tensor:
        hidden = activations.edits_at(number, rows).hidden(queries.shape[2], keys.shape[1])
        scoring = open_block(self.network, number, rows.length).scoring()
        return weights_over(queries, keys, rows, scoring, hidden)

    def _in_chunks(
        self,
        activations: Activations,
        number: int,
        rows: Rows,
        queries: torch.Tensor,
        keys: torch.Tensor,
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        """The weights of one sequence's rows, some at a time."""
        for at in spans(rows.count, self.network.budget.scores // (queries.shape[2] * rows.length)):
            some = Rows([rows.positions[0][at]], rows.sources)
            yield at, self._weights(activations, number, some, queries[:, at], keys)

    def _projected(
        self, activations: Activations, number: int, rows: Rows
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows' queries [1, N, H, D], and their sequences' keys and values [B, T, K, D]."""
        whole, block = rows.with_prefixes(), open_block(self.network, number, rows.length)
        x = whole.take(activations.states[number - 1])[None].to(self.network.devices[number])
        y = block.enter([(x, whole)])[0]
        keys, values = (whole.pad(part)[0] for part in block.project(y, whole))
        return block.queries(whole.select(y, rows), rows), keys, values


class ObserverOfInputs(Observer):
    """Touches no output within a layer, and makes each write again from the heads.

    NDIF 0.1.2 puts what a sandbox has read back on the first GPU. An input is then moved again by
    its module, but a part's output would meet the stream on the wrong one.
    """

    def sees_mlp(self, layer: int) -> bool:
        return False

    def attention(self, layer: int, edits: LayerEdits) -> torch.Tensor | int:
        if layer in self.written or edits.has("heads"):
            path = self.network.shape(layer)["projection"]
            self.found.mixed[layer] = self.units(layer, "heads", path, edits)
        return 0

    def redone(
        self, layer: int, x: torch.Tensor, edits: LayerEdits
    ) -> tuple[torch.Tensor, torch.Tensor | int]:
        """The layer is finished anew if its MLP is to see an edit."""
        found, block = self.found, open_block(self.network, layer, 1)
        found.attention[layer] = block.apply("output", found.mixed[layer].to(x.device))
        write = block.apply("attention_post_norm", found.attention[layer])
        found.writes["attention"][layer] = write
        if not (steps := edits.of_write("attention")):
            return x, 0
        seen, kept = self.edited_write(layer, "attention", write, edits)
        if any(step["propagate"] for step in steps):
            # The other rows keep the model's own rounding, which their baseline has too.
            is_edited, before = (seen != write).any(-1), found.states[layer - 1].to(x.device)
            if is_edited.any():
                finished = block.finish_from_write(before[is_edited], seen[is_edited])
                x = x.index_put((is_edited,), finished)
        return x, seen - kept
