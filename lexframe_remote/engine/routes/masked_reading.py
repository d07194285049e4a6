"""Attention weights from a mixer that we cannot open, by running it under masks.

With v a head's output when it sees the chosen sources alone, and b when it sees all else,

    output = weight * v + (1 - weight) * b

holds for any softmax, with a sink or a gate too. A mixer for which it fails has no weights.

Where v and b are alike, as between repeats of a token, that says nothing. A foreign token then
serves as a yardstick: its odds against all that a row sees, and against b's part, give 1 - weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..checks.compare import RERUN_TOLERANCE
from ..network import Network
from ..passes.activations import Activations
from ..passes.masking import masked
from ..passes.observing import steered_pass
from ..passes.site import Site
from ..rows import Rows, spans
from .mixing import Mixer

if TYPE_CHECKING:
    from ..types import Work

    # From the readers' own masks [n, T], the masks [variant, n, T + 1] of their copies.
    # The last column is the yardstick's.
    Masks = Callable[[torch.Tensor], torch.Tensor]

# A pass takes this many more rows, or half its length, so a long prompt needs no more passes.
LEAST_ROWS_IN_A_PASS = 512
# Added to the sources' scores, by bytes a number. A sink beside them then errs by exp(-boost).
BOOSTS = {2: 8.0, 4: 16.0, 8: 16.0}
# Values that differ by less than this share cannot show which was read.
LEAST_CONTRAST = 0.01
# The yardstick's own score is unknown, so each of these is added to it in turn.
LADDER = [float(bias) for bias in range(-32, 33, 4)]


def by_masks(
    network: Network,
    activations: Activations,
    layers: list[int],
    sequence: int,
    readers: torch.Tensor,
    chosen: torch.Tensor,
) -> Work[dict[int, tuple[torch.Tensor, torch.Tensor]]]:
    """Weights [n, H] and weighted values [n, H, D], for the sources ``chosen`` [n, T]."""
    if "heads" in network.architecture["lacks"]:
        return {}
    layers = [k for k in layers if network.shape(k)["heads"] and network.shape(k)["side_by_side"]]
    reading = MaskedReading(network, activations, sequence, int(readers.max()) + 1)
    chosen = chosen[:, : reading.length]
    pieces: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {number: [] for number in layers}
    for at in spans(len(readers), reading.room // 2) if layers else ():
        for number, found in (yield from reading.weigh(layers, readers[at], chosen[at])).items():
            pieces[number].append(found)
        network.advance(at.stop - at.start)
    joined = {}
    for number, parts in pieces.items():
        if sum(len(weights) for weights, _ in parts) == len(readers):
            joined[number] = (torch.cat([w for w, _ in parts]), torch.cat([v for _, v in parts]))
    return joined


class MaskedReading:
    """Passes over one sequence, in which copies of the readers' rows follow it."""

    def __init__(
        self, network: Network, activations: Activations, sequence: int, length: int
    ) -> None:
        self.network, self.activations, self.sequence, self.length = (
            network,
            activations,
            sequence,
            length,
        )
        self.boost = BOOSTS[network.dtype.itemsize]
        self.hidden = torch.finfo(network.dtype).min
        self.room = max(LEAST_ROWS_IN_A_PASS, length // 2)
        spare = network.architecture["max_length"] - length - 1
        if spare > 2 * len(LADDER):  # a mixer may have tables of the model's length
            self.room = min(self.room, spare)

    def weigh(
        self, layers: list[int], readers: torch.Tensor, chosen: torch.Tensor
    ) -> Work[dict[int, tuple[torch.Tensor, torch.Tensor]]]:
        def alone_and_rest(own: torch.Tensor) -> torch.Tensor:
            is_source = chosen.to(own.device)
            alone = torch.where(is_source, own + self.boost, self.hidden)
            both = torch.stack([alone, torch.where(is_source, self.hidden, own)])
            return torch.nn.functional.pad(both, (0, 1), value=self.hidden)

        found = {}
        for number, heads in (yield from self._run(layers, readers, alone_and_rest)).items():
            output, alone, rest = heads
            line, beyond = alone - rest, output - rest
            weights = (beyond * line).sum(-1) / line.square().sum(-1)
            size = torch.maximum(alone.norm(dim=-1), rest.norm(dim=-1))
            off_line = (beyond - weights.nan_to_num(0)[..., None] * line).norm(dim=-1)
            is_softmax = off_line <= RERUN_TOLERANCE[self.network.dtype.itemsize] * size
            is_told = line.norm(dim=-1) > LEAST_CONTRAST * size
            untold = (~is_told).any(1).nonzero()[:, 0].cpu()
            for at in spans(len(untold), self.room // (2 * len(LADDER) + 1)) if len(untold) else ():
                some = untold[at]
                measured = yield from self._by_yardstick(
                    number, readers[some], chosen[some], rest[some]
                )
                weights[some] = weights[some].where(is_told[some], measured)
            weights = weights.where(is_softmax, torch.nan)
            found[number] = (weights, weights[..., None] * alone)
        return found

    def _by_yardstick(
        self, number: int, readers: torch.Tensor, chosen: torch.Tensor, rest: torch.Tensor
    ) -> Work[torch.Tensor]:
        def beside_the_yardstick(own: torch.Tensor) -> torch.Tensor:
            without_sources = torch.where(chosen.to(own.device), self.hidden, own)
            variants = [(mask, bias) for mask in (own, without_sources) for bias in LADDER]
            variants.append((torch.full_like(own, self.hidden), 4 * LADDER[-1]))
            pad = torch.nn.functional.pad
            return torch.stack([pad(mask, (0, 1), value=bias) for mask, bias in variants])

        found = yield from self._run([number], readers, beside_the_yardstick)
        if number not in found:
            return torch.full_like(rest[..., 0], torch.nan)
        output, *mixed, yardstick = found[number]
        log_totals, clearest = [], []
        for plain, ladder in ((output, mixed[: len(LADDER)]), (rest, mixed[len(LADDER) :])):
            line = yardstick - plain
            shares = ((torch.stack(ladder) - plain) * line).sum(-1) / line.square().sum(-1)
            distance, rung = (shares - 0.5).abs().min(0)
            share = shares.gather(0, rung[None])[0].clamp(1e-6, 1 - 1e-6)
            log_totals.append(torch.tensor(LADDER, device=rung.device)[rung] - share.logit())
            clearest.append(distance)
        weights = 1 - (log_totals[1] - log_totals[0]).exp()
        return weights.where(clearest[0] < 0.49, torch.nan)

    def _run(
        self, layers: list[int], readers: torch.Tensor, masks: Masks
    ) -> Work[dict[int, torch.Tensor]]:
        """By layer, the heads' true outputs and then each variant's, [1 + variant, n, H, D]."""
        yield steered_pass([self.activations.sequences[self.sequence][: self.length]])
        found = {}
        for number in range(1, self.network.depth + 1):
            if number not in layers:
                self.network.skip([number], 1, self.length)
            elif (heads := self._within_layer(number, readers, masks)) is not None:
                found[number] = heads
        return found

    def _within_layer(
        self, number: int, readers: torch.Tensor, masks: Masks
    ) -> torch.Tensor | None:
        network, activations, length = self.network, self.activations, self.length
        own = (slice(self.sequence, self.sequence + 1), slice(length))
        others = {key: each[own] for key, each in activations.token_inputs[number].items()}
        Site(network, number - 1).set(activations.states[number - 1][own].clone(), others)
        mixer = Mixer(network, number, length)
        heads = (
            self._heads(mixer, readers.to(mixer.y.device), masks) if mixer.takes_masks() else None
        )
        network.layer(number).output = network.placeholder(number, 1, length)
        return heads

    def _heads(self, mixer: Mixer, readers: torch.Tensor, masks: Masks) -> torch.Tensor | None:
        length, y = self.length, mixer.y
        prefix = torch.arange(length, device=y.device)
        causal = mixer.additive_mask(prefix)[0]  # [1 or H, T, T]
        edits = self.activations.edits_at(
            mixer.number, Rows([list(range(length))], [self.sequence])
        )
        if (hidden := edits.hidden(mixer.shape["heads"], length)) is not None:
            causal = masked(causal, hidden.transpose(0, 1).to(y.device), y.dtype)
        variants = torch.stack([masks(each[readers]) for each in causal])
        slots = torch.cat([prefix, prefix[:1], readers.repeat(variants.shape[1])])
        if not mixer.has_room(len(slots)):
            return None
        mask = y.new_full((1, len(causal), len(slots), len(slots)), self.hidden)
        mask[0, :, :length, :length], mask[0, :, length, length] = causal, 0
        mask[0, :, length + 1 :, : length + 1] = variants.flatten(1, 2)
        line = y[:, slots]
        line[:, length] = -y[:, 0].flip(-1)  # the yardstick, which is like no token
        mixed = mixer.heads_within_the_pass(line, slots, mask).float()
        mixed = mixed.view(len(slots), mixer.shape["heads"], -1)
        copies = mixed[length + 1 :].unflatten(0, (-1, len(readers)))
        sees_any = (variants > self.hidden / 2).any(-1).movedim(0, -1)
        return torch.cat([mixed[readers][None], copies.where(sees_any[..., None], 0)])
