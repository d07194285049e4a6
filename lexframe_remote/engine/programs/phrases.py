"""Steer to a word or a phrase: each of its tokens in turn, and then let the model write."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..edits.steps import AddVector, step_at
from ..network import Network
from ..steering.goals import Flip
from .generation import generate
from .steering import flip, judge_of, least_margin_of

if TYPE_CHECKING:
    from ..protocols import Work
    from ..steering.directions import Derived
    from ..types import SentEdits
    from .generation import Sampling
    from .steering import How, Steered

    class SteeredPhrase(Derived):
        moves: dict[int, Steered]  # by the place of its token in the phrase
        written: list[int]


GREEDY: Sampling = {"temperature": 0.0, "top_p": None, "top_k": None}


def steer_to_phrase(
    network: Network, ids: list[int], edits: SentEdits, phrase: list[int], margin: float, how: How
) -> Work[SteeredPhrase]:
    """A token that comes by itself gets no move. The search ends at the first that cannot be had.

    ``written`` is as many greedy tokens as the phrase has, under the edits and all moves.
    """
    answer: SteeredPhrase = {"moves": {}, "written": [], "derivatives": []}
    for place, token in enumerate(phrase):
        judge = yield from judge_of(network, ids + phrase[:place], edits, how)
        goal = Flip(judge, [token], [margin])
        if float(goal.values(judge.first)) > least_margin_of(goal, how):
            continue
        move = answer["moves"][place] = yield from flip(judge, token, margin, how)
        answer["derivatives"] = move["derivatives"]
        if "gram_inverse" in move:
            answer["gram_inverse"] = gram = move.pop("gram_inverse")
            how = {**how, "direction": {**how["direction"], "gram_inverse": gram}}
        vector, lead = _chosen(move)
        step = AddVector(step_at(how["layer"], "state", [judge.position]), vector)
        edits = {**edits, "steps": [*edits["steps"], step.sent()]}
        if lead <= 0:
            break
    replies = yield from generate(network, [ids], edits, len(phrase), GREEDY, [0], [])
    answer["written"] = replies["replies"][0]
    return answer


def _chosen(move: Steered) -> tuple[torch.Tensor, float]:
    """Its vector [d], and the margin that it gives."""
    steps, index = move["steps"], move["chosen"]
    assert steps is not None
    return steps["lengths"][index] * steps["unit"], float(steps["margins"][index])
