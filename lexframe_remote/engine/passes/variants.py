"""Many variants of a pass in one batch. Each shares that pass up to its first edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from ..network import Network
from ..rows import spans
from .activations import Activations
from .edits import for_sequence
from .observing import wanted_pass

if TYPE_CHECKING:
    from ..types import Work
    from .steps import AddStep, EditStep, PlacePart, SetStep


class Variant:
    """One of the sequences of ``activations``, which goes on from layer ``start`` under ``steps``.

    It starts from that sequence's own states, or from ``states`` [T, d].
    """

    def __init__(
        self, sequence: int, start: int, steps: list[EditStep], states: torch.Tensor | None = None
    ) -> None:
        self.sequence, self.start, self.steps, self.states = sequence, start, steps, states


def set_step(
    layer: int,
    part: PlacePart,
    positions: Iterable[int],
    value: torch.Tensor,
    head: int | None = None,
) -> SetStep:
    """``value`` has a row for each position."""
    return {
        "kind": "set",
        "place": {"layer": layer, "part": part, "head": head},
        "sequence": 0,
        "positions": list(positions),
        "onward": None,
        "source": None,
        "propagate": True,
        "value": value,
    }


def add_step(
    layer: int, positions: Iterable[int], value: torch.Tensor, sequence: int = 0
) -> AddStep:
    """``value`` is added to the state, and has a row for each position."""
    return {
        "kind": "add",
        "place": {"layer": layer, "part": "state", "head": None},
        "sequence": sequence,
        "positions": list(positions),
        "onward": None,
        "value": value,
    }


def start_of(network: Network, steps: list[EditStep]) -> int:
    """The last state that these steps find as it was. The last layer always runs."""
    places = (step["place"] for step in steps)
    before = (each["layer"] if each["part"] == "state" else each["layer"] - 1 for each in places)
    return min([network.depth - 1, *before])


def lasting_steps(activations: Activations, sequence: int, layers: range) -> list[EditStep]:
    steps = (step for layer in layers for step in activations.lasting.get(layer, []))
    return [step for step in steps if step["sequence"] == sequence]


def last_states(
    network: Network,
    activations: Activations,
    changes: list[tuple[int, list[EditStep]]],
    measure: Callable[[torch.Tensor, list[int]], torch.Tensor],
) -> Work[torch.Tensor]:
    """For each sequence and its steps, ``measure`` of the last token's final state: [change, ...].

    It takes some states [n, d] and their sequences. The steps act after the edits that last.
    """
    starts = [start_of(network, steps) for _, steps in changes]
    order = sorted(range(len(changes)), key=starts.__getitem__)
    length, pieces = max(map(len, activations.sequences)), []
    network.expect(sum(network.depth - start for start in starts))
    for at in spans(len(order), network.budget.pass_sequences(length)):
        variants = []
        for index in order[at]:
            sequence, steps = changes[index]
            start = starts[index if network.route.grows_batches else order[at][0]]
            lasting = lasting_steps(activations, sequence, range(start + 1, network.depth + 1))
            variants.append(Variant(sequence, start, lasting + steps))
        found = yield from resumed_pass(network, activations, variants, network.depth)
        finals = found.last_rows().take(found.states[network.depth])
        for some in spans(len(finals), network.budget.head_rows):
            pieces.append(measure(finals[some], [each.sequence for each in variants[some]]))
        network.advance(sum(network.depth - starts[index] for index in order[at]))
    return torch.cat(pieces)[torch.tensor(order).argsort()]


def resumed_pass(
    network: Network,
    activations: Activations,
    variants: list[Variant],
    until: int,
    states: Iterable[int] = (),
    writes: Iterable[int] = (),
) -> Work[Activations]:
    """The variants come by their start, which is one for all unless the route grows batches."""
    sequences = [activations.sequences[variant.sequence] for variant in variants]
    length, joining = max(map(len, sequences)), {}
    for start in dict.fromkeys(variant.start for variant in variants):
        own = activations.states.get(start, ())
        joining[start] = torch.stack(
            [
                own[variant.sequence][:length] if variant.states is None else variant.states
                for variant in variants
                if variant.start == start
            ]
        ).to(network.devices[start], network.dtype)
    steps = [step for row, each in enumerate(variants) for step in for_sequence(each.steps, row)]
    wanted = wanted_pass(sequences, states, writes, edits=steps)
    vehicles = 1 if network.route.grows_batches else len(variants)
    wanted["resumed"] = {"joining": joining, "until": until, "vehicles": vehicles}
    return (yield wanted)
