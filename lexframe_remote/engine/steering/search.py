"""Searches for a move. Derivatives at some order propose, and the real model tries each step."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..derivatives.base import Derivatives, Origin
from ..derivatives.fisher import Harm
from ..derivatives.vocabulary import Unembedding
from ..regression import precise
from .goals import Goal

if TYPE_CHECKING:
    from ..protocols import Work

# Chosen on validation text: a round closes at most this many logits of the gap.
STRIDE = 3.0
MOST_ROUNDS = 10
# A gap below this is left to the last search, and a harm below this is worth no further round.
SMALL_GAP, SMALL_HARM = 0.3, 0.02
# The length of a probe, in units of |x|, by bytes a number. Half precision needs a long one.
PROBES = {2: 0.03, 4: 0.003, 8: 0.003}
SHARES_TRIED = (2.0, 1.4, 1.0, 0.7, 0.5, 0.25, 0.1)
REPAIRS_TRIED = (1.0, 0.5, 0.25, 0.0)


class Point:
    """A move [d], and the real model's logits under it."""

    def __init__(self, move: torch.Tensor, logits: torch.Tensor) -> None:
        self.move, self.logits = move, logits


def unmoved(goal: Goal) -> Point:
    return Point(torch.zeros_like(goal.judge.x), goal.judge.first)


def newton_step(
    goal: Goal, point: Point, directions: torch.Tensor, wanted: torch.Tensor
) -> Work[Point]:
    """Nearer to the ``wanted`` values, along the directions [k, d], or else the point itself."""
    judge = goal.judge
    length = PROBES[judge.network.dtype.itemsize] * judge.x.norm()
    probes = length * torch.nn.functional.normalize(directions, dim=1)
    now = goal.values(point.logits)
    slopes = goal.values((yield from judge.logits(point.move + probes))) - now
    step = (precise(wanted - now) @ torch.linalg.pinv(precise(slopes))).float().to(probes) @ probes
    moves = judge.within_reach(point.move + step.new_tensor(SHARES_TRIED)[:, None] * step)
    logits = yield from judge.logits(moves)
    misses = (goal.values(logits) - wanted).norm(dim=-1)
    best = int(misses.argmin())
    return Point(moves[best], logits[best]) if misses[best] < (now - wanted).norm() else point


def meet(goal: Goal, point: Point, directions: torch.Tensor, within: list[float]) -> Work[Point]:
    """Newton's method, until each value is ``within`` that of its goal or none comes nearer."""
    for _ in range(MOST_ROUNDS):
        misses = (goal.values(point.logits) - goal.wanted).abs()
        if bool((misses <= misses.new_tensor(within)).all()):
            break
        before, point = point, (yield from newton_step(goal, point, directions, goal.wanted))
        if point is before:
            break
    return point


def with_least_harm(
    goal: Goal, derivatives: Derivatives, origin: Origin
) -> Work[tuple[Point, torch.Tensor, int]]:
    """A point near the goal, the directions that lead on from it, and the number of rounds.

    Each round takes the readouts anew, repairs the held tokens, and closes a share of the gap.
    """
    judge, point, count = goal.judge, unmoved(goal), len(goal.tokens)
    network, held = judge.network, judge.all_but(goal.tokens)
    unembedding = Unembedding(derivatives, goal.tokens)
    rounds, was_near = 0, False
    while True:
        log_now = network.log_probabilities(point.logits)
        harm = Harm(judge.log_first, log_now, held)
        cotangents = unembedding.with_mixtures(harm.mixtures())
        (pulled,) = yield from derivatives.pull_back(origin, cotangents, torch.clone, point.move)
        groups = pulled[count:]
        readouts = goal.readouts(pulled[:count], groups[log_now[harm.likeliest].argmax()])
        directions, before = harm.least(groups, readouts), point
        if rounds:
            point = yield from _repaired(goal, point, harm.repair(groups, readouts, directions))
        now = goal.values(point.logits)
        share = min(1.0, STRIDE / max(_gap(goal, point), SMALL_GAP))
        point = yield from newton_step(goal, point, directions, now + share * (goal.wanted - now))
        rounds, is_near = rounds + 1, _gap(goal, point) < SMALL_GAP
        is_done = is_near and (was_near or judge.kl(point.logits, goal.tokens) < SMALL_HARM)
        if is_done or point is before or rounds == MOST_ROUNDS:
            return point, directions, rounds
        was_near = is_near


def _repaired(goal: Goal, point: Point, repair: torch.Tensor) -> Work[Point]:
    """As much of the repair as helps. At a finite order it may be none."""
    moves = goal.judge.within_reach(point.move + repair.new_tensor(REPAIRS_TRIED)[:, None] * repair)
    logits = yield from goal.judge.logits(moves)
    best = int(goal.judge.kl(logits, goal.tokens).argmin())
    return Point(moves[best], logits[best]) if REPAIRS_TRIED[best] else point


def _gap(goal: Goal, point: Point) -> float:
    return float((goal.wanted - goal.values(point.logits)).abs().max())
