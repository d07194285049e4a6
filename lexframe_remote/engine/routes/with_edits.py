"""A layer of either route in an edited model: each stream gets the edits at its own rows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..edits.layer import EditedLayer, Heads
from ..rows import Rows

if TYPE_CHECKING:
    from ..protocols import Attending, EditableLayer, Layer
    from ..types import Prefix


def with_edits(layer: EditableLayer, activations: Activations) -> Layer:
    """The layer as it is in the model whose pass gave these activations."""
    if activations.carries_edits and layer.number in activations.edits.by_layer:
        return WithEdits(layer, activations)
    return layer


class WithEdits:
    """It is a ``Layer`` like any other, and hands that layer's values to ``EditedLayer``.

    A stream of order 0 has no heads, so masks and edits of heads pass it by.
    """

    def __init__(self, layer: EditableLayer, activations: Activations) -> None:
        self.layer = layer
        self.activations = activations
        self.number = layer.number
        self._by_stream: list[EditedLayer] = []  # for each stream that has entered
        self._waiting: list[tuple[torch.Tensor, Attending]] = []  # each with its stand-in

    def enter(self, streams: list[tuple[torch.Tensor, Rows]]) -> list[torch.Tensor]:
        self._by_stream = [self.activations.edits_at(self.number, rows) for _, rows in streams]
        self._waiting = []
        return self.layer.enter(streams)

    def project(self, y: torch.Tensor, rows: Rows) -> Prefix:
        return self.layer.project(y, rows)

    def alone(self, y: torch.Tensor, shares: torch.Tensor | None = None) -> torch.Tensor:
        return self.layer.alone(y, shares)

    def mix(
        self, y: torch.Tensor, own: Prefix, prefix: Prefix, rows: Rows, in_place: bool = False
    ) -> torch.Tensor:
        """Streams whose heads are edited get a stand-in, and attend together in ``finish``."""
        edits = self.activations.edits_at(self.number, rows)
        if not edits.rows_under(edits.of_heads()):
            return self.layer.mix(y, own, prefix, rows, in_place)
        stand_in = y.new_empty(0)
        self._waiting.append((stand_in, {"y": y, "own": own, "prefix": prefix, "edits": edits}))
        return stand_in

    def finish(self, streams: list[tuple[torch.Tensor, torch.Tensor | None]]) -> list[torch.Tensor]:
        by_stand_in = self._heads()
        heads = [by_stand_in.get(id(a)) for _, a in streams]
        streams = [
            (x, own.output if own else a) for (x, a), own in zip(streams, heads, strict=True)
        ]
        if not self._by_stream[0].of("weights", "attention", "neurons", "mlp"):
            states = self.layer.finish(streams)
            return [each.apply("state", x) for each, x in zip(self._by_stream, states, strict=True)]
        writer = self.layer.writer()
        written: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        unseen: list[torch.Tensor | int] = []
        for (x, a), edits, own in zip(streams, self._by_stream, heads, strict=True):
            if a is None:
                written.append((x, None))
                unseen.append(0)
                continue
            edits = edits if own else edits.without_heads()
            seen, kept, _ = edits.attention(writer.write(a.to(x.dtype)), own)
            written.append((x, seen))
            unseen.append(seen - kept)
        states = self.layer.finish_edited(written, self._by_stream)
        finished = zip(self._by_stream, states, unseen, strict=True)
        return [edits.apply("state", x - lost) for edits, x, lost in finished]

    def finish_from_write(self, x: torch.Tensor, write: torch.Tensor, rows: Rows) -> torch.Tensor:
        """``write`` is the one that the MLP sees. What it did not see in the pass goes here too."""
        self.enter([(x, rows)])
        (state,) = self.layer.finish_edited([(x, write)], self._by_stream)
        kept = self.activations.writes["attention"][self.number]
        unseen = rows.take(self.activations.seen_attention(self.number) - kept).to(state)
        return self._by_stream[0].apply("state", state - unseen)

    def _heads(self) -> dict[int, Heads]:
        """Of the streams that wait, after their edits, by the id of each one's stand-in."""
        if not self._waiting:
            return {}
        writer = self.layer.writer()
        outputs = self.layer.heads([stream for _, stream in self._waiting])
        found = {}
        for (stand_in, stream), (mixed, dropped) in zip(self._waiting, outputs, strict=True):
            mixed = stream["edits"].apply("heads", mixed)
            found[id(stand_in)] = Heads(writer, mixed, writer.output(mixed), dropped)
        return found
