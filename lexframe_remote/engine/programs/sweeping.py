"""One target under many sets of edits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.edited import edited_pass, with_sources
from ..passes.edits import for_sequence
from ..passes.observing import wanted_pass
from ..passes.sharing import shared_pass
from ..passes.variants import last_states, start_of
from ..rows import spans
from ..targets import Targets, divergence, of_members

if TYPE_CHECKING:
    from typing import TypedDict

    from ..passes.steps import EditStep
    from ..targets import OfTargets
    from ..types import EditFunction, TargetSets, Work

    class Edited(TypedDict):
        sequence: int
        edits: list[EditStep]
        functions: list[EditFunction]

    class Swept(OfTargets):
        base: torch.Tensor  # [B]
        measured: torch.Tensor  # [variant, 3]: the value, the probability and the KL


def sweep(
    network: Network, sequences: list[list[int]], sets: list[TargetSets], variants: list[Edited]
) -> Work[Swept]:
    given = [step for variant in variants for step in variant["edits"]]
    valued = iter((yield from with_sources(network, given)))
    steps = [[next(valued) for _ in variant["edits"]] for variant in variants]
    starts = [start_of(network, each) for each in steps]
    activations = yield from shared_pass(network, wanted_pass(sequences, starts))
    rows = activations.last_rows()
    targets, log_base = Targets(network, activations, sets, rows), network.output(activations, rows)

    def of_output(log_probs: torch.Tensor, owners: list[int]) -> torch.Tensor:
        sides = of_members(log_probs, targets.ids[owners]).logsumexp(-1)
        value = sides[:, 0] - sides[:, 1].where(targets.is_contrast[owners], 0)
        return torch.stack([value, sides[:, 0].exp(), divergence(log_base[owners], log_probs)], 1)

    def of_states(x: torch.Tensor, owners: list[int]) -> torch.Tensor:
        return of_output(network.log_probabilities(network.logits(x)), owners)

    measured, owners = log_base.new_zeros(len(variants), 3), [each["sequence"] for each in variants]
    alone = [i for i, each in enumerate(variants) if each["functions"]]
    whole = [i for i, each in enumerate(steps) if any(map(_needs_own_pass, each))]
    if resumed := sorted(set(range(len(variants))) - {*alone, *whole}):
        changes = [(owners[i], steps[i]) for i in resumed]
        measured[resumed] = yield from last_states(network, activations, changes, of_states)
    whole = sorted(set(whole) - set(alone))
    most = min(network.budget.pass_sequences(rows.length, network.depth), network.budget.head_rows)
    batches = [whole[at] for at in spans(len(whole), most)] + [[i] for i in alone]
    for batch in batches:
        edits = [step for row, i in enumerate(batch) for step in for_sequence(steps[i], row)]
        theirs, functions = [owners[i] for i in batch], variants[batch[0]]["functions"]
        found = yield from edited_pass(
            network, [sequences[b] for b in theirs], [], edits, functions
        )
        # A user's function may have masked tokens with -inf.
        log_probs = network.output(found, found.last_rows()).clamp_min(-1e30)
        measured[batch] = of_output(log_probs, theirs)
    base = of_output(log_base, list(range(len(sequences))))[:, 0]
    return {**targets.answer(), "base": base, "measured": measured}


def _needs_own_pass(step: EditStep) -> bool:
    """Its value is found in the sequence itself."""
    return step["kind"] == "unread" or (step["kind"] == "project" and step["swaps"])
