"""What one forward pass of the model gave."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..rows import Rows
from .edits import LayerEdits

if TYPE_CHECKING:
    from typing import Protocol

    from .steps import EditStep

    class Prefixes(Protocol):
        """The streams' prefixes at the first ``length`` positions, which need not run again."""

        length: int

        def complete(
            self, order: int | None, layer: int, starts: list[int], prefix: tuple[torch.Tensor, ...]
        ) -> None:
            """Fill those in, for the stream of an order or, without one, for the true states."""


class Activations:
    """Tensors are [B, T, ...], by layer, from position ``offset`` on."""

    def __init__(
        self, sequences: list[list[int]], is_edited: bool = False, offset: int = 0
    ) -> None:
        self.sequences, self.is_edited, self.offset = sequences, is_edited, offset
        self.nodes: list[list[int]] = []  # see ``sharing``
        self.states: dict[int, torch.Tensor] = {}
        self.writes: dict[str, dict[int, torch.Tensor]] = {"attention": {}, "mlp": {}}
        self.mixed: dict[int, torch.Tensor] = {}  # the output projection's input
        self.attention: dict[int, torch.Tensor] = {}  # and its output
        self.seen: dict[int, torch.Tensor] = {}  # attention's write, as its layer's MLP saw it
        self.neurons: dict[int, torch.Tensor] = {}
        self.token_inputs: dict[int, dict[int | str, torch.Tensor]] = {}
        self.logits: torch.Tensor | None = None  # only where a user's function may change them

        self.prefixes: Prefixes | None = None  # where a reader keeps those of the first positions
        # By layer, the edits that belong to the model under study, and so act on all later work.
        self.lasting: dict[int, list[EditStep]] = {}

    def edits_at(self, layer: int, rows: Rows) -> LayerEdits:
        """Those that last."""
        return LayerEdits(self.lasting.get(layer, []), rows, list(map(len, self.sequences)))

    def seen_attention(self, layer: int) -> torch.Tensor:
        return self.seen.get(layer, self.writes["attention"][layer])

    def last_rows(self) -> Rows:
        return Rows([[len(ids) - 1] for ids in self.sequences])

    def prepend(self, start: Activations) -> None:
        """Put the one sequence of ``start``, which these went on from, before each of them."""
        for layer in self.seen.keys() & start.writes["attention"]:
            start.seen[layer] = start.seen_attention(layer)
        for name in ("states", "mixed", "attention", "seen", "neurons"):
            setattr(self, name, _joined(getattr(start, name), getattr(self, name)))
        for name in ("writes", "token_inputs"):
            earlier, later = getattr(start, name), getattr(self, name)
            setattr(
                self,
                name,
                {key: _joined(earlier[key], later[key]) for key in earlier.keys() & later},
            )
        self.offset = 0


def _joined(
    earlier: dict[object, torch.Tensor], later: dict[object, torch.Tensor]
) -> dict[object, torch.Tensor]:
    """Each pass also noted what its own edits needed. Only what both have was asked for."""
    joined = {}
    for key in earlier.keys() & later:
        rest = later.pop(key)
        start = earlier[key].expand(len(rest), *earlier[key].shape[1:])
        joined[key] = torch.cat([start.to(rest.device), rest], 1)
    return joined
