"""One target under many sets of edits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..edits.layer import Edits
from ..edits.steps import Step
from ..network import Network
from ..passes.nulls import noise_by_sequence, null_changes
from ..passes.running import layers_needed_unedited, run_pass, with_unedited
from ..passes.sources import load_edits
from ..passes.variants import measure_variants, run_baseline, start_of
from ..targets import Targets, divergence, of_members
from ..transport.later_rows import measure_later_rows, saves_rows

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Work
    from ..targets import OfTargets
    from ..types import SentEdits, TargetSets

    class Edited(TypedDict):
        sequence: int
        edits: SentEdits  # whose steps are of that sequence

    class Swept(OfTargets):
        base: torch.Tensor  # [B]
        measured: torch.Tensor  # [variant, 3]: the value, the probability and the KL
        noise: torch.Tensor  # [B]


def sweep(
    network: Network, sequences: list[list[int]], sets: list[TargetSets], variants: list[Edited]
) -> Work[Swept]:
    owners = [variant["sequence"] for variant in variants]
    sent = [step for variant in variants for step in variant["edits"]["steps"]]
    every_step = (
        yield from load_edits(network, {"steps": sent, "functions": [], "text": []})
    ).steps
    given = _by_variant(every_step, variants)
    starts = [start_of(network, steps) for steps in given]
    is_anywhere = not all(variant["edits"]["steps"] for variant in variants)  # as a function may be
    together = [i for i, variant in enumerate(variants) if not variant["edits"]["functions"]]
    by_later_rows = saves_rows(network, sequences, [(owners[i], given[i]) for i in together])
    starts += [0] if is_anywhere else []
    if by_later_rows:
        starts += range(min(starts), network.depth)
    record = Record([*starts, *layers_needed_unedited(every_step)])
    activations = yield from run_baseline(network, sequences, record)
    steps = _by_variant(with_unedited(every_step, activations), variants)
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

    measured = log_base.new_zeros(len(variants), 3)
    of_nulls = measured[:0]
    nulls = null_changes(network, activations, list(zip(owners, steps, strict=True)))
    if changes := [(owners[i], steps[i]) for i in together] + nulls:
        measure = measure_later_rows if by_later_rows else measure_variants
        both = yield from measure(network, activations, changes, of_states)
        measured[together], of_nulls = both.split([len(together), len(nulls)])
    for index, (variant, owner) in enumerate(zip(variants, owners, strict=True)):
        if functions := variant["edits"]["functions"]:  # which may change the logits too
            edits = Edits((step.in_sequence(0) for step in steps[index]), functions)
            found = yield from run_pass(network, [sequences[owner]], Record(), edits)
            log_probs = network.output(found, found.last_rows(), near=targets.near.of([owner]))
            measured[index] = of_output(log_probs.clamp_min(-1e30), [owner])[0]  # it may mask
    base = of_output(log_base, list(range(len(sequences))))[:, 0]
    null_owners = [sequence for sequence, _ in nulls]
    noise = noise_by_sequence(of_nulls[:, 0] - base[null_owners], null_owners, len(sequences))
    return {**targets.answer(), "base": base, "measured": measured, "noise": noise}


def _by_variant(steps: list[Step], variants: list[Edited]) -> list[list[Step]]:
    remaining = iter(steps)
    return [[next(remaining) for _ in variant["edits"]["steps"]] for variant in variants]
