"""One model's part in a diff: its whole readings, and its output from the other model's states."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..edits.steps import SetValue, Step, step_at
from ..network import Near, Network
from ..passes.nulls import rounded_otherwise
from ..passes.sources import load_edits
from ..passes.variants import measure_variants, run_baseline, start_of
from ..rows import Rows, spans
from ..targets import divergence
from ..transport.methods import carry, method_named

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Work
    from ..types import SentEdits

    class DiffSide(TypedDict, total=False):
        """Of S layers and N rows. ``read_whole`` gives all but the last."""

        readings: torch.Tensor  # log-probabilities, [S, N, V]
        states: torch.Tensor  # [S, N, d]
        output: torch.Tensor  # log-probabilities, [N, V]
        noise: torch.Tensor  # [N]: the KL between two roundings of the output
        every_state: dict[int, torch.Tensor]  # by sequence, [S, T, d]
        patched_kl: torch.Tensor  # [S, N]


def read_whole(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    edits: SentEdits,
    layers: list[int],
    method: str,
    gives_every_state: bool,
) -> Work[DiffSide]:
    """Two models' heads differ, so their readings can only meet as whole distributions."""
    loaded = yield from load_edits(network, edits)
    carrier = method_named(network, method)
    record = Record([0, *layers, *carrier.true_layers(layers)])
    activations = yield from run_baseline(network, sequences, record, loaded)
    rows = Rows(positions)
    near = Near(network, rows.take(activations.states[network.depth]))

    def log_probabilities(finals: torch.Tensor) -> torch.Tensor:
        groups = spans(len(finals), network.budget.head_rows // rows.count)
        return torch.cat([network.log_probabilities(near.logits(finals[g])).cpu() for g in groups])

    readings = yield from carry([carrier], activations, layers, rows, log_probabilities)
    output = network.output(activations, rows, near=near)
    side: DiffSide = {
        "readings": torch.cat(readings[method]),
        "states": torch.stack([rows.take(activations.states[k]).cpu() for k in layers]),
        "output": output,
        "noise": torch.zeros(rows.count, device="cpu"),
    }
    if network.is_half():
        twin = yield from rounded_otherwise(network, activations, Record())
        side["noise"] = divergence(output, network.output(twin, rows))
    if gives_every_state:
        every = torch.stack([activations.states[k].cpu() for k in layers])
        side["every_state"] = {b: every[:, b, : len(ids)] for b, ids in enumerate(sequences)}
    return side


def patch_in(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    edits: SentEdits,
    layers: list[int],
    other_states: list[torch.Tensor],
    other_outputs: list[torch.Tensor],
) -> Work[DiffSide]:
    """The KL from the other model's output to ours, once we go on from its states of a layer.

    For each sequence, the other has states [S, T, d] and log-probabilities [position, V].
    """
    changes: list[tuple[int, list[Step]]] = [
        (b, [SetValue(step_at(layer, "state", range(len(states[i]))), value=states[i])])
        for i, layer in enumerate(layers)
        for b, states in enumerate(other_states)
    ]
    loaded = yield from load_edits(network, edits)
    record = Record(start_of(network, steps) for _, steps in changes)
    activations = yield from run_baseline(network, sequences, record, loaded)
    rows = Rows(positions)
    true = activations.states[network.depth]
    nears = [Near(network, true[b, own]) for b, own in enumerate(positions)]
    outputs = [each.to(network.devices[network.depth]) for each in other_outputs]

    def remaining_kl(finals: torch.Tensor, owners: list[int]) -> torch.Tensor:
        kl = finals.new_zeros(finals.shape[:2], dtype=torch.float32)
        for variant, b in enumerate(owners):
            own = slice(len(positions[b]))
            patched = network.log_probabilities(nears[b].logits(finals[variant, own]))
            kl[variant, own] = divergence(outputs[b], patched)
        return kl

    kl = yield from measure_variants(network, activations, changes, remaining_kl, positions)
    return {"patched_kl": rows.unpad(kl.unflatten(0, (len(layers), -1)))}
