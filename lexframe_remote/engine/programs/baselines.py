"""Finish the model from patched states, and measure them against unpatched ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..network import Network
from ..passes.nulls import jitter, noise_by_sequence, spread_over
from ..rows import Rows, spans
from ..targets import Targets, divergence
from ..transport.finishing import finish

if TYPE_CHECKING:
    from ..protocols import Work


class Baseline:
    """Unpatched final states [n, d] of the sequences ``owners``, against which to measure."""

    def __init__(self, targets: Targets, finals: torch.Tensor, owners: torch.Tensor) -> None:
        self.targets, self.owners = targets, owners
        logits = targets.near.of(owners).logits(finals)
        self.values = targets.from_logits(logits, owners)
        self.log_probs = targets.network.log_probabilities(logits)

    def measure(self, finals: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """The change in the target and the KL, [n, 2]. ``rows`` names each one's baseline."""
        targets, pieces = self.targets, []
        for at in spans(len(finals), targets.network.budget.head_rows):
            own = rows[at]
            logits = targets.near.of(self.owners[own]).logits(finals[at])
            change = targets.from_logits(logits, self.owners[own]) - self.values[own]
            kl = divergence(self.log_probs[own], targets.network.log_probabilities(logits))
            pieces.append(torch.stack([change, kl], 1))
        return torch.cat(pieces)


class CarriedBaselines:
    """Our layers round otherwise than the model's own pass does. So in half precision, a layer's
    variants are measured against the last token's unpatched state, carried from that layer too.
    """

    def __init__(self, activations: Activations, baseline: Baseline, layers: list[int]) -> None:
        self.activations, self.true, self.layers = activations, baseline, layers
        self.network = baseline.targets.network
        self.finals: dict[int, torch.Tensor] = {}  # [B, d], by the layer that they started from

    def make(self) -> Work[None]:
        network, activations = self.network, self.activations
        if network.is_half():
            rows = activations.last_rows()
            true = {k: rows.take(activations.states[k]) for k in self.layers}
            finals = yield from finish(network, activations, self.layers, rows, true.__getitem__)
            self.finals = dict(zip(self.layers, finals, strict=True))

    def measure(self, starts: list[int], rows: Rows, new: torch.Tensor) -> Work[torch.Tensor]:
        """[S, variant, 2], for the new states [S, variant, d] at each variant's first row."""
        finals = yield from _last_states(self.network, self.activations, starts, rows, new)
        if not self.finals:
            found = self.true.measure(finals.flatten(0, 1), rows.sources * len(starts))
            return found.view(len(starts), -1, 2)
        targets, owners, pieces = self.true.targets, sorted(set(rows.sources)), []
        slots = [owners.index(b) for b in rows.sources]
        for at in spans(len(starts), self.network.budget.head_rows // len(slots)):
            unpatched = torch.cat([self.finals[start][owners] for start in starts[at]])
            count = at.stop - at.start
            baseline = Baseline(targets, unpatched, targets.each[owners * count])
            own = [index * len(owners) + slot for index in range(count) for slot in slots]
            pieces.append(baseline.measure(finals[at].flatten(0, 1), own))
        return torch.cat(pieces).view(len(starts), -1, 2)

    def noise(self, places: list[tuple[int, int]]) -> Work[torch.Tensor]:
        """Of each sequence, by null variants at some of its places (sequence, position)."""
        network, sequences = self.network, self.activations.sequences
        nulls: list[tuple[int, int, int, int]] = []
        for b in range(len(sequences)):
            own = [t for owner, t in places if owner == b]
            # After the last layer, only the last position matters.
            last, depth = len(sequences[b]) - 1, network.depth
            cells = [(k, t) for k in self.layers for t in own if k < depth or t == last]
            nulls += [(k, b, t, seed) for seed, (k, t) in enumerate(spread_over(cells))]
        effects, owners = [torch.zeros(0)], []
        for layer in sorted({null[0] for null in nulls}):
            here = [null[1:] for null in nulls if null[0] == layer]
            states = self.activations.states[layer]
            new = [states[b, t] + jitter(states[b, t], network.dtype, seed) for b, t, seed in here]
            onward = [list(range(t, len(sequences[b]))) for b, t, _ in here]
            rows = Rows(onward, [b for b, _, _ in here])
            found = yield from self.measure([layer], rows, torch.stack(new)[None].to(states))
            effects.append(found[0, :, 0].cpu())
            owners += rows.sources
        return noise_by_sequence(torch.cat(effects), owners, len(sequences))


def _last_states(
    network: Network, activations: Activations, starts: list[int], rows: Rows, new: torch.Tensor
) -> Work[torch.Tensor]:
    """Each variant's last state, [S, variant, d]. A variant is a sequence of ``rows``."""
    if rows.most == 1:  # a lone row reads the true prefix as it is, so none needs a copy
        owners = sorted(set(rows.sources))
        order = sorted(range(rows.count), key=rows.sources.__getitem__)
        ends = Rows(
            [[len(activations.sequences[b]) - 1] * rows.sources.count(b) for b in owners], owners
        )
        by_start = dict(zip(starts, new[:, order], strict=True))
        finals = yield from finish(network, activations, starts, ends, by_start.__getitem__)
        return finals[:, torch.tensor(order).argsort()]

    def begin(start: int) -> torch.Tensor:
        x = rows.take(activations.states[start])
        x[rows.index("slot", x) == 0] = new[starts.index(start)].to(x)
        return x

    return (
        yield from finish(network, activations, starts, rows, begin, in_place=True, only_last=True)
    )
