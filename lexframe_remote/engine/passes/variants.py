"""Many variants of a recorded pass in one batch. Each shares that pass up to its first edit."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..edits.layer import Edits
from ..edits.steps import Step
from ..network import Network
from ..nnsight_internals import module_of
from ..rows import Rows, spans
from .running import recorded, run_pass, steered_pass

if TYPE_CHECKING:
    from ..protocols import Pass, Work


class Variant:
    """One of the recorded sequences, which goes on from layer ``start`` under ``steps``.

    It starts from that sequence's own states there, or from ``states`` [T, d].
    """

    def __init__(
        self, sequence: int, start: int, steps: list[Step], states: torch.Tensor | None = None
    ) -> None:
        self.sequence = sequence
        self.start = start
        self.steps = steps
        self.states = states


def run_baseline(
    network: Network, sequences: list[list[int]], record: Record, edits: Edits | None = None
) -> Work[Activations]:
    """A pass to measure variants against. They run without a KV cache, and so round that way."""
    may_share = bool(network.cache_name) and module_of(network.model).dtype.itemsize >= 4
    return run_pass(network, sequences, record, edits, may_share=may_share)


def start_of(network: Network, steps: list[Step]) -> int:
    """The last state that these steps find as it was. The last layer always runs."""
    places = (step.at for step in steps)
    before = (each["layer"] if each["part"] == "state" else each["layer"] - 1 for each in places)
    return min([network.depth - 1, *before])


def variants_at_once(network: Network, activations: Activations, kept_states: int = 0) -> int:
    """A user's function sees one sequence, so under it each variant runs alone."""
    if activations.edits.functions:
        return 1
    return network.budget.pass_sequences(max(map(len, activations.sequences)), kept_states)


def measure_variants(
    network: Network,
    activations: Activations,
    changes: list[tuple[int, list[Step]]],
    measure: Callable[[torch.Tensor, list[int]], torch.Tensor],
    positions: list[list[int]] | None = None,
) -> Work[torch.Tensor]:
    """For each sequence and its steps, ``measure`` of the last token's final state: [change, ...].

    It takes some states [n, d] and their sequences. The steps act after the recorded pass's own.
    With ``positions`` for each sequence, it takes the states there, padded: [n, most, d].
    """
    starts = [start_of(network, steps) for _, steps in changes]
    order = sorted(range(len(changes)), key=starts.__getitem__)
    pieces = []
    network.expect(sum(network.depth - start for start in starts))
    for at in spans(len(order), variants_at_once(network, activations)):
        variants = []
        for index in order[at]:
            sequence, steps = changes[index]
            start = starts[index if network.route.grows_batches else order[at][0]]
            own = activations.edits.of_sequence(sequence, range(start + 1, network.depth + 1))
            variants.append(Variant(sequence, start, own + steps))
        found = yield from run_variants(network, activations, variants, network.depth, Record())
        if positions is None:
            finals = found.last_rows().take(found.states[network.depth])
        else:
            most = max(map(len, positions))
            padded = [(positions[each.sequence] * most)[:most] for each in variants]
            finals = Rows(padded).take(found.states[network.depth]).unflatten(0, (-1, most))
        for some in spans(len(finals), network.budget.head_rows):
            pieces.append(measure(finals[some], [each.sequence for each in variants[some]]))
        network.advance(sum(network.depth - starts[index] for index in order[at]))
    return torch.cat(pieces)[torch.tensor(order).argsort()]


def run_variants(
    network: Network, activations: Activations, variants: list[Variant], until: int, record: Record
) -> Work[Activations]:
    """The model's own pass, up to layer ``until``, whose states are recorded too.

    The variants come by their start, which is one for all unless the route grows batches.
    """
    sequences = [activations.sequences[variant.sequence] for variant in variants]
    steps = [step.in_sequence(row) for row, each in enumerate(variants) for step in each.steps]
    if activations.edits.functions:  # which may act in any layer, so none can be skipped
        (variant,) = variants
        earlier = activations.edits.of_sequence(variant.sequence, range(variant.start + 1))
        edits = activations.edits.with_steps(earlier + steps)
        return (yield from run_pass(network, sequences, Record([until]), edits))
    length = max(map(len, sequences))
    joining = {}
    for start in dict.fromkeys(variant.start for variant in variants):
        own = activations.states.get(start, ())
        states = [
            own[variant.sequence][:length] if variant.states is None else variant.states
            for variant in variants
            if variant.start == start
        ]
        joining[start] = torch.stack(states).to(network.devices[start], network.dtype)
    given = 1 if network.route.grows_batches else len(variants)
    wanted: Pass = {**steered_pass(sequences), "record": record, "edits": Edits(steps)}
    wanted["resumed"] = {"joining": joining, "until": until, "given": given}
    return (yield from recorded(wanted))
