"""What a reader keeps of its last text. Every stream is causal, so a common start stays true.

It lives in the caller's process, beside the model, and never travels to a server.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..edits.layer import Edits
from ..network import Network
from ..passes.running import can_use_cache, layers_needed_unedited, run_pass

if TYPE_CHECKING:
    from ..protocols import Past, Work
    from ..types import Prefix
    from .reading import Readings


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
        self, network: Network, ids: list[int], layers: set[int], edits: Edits
    ) -> Work[Activations]:
        earlier, past = self.activations, self.past
        if earlier is not None and earlier.sequences == [ids]:
            # One token shows the devices and the dtype.
            yield from run_pass(network, [ids[:1]], Record(layers))
            return earlier
        self.activations = self.past = None  # a pass that is stopped leaves its cache half made
        if not _can_go_on(network, edits):
            past = None
        elif earlier is None or past is None or past["length"] >= len(ids):
            past = {"cache": None, "length": 0}
        activations = yield from run_pass(network, [ids], Record(layers), edits, past)
        if earlier is not None and activations.offset:
            activations.prepend(earlier)
        activations.logits = None  # they are of the new tokens alone
        self.activations, self.past = activations, past
        return activations


def _can_go_on(network: Network, edits: Edits) -> bool:
    """We keep no cache of the unedited pass for the edits that need one."""
    has_cache = can_use_cache(network, edits) and network.is_all_attention()
    return has_cache and not layers_needed_unedited(edits.steps)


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
        self.marks: list[tuple[Hashable, ...]] = []
        self.edited, self.unedited, self.prefixes = KeptPass(), KeptPass(), KeptPrefixes()
        # By position: each method's final states [S, d], and its numbers with what they watched.
        self.finals: dict[int, dict[str, torch.Tensor]] = {}
        self.numbers: dict[int, tuple[object, Readings]] = {}

    def turn_to(self, marks: list[tuple[Hashable, ...]]) -> None:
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
