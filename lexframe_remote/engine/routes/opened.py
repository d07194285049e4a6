"""The opened route: a known family's layers, rebuilt from their projections and norms.

It is quicker than the general route, since a prefix needs only keys and values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..budget import FLOAT32
from ..calls import as_table, state_key
from ..edits.layer import EditedLayer
from ..network import Network
from ..passes.masking import hide, require_a_source
from ..passes.observing import Observer
from ..rows import Rows, spans, whole_rows
from .attention import readable, weights_over
from .block import Block, open_block
from .observing_inputs import ObserverOfInputs
from .with_edits import with_edits

if TYPE_CHECKING:
    from ..protocols import HeadOutputs, Layer, Pass, Work
    from ..types import Attended, HeadInput, Link, OpenedSettings, Part, Prefix


class Opened:
    runs_whole_layers = False
    # Its layers are known beforehand: they have heads and writes, and their KV cache is right.
    is_known = True
    takes_head_shares = True  # in a calibration
    grows_batches = True

    def __init__(self, network: Network) -> None:
        self.network = network

    def observe(self, wanted: Pass) -> Activations:
        edits, record = wanted["edits"], wanted["record"]
        parts = {step.at["part"] for step in edits.steps}
        # A layer that is finished anew would lose what happened within its MLP.
        has_neurons = "neurons" in parts or (record is not None and record.neurons)
        needs_outputs = edits.functions or (has_neurons and parts & {"weights", "attention"})
        if self.network.is_sandboxed() and not needs_outputs:
            return ObserverOfInputs(self.network, wanted).run()
        return Observer(self.network, wanted).run()

    def mask_in_pass(
        self, number: int, edits: EditedLayer, found: Activations
    ) -> torch.Tensor | None:
        """Scores are masked by the mixer's own mask, unless that [T, T] would be too large.

        Then, and for a mask after the softmax, we redo the attention of the rows concerned.
        """
        network, rows = self.network, edits.rows
        shape = network.shape(number)
        size = 2 * FLOAT32 * edits.mask_heads("scores", shape["heads"]) * rows.count * rows.length
        if not edits.of("weights") and network.budget.has_room(size):
            hide(network, number, edits)
            return None
        arguments = as_table(network.layer(number, shape["mixer"]).inputs)
        y = arguments[state_key(arguments)]
        network.dtype, network.devices[number] = y.dtype, y.device
        block = open_block(network, number, rows.length)
        if edits.of("scores"):
            projection = network.layer(number, shape["projection"])
            mixed = projection.input.clone()
            for chosen, own, prefix, some in _attention_inputs(block, y, edits, "scores"):
                require_sources(number, some, block.settings)
                mixed.flatten(0, 1)[chosen] = block.masked_heads(own, prefix, some)[0]
            projection.input = mixed
        if not edits.of("weights"):
            return None
        width = shape["heads"] * (block.settings["head_width"] + 1)
        dropped = torch.zeros(len(y) * rows.length, width, device=y.device)
        for chosen, own, prefix, some in _attention_inputs(block, y, edits, "weights"):
            read = block.dropped(own, prefix, some)
            assert read is not None
            dropped[chosen] = read[0]
        return dropped

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int, bare: bool = False
    ) -> Work[Iterator[Layer]]:
        yield from ()  # they need no pass of the model
        blocks = (open_block(self.network, number, length, bare) for number in numbers)
        return (with_edits(block, activations) for block in blocks)

    def attended(
        self, activations: Activations, layers: list[int], links: list[Link]
    ) -> Work[dict[int, Attended]]:
        yield from ()
        readers = {pair: row for row, pair in enumerate(dict.fromkeys(each[:2] for each in links))}
        owners = sorted({sequence for sequence, _ in readers})
        rows = Rows([[t for b, t in readers if b == owner] for owner in owners], owners)
        table = torch.tensor([(readers[link[:2]], link[2]) for link in links])
        found = {}
        for number in layers:
            table = table.to(self.network.devices[number])
            found[number] = self._of_links(activations, number, rows, table)
        return found

    def weights(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        yield from ()
        rows, found = Rows([list(range(len(activations.sequences[sequence])))], [sequence]), {}
        for number in layers:
            queries, keys, _ = self._projected(activations, number, rows)
            pieces = []
            for at in spans(
                rows.count, self.network.budget.scores // (queries.shape[2] * rows.length)
            ):
                some = Rows([rows.positions[0][at]], rows.sources)
                pieces.append(self._weights(activations, number, some, queries[:, at], keys))
            found[number] = torch.cat(pieces).transpose(0, 1)
        return found

    def received(
        self,
        activations: Activations,
        number: int,
        states: tuple[torch.Tensor, torch.Tensor],
        choices: list[set[HeadInput]],
    ) -> Work[list[HeadOutputs]]:
        yield from ()
        rows, device = whole_rows([states[0].shape[1]]), self.network.devices[number]
        block = open_block(self.network, number, rows.length)
        both = []
        for y in block.enter([(x.to(device), rows) for x in states]):
            keys, values = block.project(y, rows)
            both.append({"key": keys, "value": values, "query": block.queries(y, rows)})
        edits = activations.edits_at(number, rows)
        outputs = []
        for choice in choices:
            made = both[0] | {name: both[1][name] for name in choice}
            own = (made["query"], made["key"], made["value"])
            prefix = tuple(map(rows.as_prefix, own[1:]))
            outputs.append(
                (block.masked_heads(own, prefix, edits), block.dropped(own, prefix, edits))
            )
        return outputs

    def _of_links(
        self, activations: Activations, number: int, rows: Rows, links: torch.Tensor
    ) -> Attended:
        """``links`` [n, 2] has one of the rows, and a source."""
        queries, keys, values = self._projected(activations, number, rows)
        weights = self._weights(activations, number, rows, queries, keys)
        reader, source = links.T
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
        hidden = activations.edits_at(number, rows).links("scores", queries.shape[2], keys.shape[1])
        scoring = open_block(self.network, number, rows.length).scoring()
        return weights_over(queries, keys, rows, scoring, hidden)

    def _projected(
        self, activations: Activations, number: int, rows: Rows
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The rows' queries [1, N, H, D], and their sequences' keys and values [B, T, K, D]."""
        whole, block = rows.with_prefixes(), open_block(self.network, number, rows.length)
        x = whole.take(activations.states[number - 1])[None].to(self.network.devices[number])
        y = block.enter([(x, whole)])[0]
        keys, values = (whole.pad(part)[0] for part in block.project(y, whole))
        return block.queries(whole.select(y, rows), rows), keys, values


def require_sources(number: int, edits: EditedLayer, settings: OpenedSettings) -> None:
    """Refuse masks that leave a row nothing to read. It is told on the CPU, so nothing waits."""
    rows = edits.rows
    hidden = edits.links("scores", settings["heads"], rows.length)
    assert hidden is not None
    window = settings["layers"][number - 1]["window"]
    visible = readable(rows.index("position", hidden), rows.length, window)
    require_a_source(number, edits, visible[:, None], hidden)


def _attention_inputs(
    block: Block, y: torch.Tensor, edits: EditedLayer, part: Part
) -> Iterator[tuple[list[int], Prefix, Prefix, EditedLayer]]:
    """From a mixer's input y [B, T, d], what the rows under a mask need to attend again.

    Some at a time: their numbers, their queries, keys and values, their prefix, and their edits.
    """
    if not (masked := edits.rows_under(edits.of(part))):
        return
    whole = edits.rows.subset(masked).with_prefixes()
    keys_and_values = tuple(map(whole.as_prefix, block.project(whole.take(y)[None], whole)))
    for at in spans(len(masked), block.budget.scores // (block.settings["heads"] * whole.length)):
        some = edits.at_rows(masked[at])
        rows = some.rows
        owners = [whole.sources.index(source) for source in rows.sources]
        prefix = tuple(each[:, owners] for each in keys_and_values)
        own = (each[:, rows.index("sequence", y), rows.index("position", y)] for each in prefix)
        yield masked[at], (block.queries(rows.take(y)[None], rows), *own), prefix, some
