"""What is to be recorded of a forward pass of the model, and what was."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from .edits.layer import EditedLayer, Edits
from .rows import Rows

if TYPE_CHECKING:
    from typing import Any, Protocol

    class Prefixes(Protocol):
        """The streams' prefixes at the first ``length`` positions, which need not run again."""

        length: int

        def complete(
            self, order: int | None, layer: int, starts: list[int], prefix: tuple[torch.Tensor, ...]
        ) -> None:
            """Fill those in, for the stream of an order or, without one, for the true states."""


class Record:
    """The layers at which to record each thing. A pass always records the last state that it makes.

    ``heads`` brings those layers' writes with it, and ``mixers`` has their outputs before any norm.
    """

    def __init__(
        self,
        states: Iterable[int] = (),
        writes: Iterable[int] = (),
        heads: Iterable[int] = (),
        mixers: Iterable[int] = (),
        neurons: Iterable[int] = (),
        weights: Iterable[int] = (),
    ) -> None:
        self.states = set(states)
        self.heads = set(heads)
        self.writes = set(writes) | self.heads
        self.mixers = set(mixers)
        self.neurons = set(neurons)
        self.weights = set(weights)


class Activations:
    """Of a pass under ``edits``. Tensors are [B, T, ...], by layer, from position ``offset`` on."""

    def __init__(
        self, sequences: list[list[int]], edits: Edits | None = None, offset: int = 0
    ) -> None:
        self.sequences = sequences
        self.edits = edits or Edits()
        self.offset = offset
        self.carries_edits = True  # whether streams that start from these states get the edits too
        self.nodes: list[list[int]] = []  # see ``passes/sharing``
        self.prefixes: Prefixes | None = None  # where a reader keeps those of the first positions

        self.states: dict[int, torch.Tensor] = {}
        self.writes: dict[str, dict[int, torch.Tensor]] = {"attention": {}, "mlp": {}}
        self.mixed: dict[int, torch.Tensor] = {}  # the output projection's input
        self.attention: dict[int, torch.Tensor] = {}  # and its output
        self.seen: dict[int, torch.Tensor] = {}  # attention's write, as its layer's MLP saw it
        self.neurons: dict[int, torch.Tensor] = {}
        self.token_inputs: dict[int, dict[int | str, torch.Tensor]] = {}
        self.weights: dict[int, torch.Tensor] = {}  # [B, H, query, key], as a mixer gave them out
        self.logits: torch.Tensor | None = None  # only where a user's function may change them
        # By layer, the rows whose weight on an ablated source takes a finer measurement.
        self.doubtful: dict[int, list[int]] = {}

    def edits_at(self, layer: int, rows: Rows) -> EditedLayer:
        steps = self.edits.by_layer.get(layer, [])
        return EditedLayer(steps, rows, list(map(len, self.sequences)))

    def seen_attention(self, layer: int) -> torch.Tensor:
        return self.seen.get(layer, self.writes["attention"][layer])

    def last_rows(self) -> Rows:
        return Rows([[len(ids) - 1] for ids in self.sequences])

    def prepend(self, start: Activations) -> None:
        """Put the one sequence of ``start``, which these went on from, before each of them."""
        for layer in self.seen.keys() & start.writes["attention"]:
            start.seen[layer] = start.seen_attention(layer)
        earlier_tables = start._tables()
        for name, later in self._tables().items():
            earlier = earlier_tables.get(name, {})
            for key in list(later):
                rest = later.pop(key)
                if key in earlier:  # else it was recorded only for an edit, and not asked for
                    first = earlier[key].expand(len(rest), *earlier[key].shape[1:])
                    later[key] = torch.cat([first.to(rest.device), rest], 1)
        self.offset = 0

    def cut(self, length: int) -> None:
        """Keep the first positions alone."""
        self.sequences = [ids[:length] for ids in self.sequences]
        for table in self._tables().values():
            table.update({key: values[:, :length] for key, values in table.items()})

    def _tables(self) -> dict[str | int, dict[Any, torch.Tensor]]:
        names = ("states", "mixed", "attention", "seen", "neurons")
        tables: dict[str | int, dict[Any, torch.Tensor]] = {
            name: getattr(self, name) for name in names
        }
        tables.update((f"{part}'s write", writes) for part, writes in self.writes.items())
        tables.update(self.token_inputs.items())
        return tables
