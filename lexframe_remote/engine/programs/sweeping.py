"""One target under many sets of edits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..passes.edited import edited_pass, with_sources
from ..passes.edits import for_sequence
from ..passes.nulls import noise_of, null_changes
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
        noise: torch.Tensor  # [B]


def sweep(
    network: Network, sequences: list[list[int]], sets: list[TargetSets], variants: list[Edited]
) -> Work[Swept]:
    given = [step for variant in variants for step in variant["edits"]]
    valued = iter((yield from with_sources(network, given)))
    steps = [[next(valued) for _ in variant["edits"]] for variant in variants]
    starts = [start_of(network, each) for each in steps]
    anywhere = [] if all(steps) else [0]  # for the null variants of a function
    wanted = wanted_pass(sequences, [*starts, *anywhere])
    activations = yield from shared_pass(network, {**wanted, "is_baseline": True})
    rows = activations.last_rows()
    targets = Targets(network, activations, sets, rows)
    log_base = network.output(activations, rows, near=targets.near)

    def of_output(log_probs: torch.Tensor, owners: list[int]) -> torch.Tensor:
        sides = of_members(log_probs, targets.ids[owners]).logsumexp(-1)
        value = sides[:, 0] - sides[:, 1].where(targets.is_contrast[owners], 0)
        return torch.stack([value, sides[:, 0].exp(), divergence(log_base[owners], log_probs)], 1)

    def of_states(x: torch.Tensor, owners: list[int]) -> torch.Tensor:
        logits = targets.near.of(owners).logits(x)
        return of_output(network.log_probabilities(logits), owners)

    measured, owners = log_base.new_zeros(len(variants), 3), [each["sequence"] for each in variants]
    alone = [i for i, each in enumerate(variants) if each["functions"]]
    whole = [i for i, each in enumerate(steps) if any(map(_needs_own_pass, each))]
    resumed = sorted(set(range(len(variants))) - {*alone, *whole})
    nulls = null_changes(network, activations, list(zip(owners, steps, strict=True)))
    changes, of_nulls = [(owners[i], steps[i]) for i in resumed] + nulls, measured[:0]
    if changes:
        both = yield from last_states(network, activations, changes, of_states)
        measured[resumed], of_nulls = both.split([len(resumed), len(nulls)])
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
        log_probs = network.output(found, found.last_rows(), near=targets.near.of(theirs))
        log_probs = log_probs.clamp_min(-1e30)
        measured[batch] = of_output(log_probs, theirs)
    base = of_output(log_base, list(range(len(sequences))))[:, 0]
    null_owners = [sequence for sequence, _ in nulls]
    noise = noise_of(of_nulls[:, 0] - base[null_owners], null_owners, len(sequences))
    return {**targets.answer(), "base": base, "measured": measured, "noise": noise}


def _needs_own_pass(step: EditStep) -> bool:
    """Its value is found in the sequence itself."""
    return step["kind"] == "unread" or (step["kind"] == "project" and step["swaps"])
