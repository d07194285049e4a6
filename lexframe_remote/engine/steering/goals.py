"""What a move is to bring about, and the run of the real model that measures it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..network import Near, Network
from ..passes.nulls import MOST_NULLS, jitter
from ..rows import Rows
from ..targets import divergence
from ..transport.finishing import finish

if TYPE_CHECKING:
    from ..protocols import Work


class Judge:
    """The last token's state ``x`` after a layer, and the model's logits once that is moved."""

    def __init__(self, network: Network, activations: Activations, layer: int) -> None:
        self.network, self.activations, self.layer = network, activations, layer
        self.position = len(activations.sequences[0]) - 1
        final = activations.states[network.depth][0, -1:]
        self.near = Near(network, final)
        self._begin_at(self.near.logits(final)[0])
        self.x = activations.states[layer][0, -1].to(self.first)
        self.nulls = self.first[None]  # the logits after moves that are too small to matter

    def learn_rounding(self) -> Work[None]:
        """In half precision, the unmoved state must go the way of the moved ones."""
        if self.network.is_half():
            moves = [jitter(self.x, self.network.dtype, seed) for seed in range(MOST_NULLS)]
            found = yield from self._carried(torch.stack([0 * self.x, *moves]))
            self._begin_at(found[0])
            self.nulls = found[1:]

    def logits(self, moves: torch.Tensor) -> Work[torch.Tensor]:
        """[n, d] -> [n, V], before any soft cap."""
        logits = yield from self._carried(moves)
        if self.network.is_half():  # a product may round differently in a batch of another size
            logits[((self.x + moves).to(self.network.dtype) == self.x).all(-1)] = self.first
        return logits

    def tie(self) -> float:
        """How far apart the top logits can be, and still be equal as the model rounds them."""
        if not self.network.is_half():
            return 0.0
        scale = self.network.architecture["logit_scale"]
        exponent = math.frexp(float(self.first.max()) / scale)[1] - 1
        return scale * torch.finfo(self.network.dtype).eps * 2.0**exponent

    def _begin_at(self, logits: torch.Tensor) -> None:
        self.first, self.log_first = logits, self.network.log_probabilities(logits)

    def _carried(self, moves: torch.Tensor) -> Work[torch.Tensor]:
        rows = Rows([[self.position] * len(moves)])
        finals = yield from finish(
            self.network, self.activations, [self.layer], rows, lambda _: self.x + moves
        )
        return self.near.logits(finals[0])

    def within_reach(self, moves: torch.Tensor) -> torch.Tensor:
        """No move is longer than the state."""
        lengths = moves.norm(dim=-1, keepdim=True) / self.x.norm().clamp_min(1e-30)
        return moves / lengths.clamp_min(1)

    def all_but(self, tokens: list[int]) -> torch.Tensor:
        others = torch.ones_like(self.first, dtype=torch.bool)
        others[tokens] = False
        return others

    def kl(self, logits: torch.Tensor, without: list[int]) -> torch.Tensor:
        """From the first output, among the other tokens, renormalised."""
        others = self.all_but(without)
        after = self.network.capped(logits)[..., others].log_softmax(-1)
        return divergence(self.log_first[others].log_softmax(-1), after)


class Goal:
    """Some ``values`` of the logits are to reach those ``wanted``, by steering the ``tokens``."""

    def __init__(self, judge: Judge, tokens: list[int], wanted: list[float]) -> None:
        self.judge, self.tokens = judge, tokens
        self.wanted = torch.tensor(wanted, device=judge.x.device)

    def values(self, logits: torch.Tensor) -> torch.Tensor:
        """[..., V] -> [..., k]"""
        raise NotImplementedError

    def noise(self) -> float:
        """The root mean square of what rounding alone changes the values by."""
        if not self.judge.network.is_half():
            return 0.0
        changes = self.values(self.judge.nulls) - self.values(self.judge.first)
        return float(changes.square().mean().sqrt())

    def readouts(self, own: torch.Tensor, of_rival: torch.Tensor) -> torch.Tensor:
        """The values' gradients, from those of the tokens and of the best of the others."""
        raise NotImplementedError


class Flip(Goal):
    """One token's margin over its best rival."""

    def values(self, logits: torch.Tensor) -> torch.Tensor:
        return margin_of(self.judge, logits, self.tokens[0])[..., None]

    def readouts(self, own: torch.Tensor, of_rival: torch.Tensor) -> torch.Tensor:
        return own - of_rival


class Changes(Goal):
    """The change in each token's centred logit."""

    def values(self, logits: torch.Tensor) -> torch.Tensor:
        change = logits - self.judge.first
        return change[..., self.tokens] - change.mean(-1, keepdim=True)

    def readouts(self, own: torch.Tensor, of_rival: torch.Tensor) -> torch.Tensor:
        return own


def margin_of(judge: Judge, logits: torch.Tensor, token: int) -> torch.Tensor:
    capped = judge.network.capped(logits)
    return capped[..., token] - capped[..., judge.all_but([token])].amax(-1)
