"""The weight that an attention which we cannot open gives some sources, found by masks.

With ``alone`` a head's output when it sees those sources alone, and ``rest`` when it sees all else,

    output = weight * alone + (1 - weight) * rest

holds for any softmax, with a sink or a gate too. A mixer for which it fails has no weights.

Where the two are alike, as between repeats of a token, that says nothing, and the row is
*doubtful*. A reference token then tells the softmax's denominator: from the share that it gets
beside all that the row sees, and beside the rest alone, follows 1 - weight.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..compare import RERUN_TOLERANCE
from ..network import Network
from ..passes.masking import masked
from ..passes.running import steered_pass
from ..passes.site import Site
from ..rows import Rows, spans
from .extra_rows import ExtraRows
from .mixing import Mixer, rows_in_a_line

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Attended
    from .extra_rows import Copies


# Added to the sources' scores, by bytes a number. A sink beside them then errs by exp(-boost).
BOOSTS = {2: 8.0, 4: 16.0, 8: 16.0}
# Values that differ by less than this share cannot show which was read.
LEAST_CONTRAST = 0.01
# The reference token's own score is unknown, so each of these is added to it in turn.
BIASES = [float(bias) for bias in range(-32, 33, 4)]
ROWS_FOR_A_DOUBTFUL_ONE = 2 * len(BIASES) + 1
TINY = 1e-30


class SourceWeights:
    """For n rows, of which it adds copies under several masks to some extra rows.

    ``masks`` and ``chosen`` are [n, H or 1, T]: the rows' own masks, and their sources.
    """

    def __init__(
        self,
        extra: ExtraRows,
        rows: Copies,
        masks: torch.Tensor,
        chosen: torch.Tensor,
        doubtful: list[int],
    ) -> None:
        self.extra = extra
        self.rows = rows
        self.doubtful = doubtful
        self.dtype = masks.dtype
        hidden = extra.hidden
        alone = torch.where(chosen, masks + BOOSTS[self.dtype.itemsize], hidden)
        rest = torch.where(chosen, hidden, masks)
        self.sees_source = (alone > hidden / 2).any(-1)
        self.sees_rest = (rest > hidden / 2).any(-1)
        self.alone = self._add(slice(None), alone, hidden)
        self.rest = self._add(slice(None), rest, hidden)
        if doubtful:
            self.beside_all = [self._add(doubtful, masks, bias) for bias in BIASES]
            self.beside_rest = [self._add(doubtful, rest, bias) for bias in BIASES]
            self.reference = self._add(doubtful, torch.full_like(masks, hidden), 4 * BIASES[-1])

    def found(self, output: torch.Tensor, of_rows: torch.Tensor) -> Attended:
        """The weights [n, H], NaN where they cannot be told, and the weighted values [n, H, D].

        ``output`` [n, H * D] is the rows' under their own masks, and ``of_rows`` all extra rows'.
        """
        heads = self.extra.mixer.shape["heads"]
        output = output.float().unflatten(-1, (heads, -1))
        of_rows = of_rows.float().unflatten(-1, (heads, -1))
        alone = of_rows[self.alone].where(self.sees_source[..., None], 0)
        rest = of_rows[self.rest].where(self.sees_rest[..., None], 0)
        weights = _share(output, rest, alone)
        size = torch.maximum(alone.norm(dim=-1), rest.norm(dim=-1))
        miss = (output - torch.lerp(rest, alone, weights[..., None])).norm(dim=-1)
        is_softmax = miss <= RERUN_TOLERANCE[self.dtype.itemsize] * size
        is_told = (alone - rest).norm(dim=-1) > LEAST_CONTRAST * size
        if some := self.doubtful:
            of_all, is_clear = self._log_total(output[some], of_rows, self.beside_all)
            of_rest, _ = self._log_total(rest[some], of_rows, self.beside_rest)
            weights[some] = weights[some].where(is_told[some], 1 - (of_rest - of_all).exp())
            is_told[some] |= is_clear
        weights = weights.where(self.sees_source, 0)
        is_known = (is_told & is_softmax) | ~self.sees_source
        return weights.where(is_known, torch.nan), weights[..., None] * alone

    def _add(self, which: slice | list[int], masks: torch.Tensor, reference: float) -> slice:
        owners, positions, y = (each[which] for each in self.rows)
        with_reference = torch.nn.functional.pad(masks[which], (0, 1), value=reference)
        return self.extra.add(owners, positions, y, with_reference)

    def _log_total(
        self, without: torch.Tensor, of_rows: torch.Tensor, places: list[slice]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The log of a softmax's denominator, less the reference token's score, and if it is clear.

        It is read at the bias under which that token's share is nearest to a half.
        """
        beside = torch.stack([of_rows[place] for place in places])
        shares = _share(beside, without, of_rows[self.reference])
        distance, nearest = (shares - 0.5).abs().min(0)
        share = shares.gather(0, nearest[None])[0].clamp(1e-6, 1 - 1e-6)
        return share.new_tensor(BIASES)[nearest] - share.logit(), distance < 0.49


def _share(mixture: torch.Tensor, start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    """How far along the line from ``start`` to ``end`` a mixture of the two lies."""
    line = end - start
    return ((mixture - start) * line).sum(-1) / line.square().sum(-1).clamp_min(TINY)


def weights_by_masks(
    network: Network,
    activations: Activations,
    layers: list[int],
    sequence: int,
    readers: torch.Tensor,
    sources: torch.Tensor,
) -> Work[dict[int, Attended]]:
    """What each of n readers in one sequence reads at its source, in the layers that can tell."""
    layers = [k for k in layers if network.has_heads(k) and network.shape(k)["side_by_side"]]
    length = int(readers.max()) + 1
    room = rows_in_a_line(length)
    pieces: dict[int, list[Attended]] = {number: [] for number in layers}
    for at in spans(len(readers), room // 2) if layers else ():
        links = (readers[at], sources[at])
        found = yield from _one_pass(network, activations, layers, sequence, *links, False)
        for number, (weights, values) in found.items():
            doubtful = weights.isnan().any(1).nonzero()[:, 0].cpu()
            for some in spans(len(doubtful), room // (ROWS_FOR_A_DOUBTFUL_ONE + 2)):
                rows = doubtful[some]
                links = (readers[at][rows], sources[at][rows])
                finer = yield from _one_pass(network, activations, [number], sequence, *links, True)
                if number in finer:
                    weights[rows], values[rows] = finer[number]
            pieces[number].append((weights, values))
        network.advance(at.stop - at.start)
    return {
        number: (torch.cat([w for w, _ in parts]), torch.cat([v for _, v in parts]))
        for number, parts in pieces.items()
        if sum(len(weights) for weights, _ in parts) == len(readers)
    }


def _one_pass(
    network: Network,
    activations: Activations,
    layers: list[int],
    sequence: int,
    readers: torch.Tensor,
    sources: torch.Tensor,
    are_doubtful: bool,
) -> Work[dict[int, Attended]]:
    """Only these layers run, each from the recorded state before it."""
    length = int(readers.max()) + 1
    own = (slice(sequence, sequence + 1), slice(length))
    rows = Rows([list(range(length))], [sequence])
    yield steered_pass([activations.sequences[sequence][:length]])
    found = {}
    for number in range(1, network.depth + 1):
        if number not in layers:
            network.skip([number], 1, length)
            continue
        others = {key: each[own] for key, each in activations.token_inputs[number].items()}
        Site(network, number - 1).set(activations.states[number - 1][own].clone(), others)
        mixer = Mixer(network, number, length)
        if mixer.takes_masks():
            y = mixer.y
            causal = mixer.causal_mask()
            edits = activations.edits_at(number, rows)
            if (hidden := edits.links("scores", mixer.shape["heads"], length)) is not None:
                causal = masked(causal, hidden.transpose(0, 1).to(y.device), y.dtype)
            extra = ExtraRows(mixer, y, causal)
            positions = readers.to(y.device)
            chosen = (sources[:, None, None] == torch.arange(length, device="cpu")).to(y.device)
            doubtful = list(range(len(readers))) if are_doubtful else []
            copies = (0 * positions, positions, y[0, positions])
            masks = causal[:, positions].transpose(0, 1)
            weights = SourceWeights(extra, copies, masks, chosen, doubtful)
            if extra.arrange():
                of_prefix, of_rows = extra.run()
                mixer.give(torch.zeros_like(y))
                found[number] = weights.found(of_prefix[0, positions], of_rows)
        network.layer(number).output = network.placeholder(number, 1, length)
    return found
