"""Readings of a batch, reduced to a few numbers for each state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..cpu import largest, rows_in_cache
from ..network import Near, Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..rows import Rows, spans
from ..transport.methods import carry, method_named
from ..watched import Watched

if TYPE_CHECKING:
    from typing import Literal, TypedDict, TypeVar

    from ..protocols import Work
    from ..types import SentEdits

    Statistic = Literal[
        "ids", "probs", "kl", "entropy", "log_next", "probability", "rank", "coefficient"
    ]
    Statistics = dict[Statistic, torch.Tensor]  # [S, N, ...]
    OfOutput = Literal["ids", "greedy", "probs", "log_next", "log_tracked"]
    Output = dict[OfOutput, torch.Tensor]  # [N, ...]
    Key = TypeVar("Key")

    class Readings(TypedDict):
        methods: dict[str, Statistics]
        output: Output
        unedited: Output | None


def read(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    following: list[list[int]],
    tracked: list[list[list[int]]],
    layers: list[int],
    methods: list[str],
    top_k: int,
    edits: SentEdits,
    through_edits: bool,
    is_listed: torch.Tensor | None,
    judges: bool,
) -> Work[Readings]:
    """Read the layers at these positions, by each method.

    ``following`` has a set of tokens for each row, and ``tracked`` sets for each sequence.
    ``is_listed`` [V] says which tokens may be among the top ones. With ``judges``, an edited
    batch also gets the "unedited" output, which tells whether the model gets a prompt right.
    """
    loaded = yield from load_edits(network, edits)
    carriers = [method_named(network, name) for name in methods]
    needed = {layer for method in carriers for layer in method.true_layers(layers)}
    activations = yield from run_pass(network, sequences, Record(needed), loaded)
    activations.carries_edits = through_edits

    rows = Rows(positions)
    watched = Watched(rows, following, tracked, network.devices[network.depth])
    reducer = Reducer(network, activations, rows, watched, top_k, is_listed)
    pieces = yield from carry(carriers, activations, layers, rows, reducer.summarise)
    by_method = {method: concatenate(piece, 0) for method, piece in pieces.items()}
    output, unedited = reducer.output_tokens(), None
    if judges and activations.edits:
        plain = yield from run_pass(network, sequences, Record())
        unedited = Reducer(network, plain, rows, watched, 1, None).output_tokens()
    return {"methods": by_method, "output": output, "unedited": unedited}


class Reducer:
    """Runs the head in chunks, so no array of layers by positions by vocabulary exists."""

    def __init__(
        self,
        network: Network,
        activations: Activations,
        rows: Rows,
        watched: Watched,
        top_k: int,
        is_listed: torch.Tensor | None,
    ) -> None:
        self.network, self.activations, self.rows, self.top_k = network, activations, rows, top_k
        self.watched, device = watched, network.devices[network.depth]
        self.is_listed = None if is_listed is None else is_listed.to(device)
        self.chunks = spans(rows.count, network.budget.head_rows)
        self._output: tuple[slice, torch.Tensor, torch.Tensor] | None = None
        self._buffers: dict[str, torch.Tensor] = {}
        self._top: dict[int, Output] = {}

    def summarise(self, finals: torch.Tensor) -> Statistics:
        by_rows = []
        for at in self.chunks:
            together = self.network.budget.head_rows // (at.stop - at.start)
            by_starts = [self._chunk(finals[some, at], at) for some in spans(len(finals), together)]
            by_rows.append(concatenate(by_starts, 0))
        return concatenate(by_rows, 1)

    def output_tokens(self) -> Output:
        for at in self.chunks:
            if at.start not in self._top:
                self._true(at)
        return concatenate([self._top[at.start] for at in self.chunks], 0)

    def _true(self, at: slice) -> tuple[torch.Tensor, torch.Tensor]:
        if self._output is None or self._output[0] != at:
            finals = self.rows.take(self.activations.states[self.network.depth])[at]
            self._near = Near(self.network, finals)
            log_true = self.network.output(self.activations, self.rows, at, self._near)
            # A user's function may have masked tokens with -inf, and 0 * inf is NaN.
            self._output = (at, log_true.clamp_min(-1e30), log_true.exp())
            probs, ids = self._output[2].topk(self.top_k)
            log_watched = self.watched.total(self._output[1], at)
            greedy = ids[:, 0]
            if self.network.is_half():  # its own rounding may tie tokens that ours tells apart
                greedy = self.network.own_output(self.activations, self.rows, at).argmax(-1)
            self._top[at.start] = {
                "ids": ids.int(),
                "greedy": greedy.int(),
                "probs": probs,
                "log_next": log_watched[:, 0],
                "log_tracked": log_watched[:, 1:],
            }
        return self._output[1:]

    def _chunk(self, finals: torch.Tensor, at: slice) -> Statistics:
        """On a CPU, a few rows at a time, so that the many passes over them stay in its cache."""
        log_true, true = self._true(at)
        logits = self._near.logits(finals, self._buffers)
        most, by_rows = rows_in_cache(logits), []
        for rows in spans(logits.shape[1], most):
            groups = spans(len(logits), most // (rows.stop - rows.start))
            among_all = slice(at.start + rows.start, at.start + rows.stop)
            of_rows = (log_true[rows], true[rows], among_all)
            by_rows.append(
                concatenate([self._reduce(logits[g, rows], *of_rows) for g in groups], 0)
            )
        return concatenate(by_rows, 1)

    def _reduce(
        self,
        logits: torch.Tensor,
        log_true: torch.Tensor,
        true: torch.Tensor,
        rows: slice,
    ) -> Statistics:
        coefficients = self.watched.total(logits, rows) - logits.mean(-1, keepdim=True)
        log_probs = self.network.log_probabilities(logits)
        scratch = logits

        listed = (
            log_probs if self.is_listed is None else log_probs.where(self.is_listed, -torch.inf)
        )
        top, ids = largest(listed, self.top_k)
        log_watched = self.watched.total(log_probs, rows)
        above = [
            torch.gt(log_probs, column[..., None], out=scratch).sum(-1)
            for column in self.watched.best(log_probs, rows).unbind(-1)
        ]
        kl = torch.sub(log_true, log_probs, out=scratch).mul_(true).sum(-1)
        entropy = -torch.exp(log_probs, out=scratch).mul_(log_probs).sum(-1)
        return {
            "ids": ids.int(),
            "probs": top.exp(),
            "kl": kl.clamp_min(0),
            "entropy": entropy,
            "log_next": log_watched[..., 0],
            "probability": log_watched.exp(),
            "rank": torch.stack(above, dim=-1) + 1,
            "coefficient": coefficients,
        }


def concatenate(pieces: list[dict[Key, torch.Tensor]], axis: int) -> dict[Key, torch.Tensor]:
    return {name: torch.cat([piece[name] for piece in pieces], axis) for name in pieces[0]}
