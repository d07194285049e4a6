"""A layer of the opened route in an edited model: each stream gets the edits at its own rows.

A stream of order 0 has no heads, so masks and edits of heads pass it by.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import call
from ..network import Network
from ..passes.activations import Activations
from ..passes.edits import LayerEdits
from ..rows import Rows
from ..writes import Writer
from .attention import attend
from .block import Block
from .mlp import mlp_halves

if TYPE_CHECKING:
    from ..types import Envoy, Function, Prefix
    from .mlp import AsFunction


def _by_calls(envoy: Envoy, inputs: int) -> Function:
    return lambda x: call(envoy, x)


def with_edits(
    block: Block, network: Network, activations: Activations, as_function: AsFunction = _by_calls
) -> Block:
    if block.number not in activations.lasting:
        return block
    return EditedBlock(block, network, activations, as_function)


class EditedBlock(Block):
    def __init__(
        self, block: Block, network: Network, activations: Activations, as_function: AsFunction
    ) -> None:
        Block.__init__(self, block.number, block.parts, block.settings, block.rotary, block.budget)
        self.activations, self.as_function = activations, as_function
        self.mlp = network.layer(block.number, block.settings["parts"]["mlp"])
        self._halves: tuple[Function, Function] | None = None
        self._rows: list[Rows] = []
        self._mixed: dict[int, torch.Tensor] = {}  # by the id of the output that was made of it

    def enter(self, streams: list[tuple[torch.Tensor, Rows]]) -> list[torch.Tensor]:
        self._rows, self._mixed = [rows for _, rows in streams], {}
        return Block.enter(self, streams)

    def mix(
        self, y: torch.Tensor, own: Prefix, prefix: Prefix, rows: Rows, in_place: bool = False
    ) -> torch.Tensor:
        edits, queries = self.activations.edits_at(self.number, rows), self.queries(y, rows)
        hidden = edits.hidden(self.settings["heads"], rows.length)
        mixed = attend((queries, *own), prefix, rows, self.scoring(), self.budget.scores, hidden)
        mixed = edits.units("heads", mixed)
        a = self.apply("output", mixed)
        self._mixed[id(a)] = mixed
        return a

    def finish(self, streams: list[tuple[torch.Tensor, torch.Tensor | None]]) -> list[torch.Tensor]:
        return [
            x if a is None else self._finish_edited(x, a, rows)
            for (x, a), rows in zip(streams, self._rows, strict=True)
        ]

    def _finish_edited(self, x: torch.Tensor, a: torch.Tensor, rows: Rows) -> torch.Tensor:
        edits, shares = self.activations.edits_at(self.number, rows), {}
        if (mixed := self._mixed.get(id(a))) is None:
            edits.steps = [step for step in edits.steps if step["place"]["head"] is None]
        elif heads := edits.heads():
            norm = self.parts.get("attention_post_norm")
            writer = Writer(self.parts["output"], norm, self.settings["norm_centres"])
            by_head = writer.shares(mixed, a, self.settings["heads"], heads)
            shares = dict(zip(heads, by_head, strict=True))
        write = self.apply("attention_post_norm", a.to(x.dtype))
        seen, kept = edits.write("attention", write, shares)
        by_mlp = self._edited_mlp(x if self.settings["parallel"] else x + seen, edits)
        return edits.state(x + kept + edits.write("mlp", by_mlp, {})[1])

    def _edited_mlp(self, x: torch.Tensor, edits: LayerEdits) -> torch.Tensor:
        if not edits.has("neurons"):
            return self.mlp_write(x)
        self._halves = self._halves or mlp_halves(self.mlp, self.settings, self.as_function)
        neurons, down = self._halves
        output = down(edits.units("neurons", neurons(self.apply("mlp_norm", x))))
        return self.apply("mlp_post_norm", output)
