"""What a reader keeps of its last text. Every stream is causal, so a common start stays true.

It lives in the caller's process, beside the model, and never travels to a server.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .network import Network
from .passes.activations import Activations
from .passes.edited import edited_pass
from .passes.observing import wanted_pass
from .passes.sharing import can_use_cache

if TYPE_CHECKING:
    from .passes.steps import EditStep
    from .programs.reading import Readings
    from .types import Past, Prefix, Work


class KeptPass:
    """The model's own pass over a text, with its KV cache."""

    def __init__(self) -> None:
        self.activations: Activations | None = None
        self.past: Past | None = None

    def forget_from(self, position: int) -> None:
        """Whole, since the cache of a sliding window cannot go back."""
        if self.activations is not None and position < len(self.activations.sequences[0]):
            self.activations = self.past = None

    def run(
        self, network: Network, ids: list[int], layers: set[int], edits: list[EditStep]
    ) -> Work[Activations]:
        earlier, past = self.activations, self.past
        if earlier is not None and earlier.sequences == [ids]:
            yield wanted_pass([ids[:1]], layers)  # one token shows the devices and the dtype
            return earlier
        self.activations = self.past = None  # a pass that is stopped leaves its cache half made
        if not _can_go_on(network, edits):
            past = None
        elif earlier is None or past is None or past["length"] >= len(ids):
            past = {"cache": None, "length": 0}
        pasts = None if past is None else (past, past)
        activations = yield from edited_pass(network, [ids], layers, edits, [], pasts)
        if earlier is not None and activations.offset:
            activations.prepend(earlier)
        activations.logits = None  # they are of the new tokens alone
        self.activations, self.past = activations, past
        return activations


def _can_go_on(network: Network, edits: list[EditStep]) -> bool:
    """A swap and an unreading take their values from passes over the whole text."""
    needs_all = any(
        edit["kind"] == "unread" or (edit["kind"] == "project" and edit["swaps"]) for edit in edits
    )
    return can_use_cache(network, edits) and network.is_all_attention() and not needs_all


class KeptPrefixes:
    """Each stream's prefix at each layer, true for the first ``length`` positions.

    Past ``most_bytes`` it takes no more, and is then of no use to the next text.
    """

    def __init__(self) -> None:
        self.length, self.bytes, self.most_bytes, self.is_full = 0, 0, 0, False
        # By the stream's order, the layer, and the layer that the stream started from.
        self._parts: dict[tuple[int | None, int, int], Prefix] = {}

    def complete(self, order: int | None, layer: int, starts: list[int], prefix: Prefix) -> None:
        """Fill in the first positions of ``prefix`` [S, 1, T, ...], and keep it."""
        for row, start in enumerate(starts[: len(prefix[0]) if prefix else 0]):
            own, old = (
                tuple(part[row, 0] for part in prefix),
                self._parts.get((order, layer, start)),
            )
            if self.length:
                assert old is not None, "the same streams run for every text"
                for part, before in zip(own, old, strict=True):
                    part[: self.length] = before[: self.length]
            more = sum(part.nbytes for part in own) - sum(part.nbytes for part in old or ())
            self.is_full |= self.bytes + more > self.most_bytes
            if not self.is_full:
                self._parts[order, layer, start], self.bytes = own, self.bytes + more


class Kept:
    """``marks`` say, for each position, its token and the edits that act there."""

    def __init__(self) -> None:
        self.marks: list[tuple[int | str, ...]] = []
        self.edited, self.unedited, self.prefixes = KeptPass(), KeptPass(), KeptPrefixes()
        # By position: each method's final states [S, d], and its numbers with what they watched.
        self.finals: dict[int, dict[str, torch.Tensor]] = {}
        self.numbers: dict[int, tuple[object, Readings]] = {}

    def turn_to(self, marks: list[tuple[int | str, ...]]) -> None:
        """Forget all from the first position at which the new text differs."""
        pairs = enumerate(zip(self.marks, marks, strict=False))
        common = next(
            (at for at, (old, new) in pairs if old != new), min(len(self.marks), len(marks))
        )
        self.marks, self.prefixes.length = marks, min(self.prefixes.length, common)
        self.edited.forget_from(common)
        self.unedited.forget_from(common)
        self.finals = {at: each for at, each in self.finals.items() if at < common}
        self.numbers = {at: each for at, each in self.numbers.items() if at < common}
