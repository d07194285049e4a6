"""Steer the last token's state: to a new top token, or to stated changes of some logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..derivatives.base import Origin
from ..network import Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..steering.directions import direction_of
from ..steering.goals import Changes, Flip, Judge, margin_of
from ..steering.search import meet, unmoved
from ..transport.methods import method_named

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from ..protocols import Work
    from ..steering.directions import Derived, DirectionSettings
    from ..types import SentEdits

    class How(TypedDict):
        """``steps`` are the lengths, in units of |x|, at which the move found is shown."""

        layer: int
        method: str
        direction: DirectionSettings
        steps: list[float]
        top_k: int
        clearance: float  # times the noise, under which a goal cannot be told from rounding

    class Steps(TypedDict):
        """Of the move ``unit``, at each step. The top tokens start with the unmoved ones."""

        unit: torch.Tensor
        sides: torch.Tensor
        margins: torch.Tensor
        ids: torch.Tensor
        probs: torch.Tensor
        # A job of format version 2 has none of these.
        lengths: NotRequired[list[float]]
        kl: NotRequired[torch.Tensor]
        old_top: NotRequired[torch.Tensor]

    class Steered(Derived):
        toward: int
        top: int
        steps: Steps | None  # None if the token is the top one already
        chosen: NotRequired[int]  # the step of the edit, which older jobs may lack
        rounds: NotRequired[int]
        changes: NotRequired[torch.Tensor]
        noise: NotRequired[float]
        least_margin: NotRequired[float]  # below which the model's own rounding may undo a flip


# Between two steps, a margin is found by this many rows at a time.
FINER_STEPS, MOST_REFINEMENTS, CLOSE_MARGIN = 8, 3, 0.003


def steer(
    network: Network,
    ids: list[int],
    edits: SentEdits,
    members: list[int],
    margin: float,
    how: How,
) -> Work[Steered]:
    """Toward the likeliest member, or else the runner-up."""
    judge = yield from judge_of(network, ids, edits, how)
    top, runner_up = judge.log_first.topk(2).indices.tolist()
    toward = max(members, key=lambda token: float(judge.log_first[token]), default=runner_up)
    if toward == top:
        return {"toward": toward, "top": top, "steps": None, "derivatives": []}
    return (yield from flip(judge, toward, margin, how))


def flip(judge: Judge, toward: int, margin: float, how: How) -> Work[Steered]:
    """The move by which a token passes its best rival. A ``margin`` above 0 is landed on.

    Where no step is enough, the one that comes closest is chosen.
    """
    top = next(token for token in judge.log_first.topk(2).indices.tolist() if token != toward)
    goal = Flip(judge, [toward], [margin])
    least_margin = least_margin_of(goal, how)
    if least_margin > margin:
        goal = Flip(judge, [toward], [margin := least_margin])
    direction = yield from direction_of(judge.network, how["direction"])
    move, rounds = yield from direction.toward(goal, top, _origin(judge, how))
    lengths = list(how["steps"])
    unit = _as_long_as_the_state(judge, move)
    logits = yield from judge.logits(unit.new_tensor(lengths)[:, None] * unit)
    answer: Steered = {
        **direction.derived(),
        "toward": toward,
        "top": top,
        "steps": None,
        "rounds": rounds,
        "noise": goal.noise(),
        "least_margin": least_margin,
    }
    margins = goal.values(logits)[:, 0]
    reached = ((margins >= margin) & (margins > 0)).nonzero()[:, 0].tolist()
    answer["chosen"] = index = reached[0] if reached else int(margins.argmax())
    if margin > 0 and reached:
        between = (lengths[index - 1] if index else 0.0, lengths[index])
        lengths[index], logits[index] = yield from _landed(goal, unit, between, logits[index])
    answer["steps"] = _steps(judge, unit, lengths, logits, [toward], [toward, top], how["top_k"])
    return answer


def least_margin_of(goal: Flip, how: How) -> float:
    """What a token must lead by, so that the model's own rounding cannot undo that."""
    return goal.judge.tie() + how["clearance"] * goal.noise()


def change(
    network: Network,
    ids: list[int],
    edits: SentEdits,
    tokens: list[int],
    changes: list[float],
    within: list[float],
    how: How,
) -> Work[Steered]:
    """Each token's centred logit is to change by so much. The margins are of the first token."""
    judge = yield from judge_of(network, ids, edits, how)
    goal = Changes(judge, tokens, changes)
    point, rounds, noise = unmoved(goal), 0, goal.noise()
    derived: Derived = {"derivatives": []}
    if max(map(abs, changes)) >= how["clearance"] * noise:
        direction = yield from direction_of(network, how["direction"])
        point, directions, rounds = yield from direction.approach(goal, _origin(judge, how))
        point = yield from meet(goal, point, directions, [max(each, noise) for each in within])
        derived = direction.derived()
    unit, lengths = _as_long_as_the_state(judge, point.move), list(how["steps"])
    length = min(float(point.move.norm() / judge.x.norm().clamp_min(1e-30)), lengths[-1])
    chosen = next(index for index, each in enumerate(lengths) if each >= length)
    lengths[chosen] = length
    logits = yield from judge.logits(unit.new_tensor(lengths)[:, None] * unit)
    return {
        **derived,
        "noise": noise,
        "toward": tokens[0],
        "top": int(judge.log_first.argmax()),
        "steps": _steps(judge, unit, lengths, logits, tokens, tokens, how["top_k"]),
        "chosen": chosen,
        "rounds": rounds,
        "changes": goal.values(logits[chosen]),
    }


def judge_of(network: Network, ids: list[int], edits: SentEdits, how: How) -> Work[Judge]:
    needed = method_named(network, how["method"]).true_layers([how["layer"]])
    record = Record([*needed, *range(how["layer"], network.depth)])
    activations = yield from run_pass(
        network, [ids], record, (yield from load_edits(network, edits))
    )
    judge = Judge(network, activations, how["layer"])
    yield from judge.learn_rounding()
    return judge


def _origin(judge: Judge, how: How) -> Origin:
    return Origin(judge.activations, [judge.layer], method_named(judge.network, how["method"]))


def _as_long_as_the_state(judge: Judge, move: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize(move, dim=0, eps=1e-30) * judge.x.norm()


def _landed(
    goal: Flip, unit: torch.Tensor, between: tuple[float, float], logits: torch.Tensor
) -> Work[tuple[float, torch.Tensor]]:
    """The first length between two that has the margin, as the second has, and its logits."""
    low, high = between
    for _ in range(MOST_REFINEMENTS):
        if goal.values(logits) - goal.wanted < CLOSE_MARGIN:
            break
        lengths = torch.linspace(low, high, FINER_STEPS + 1, device="cpu").tolist()
        inner = yield from goal.judge.logits(unit.new_tensor(lengths[1:-1])[:, None] * unit)
        tried = torch.cat([inner, logits[None]])
        index = int((goal.values(tried)[:, 0] >= goal.wanted).nonzero()[0, 0])
        low, high, logits = lengths[index], lengths[index + 1], tried[index]
    return high, logits


def _steps(
    judge: Judge,
    unit: torch.Tensor,
    lengths: list[float],
    logits: torch.Tensor,
    steered: list[int],
    left_out_of_side: list[int],
    top_k: int,
) -> Steps:
    log_after = judge.network.log_probabilities(logits)
    probs, ids = torch.cat([judge.log_first[None], log_after]).exp().topk(top_k)
    return {
        "unit": unit,
        "lengths": lengths,
        "sides": judge.kl(logits, left_out_of_side),
        "margins": margin_of(judge, logits, steered[0]),
        "ids": ids,
        "probs": probs,
        "kl": judge.kl(logits, steered),
        "old_top": log_after[:, int(ids[0, 0])].exp(),
    }
