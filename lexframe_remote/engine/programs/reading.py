"""Readings of a batch, reduced to a few numbers for each state."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..carrying import carry
from ..forward import Truth
from ..network import Network
from ..rows import Rows, spans
from ..sources import edited_pass, with_sources
from ..targets import of_members, padded_sets

if TYPE_CHECKING:
    from ..types import Answer, EditStep, Work

NUMBERS_IN_CACHE = 800_000
BLOCK = 128


def read(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    watched: list[list[list[int]]],
    layers: list[int],
    methods: list[str],
    top_k: int,
    edits: list[EditStep],
    functions: list[Any],
    is_listed: torch.Tensor | None = None,
) -> Work[Answer]:
    """Statistics [S, N, ...] by method, and of the "output".

    ``watched`` has each row's sets. ``is_listed`` [V] says which tokens may be among the top ones.
    """
    edits = yield from with_sources(network, edits)
    transported = any(network.orders[method] is not None for method in methods)
    needed = network.layers_from(layers[0]) if transported else layers
    truth = yield from edited_pass(network, sequences, needed, edits, functions)

    rows = Rows(positions)
    summariser = Summariser(network, truth, rows, watched, top_k, is_listed)
    pieces = yield from carry(network, truth, layers, rows, methods, summariser.summarise)
    readings = {method: _concatenate(piece, 0) for method, piece in pieces.items()}
    return {**readings, "output": summariser.output_tokens()}


class Summariser:
    """Runs the head in chunks, so no array of layers by positions by vocabulary exists."""

    def __init__(
        self,
        network: Network,
        truth: Truth,
        rows: Rows,
        watched: list[list[list[int]]],
        top_k: int,
        is_listed: torch.Tensor | None,
    ) -> None:
        self.network, self.truth, self.rows, self.top_k = network, truth, rows, top_k
        self.watched = padded_sets(watched, network.devices[network.depth])
        self.is_listed = None if is_listed is None else is_listed.to(self.watched.device)
        self.chunks = spans(rows.count, network.limits["head_rows"])
        self._output: Any = (None,)
        self._buffers: dict[str, torch.Tensor] = {}
        self._top: dict[int, dict[str, torch.Tensor]] = {}

    def summarise(self, finals: torch.Tensor) -> dict[str, torch.Tensor]:
        by_rows = []
        for at in self.chunks:
            together = self.network.limits["head_rows"] // (at.stop - at.start)
            by_starts = [self._chunk(finals[some, at], at) for some in spans(len(finals), together)]
            by_rows.append(_concatenate(by_starts, 0))
        return _concatenate(by_rows, 1)

    def output_tokens(self) -> dict[str, torch.Tensor]:
        return _concatenate([self._top[at.start] for at in self.chunks], 0)

    def _true(self, at: slice) -> tuple[torch.Tensor, torch.Tensor]:
        if self._output[0] != at:
            log_true = self.truth.output(self.network, self.rows, at)
            # A user's function may have masked tokens with -inf, and 0 * inf is NaN.
            self._output = (at, log_true.clamp_min(-1e30), log_true.exp())
            probs, ids = self._output[2].topk(self.top_k)
            log_next = of_members(log_true, self.watched[at, :1]).logsumexp(-1)[..., 0]
            self._top[at.start] = {"ids": ids.int(), "probs": probs, "log_next": log_next}
        return self._output[1:]

    def _chunk(self, finals: torch.Tensor, at: slice) -> dict[str, torch.Tensor]:
        """On a CPU, a few rows at a time, so that the many passes over them stay in its cache."""
        per_row = (*self._true(at), self.watched[at])
        logits = self.network.logits(finals, self._buffers)
        most = (
            NUMBERS_IN_CACHE // logits.shape[-1] if logits.device.type == "cpu" else logits.numel()
        )
        by_rows = []
        for rows in spans(logits.shape[1], most):
            groups = spans(len(logits), most // (rows.stop - rows.start))
            of_rows = [each[rows] for each in per_row]
            by_rows.append(
                _concatenate([self._reduce(logits[g, rows], *of_rows) for g in groups], 0)
            )
        return _concatenate(by_rows, 1)

    def _reduce(
        self,
        logits: torch.Tensor,
        log_true: torch.Tensor,
        true: torch.Tensor,
        watched: torch.Tensor,
    ) -> dict[str, torch.Tensor]:
        coefficients = of_members(logits, watched).logsumexp(-1) - logits.mean(-1, keepdim=True)
        log_probs = self.network.log_probabilities(logits)
        scratch = logits

        listed = (
            log_probs if self.is_listed is None else log_probs.where(self.is_listed, -torch.inf)
        )
        top, ids = _largest(listed, self.top_k)
        members = of_members(log_probs, watched)
        log_watched = members.logsumexp(-1)
        above = [
            torch.gt(log_probs, column[..., None], out=scratch).sum(-1)
            for column in members.amax(-1).unbind(-1)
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


def _largest(values: torch.Tensor, k: int) -> Any:
    """``topk``, but quicker: the k largest lie in the k blocks with the largest maxima."""
    if values.shape[-1] % BLOCK or values.shape[-1] < 8 * k * BLOCK:
        return values.topk(k)
    blocks = values.unflatten(-1, (-1, BLOCK)).amax(-1).topk(k).indices
    candidates = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=values.device)).flatten(-2)
    top, among = values.gather(-1, candidates).topk(k)
    return top, candidates.gather(-1, among)


def _concatenate(pieces: list[dict[str, torch.Tensor]], axis: int) -> dict[str, torch.Tensor]:
    return {name: torch.cat([piece[name] for piece in pieces], axis) for name in pieces[0]}
