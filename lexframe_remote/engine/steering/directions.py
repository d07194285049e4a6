"""A token's directions at a state, each a class. The client's table of directions names them.

readout  b(v) = J^T (w_v - w_mean)
basis    s(v) = argmin |J delta - (W^T W)^-1 w_v|^2 + damping |delta|^2, with b(v) . s(v) = 1
fisher   raises log p(v), with the least KL among the other tokens: see ``derivatives/fisher``
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..derivatives.base import Derivatives, Origin
from ..derivatives.choice import checked_derivatives
from ..derivatives.fisher import Harm
from ..derivatives.solvers import damping_for, exact, lsmr
from ..derivatives.vocabulary import Unembedding
from ..network import Network
from ..regression import precise
from .goals import Flip, Goal
from .search import Point, unmoved, with_least_harm

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from ..protocols import Work
    from ..types import Solver

    class DirectionSettings(TypedDict):
        """``found_by`` is a class of this module. A basis has a solver, and may know its Gram."""

        found_by: Callable[..., Direction]
        solver: Solver | None
        gram_inverse: torch.Tensor | None
        wants_gram: bool  # back, if it has to be made

    class Derived(TypedDict):
        derivatives: list[str]
        gram_inverse: NotRequired[torch.Tensor]


class Direction:
    """A subclass gives ``vectors``. One that steers by more than a line also overrides the rest."""

    def __init__(self, derivatives: Derivatives, settings: DirectionSettings) -> None:
        self.derivatives = derivatives
        self.settings = settings
        self.made_gram: torch.Tensor | None = None

    def vectors(self, tokens: list[int], origin: Origin) -> Work[torch.Tensor]:
        """[S, tokens, d]"""
        raise NotImplementedError

    def toward(self, goal: Flip, top: int, origin: Origin) -> Work[tuple[torch.Tensor, int]]:
        """A move [d] along which the goal's token passes the ``top`` one, and the rounds taken."""
        (vectors,) = yield from self.vectors([*goal.tokens, top], origin)
        return vectors[0] - vectors[1], 1

    def approach(self, goal: Goal, origin: Origin) -> Work[tuple[Point, torch.Tensor, int]]:
        """A point from which to meet a goal, the directions [k, d] to go, and the rounds taken."""
        (vectors,) = yield from self.vectors(goal.tokens, origin)
        return unmoved(goal), vectors, 1

    def derived(self) -> Derived:
        """What an answer says of how the vectors were made."""
        derived: Derived = {"derivatives": self.derivatives.names()}
        if self.settings["wants_gram"] and self.made_gram is not None:
            derived["gram_inverse"] = self.made_gram
        return derived


class ReadoutDirection(Direction):
    def vectors(self, tokens: list[int], origin: Origin) -> Work[torch.Tensor]:
        centred = Unembedding(self.derivatives, tokens).centred
        return self.derivatives.pull_back(origin, centred, torch.clone)


class BasisDirection(Direction):
    def vectors(self, tokens: list[int], origin: Origin) -> Work[torch.Tensor]:
        known = self.settings["gram_inverse"]
        unembedding = Unembedding(self.derivatives, tokens, makes_gram=known is None)
        self.made_gram = unembedding.gram_inverse
        gram_inverse = self.made_gram if known is None else known
        assert gram_inverse is not None
        rows, device = precise(unembedding.rows), unembedding.rows.device
        targets = rows @ gram_inverse.to(rows)

        def solve(pulled: torch.Tensor) -> torch.Tensor:
            if not pulled.any():  # a later edit overwrites the state, so no move gets past it
                return torch.zeros_like(unembedding.rows)
            jacobian = precise(pulled)
            problem = (jacobian, targets, damping_for(jacobian, targets))
            if self.settings["solver"] == "exact":
                delta = exact(*problem)
            else:
                # How far 30 steps get depends on the precision, and the authors' is float32.
                delta = precise(lsmr(problem[0].float(), problem[1].float(), problem[2].float()))
            gain = (precise(unembedding.centred) @ jacobian * delta).sum(1, keepdim=True)
            return (delta / gain).float().to(device)

        return self.derivatives.pull_back(origin, torch.eye(rows.shape[1], device=device), solve)


class FisherDirection(Direction):
    def vectors(self, tokens: list[int], origin: Origin) -> Work[torch.Tensor]:
        """A token's own row may stay among the held ones, since it only scales its direction."""
        activations = origin.activations
        log_first = self.derivatives.network.output(activations, activations.last_rows())[0]
        harm = Harm(log_first, log_first, torch.ones_like(log_first, dtype=torch.bool))

        def solve(pulled: torch.Tensor) -> torch.Tensor:
            own, groups = pulled[: len(tokens)], pulled[len(tokens) :]
            return harm.least(groups, own - harm.shares.to(groups) @ groups)

        cotangents = Unembedding(self.derivatives, tokens).with_mixtures(harm.mixtures())
        return self.derivatives.pull_back(origin, cotangents, solve)

    def toward(self, goal: Flip, top: int, origin: Origin) -> Work[tuple[torch.Tensor, int]]:
        point, directions, rounds = yield from self.approach(goal, origin)
        return point.move if point.move.any() else directions[0], rounds

    def approach(self, goal: Goal, origin: Origin) -> Work[tuple[Point, torch.Tensor, int]]:
        return with_least_harm(goal, self.derivatives, origin)


def direction_of(network: Network, settings: DirectionSettings) -> Work[Direction]:
    return settings["found_by"]((yield from checked_derivatives(network)), settings)
