"""The ways to ask for a forward pass of the model.

``run_pass`` records a pass under edits. In a ``steered_pass``, the program reads and sets modules
itself. ``variants`` has the third: many changed copies of a pass that was recorded.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..edits.layer import Edits
from ..edits.steps import Step
from ..network import Network
from ..rows import Rows
from .edge_steps import groups_that_fit, rewiring_of
from .rewiring import rewired_states, without_edits
from .sharing import common_length, nodes_of

if TYPE_CHECKING:
    from ..protocols import Pass, Past, Work


# A second pass costs about as much as this many tokens.
LEAST_TOKENS_SAVED = 32


def steered_pass(sequences: list[list[int]], logits: bool = False) -> Pass:
    """Yield this to begin a pass. The modules must then be read and set in their order."""
    return {
        "sequences": sequences,
        "record": None,
        "edits": Edits(),
        "logits": logits,
        "past": None,
        "resumed": None,
        "doubtful": {},
        "outputs": {},
    }


def run_pass(
    network: Network,
    sequences: list[list[int]],
    record: Record,
    edits: Edits | None = None,
    past: Past | None = None,
    unedited_past: Past | None = None,
    may_share: bool = True,
    until: int | None = None,
) -> Work[Activations]:
    """The model's own pass under the edits, which then also act on whatever is carried from it.

    The sequences may go on from a KV cache, ``past``. An edit that needs the unedited pass gets
    that from ``unedited_past``. With ``may_share``, a start that all sequences share runs once.
    If nothing is wanted past the layer ``until``, the later ones may be skipped.
    """
    edits = edits or Edits()
    if edits.functions and (rest := edits.text[len(sequences[0]) :]):
        activations = yield from run_pass(network, [sequences[0] + rest], record, edits)
        activations.cut(len(sequences[0]))
        return activations
    if edits.edges:
        return (yield from _with_edges(network, sequences, record, edits))
    nodes = nodes_of(sequences, edits) if len(sequences) > 1 and past is None else []
    if layers := layers_needed_unedited(edits.steps):
        unedited = yield from run_pass(network, sequences, Record(layers), past=unedited_past)
        edits = edits.with_steps(with_unedited(edits.steps, unedited))
    wanted: Pass = {**steered_pass(sequences), "record": record, "edits": edits, "past": past}
    # A pass over a cache makes the logits of one token in any case.
    is_one_token = past is not None and len(sequences[0]) == past["length"] + 1
    wanted["logits"] = bool(edits.functions) or is_one_token
    common = common_length(nodes) if may_share and can_use_cache(network, edits) else 0
    # A recurrent mixer need not go on from its cache with several tokens at once.
    if common * (len(sequences) - 1) >= LEAST_TOKENS_SAVED and network.is_all_attention():
        activations = yield from _after_common_start(wanted, common)
    else:
        if until is not None and past is None and not edits.functions:
            wanted["resumed"] = {"joining": {}, "until": until, "given": len(sequences)}
        activations = yield from recorded(wanted)
    activations.nodes = nodes
    return activations


def recorded(wanted: Pass) -> Work[Activations]:
    """It runs again in the rare case that it finds rows to be measured more finely."""
    activations = yield wanted
    while activations.doubtful != wanted["doubtful"]:
        wanted = {**wanted, "doubtful": activations.doubtful}
        activations = yield wanted
    return activations


def can_use_cache(network: Network, edits: Edits) -> bool:
    needs_whole_text = edits.functions or any(step.needs_whole_text for step in edits.steps)
    return bool(network.cache_name) and not needs_whole_text


def layers_needed_unedited(steps: Iterable[Step]) -> list[int]:
    return [step.at["layer"] for step in steps if step.needs_unedited_states()]


def with_unedited(steps: list[Step], unedited: Activations) -> list[Step]:
    """Each step that needs them gets its layer's states in the unedited pass."""

    def ready(step: Step) -> Step:
        states = unedited.states[step.at["layer"]][step.at["sequence"]]
        return step.with_unedited_states(states, unedited.offset)

    return [ready(step) if step.needs_unedited_states() else step for step in steps]


def _with_edges(
    network: Network, sequences: list[list[int]], record: Record, edits: Edits
) -> Work[Activations]:
    """Only states are recorded. The model's own pass gives the embedding, and finds the layers."""
    assert not (edits.functions or record.writes or record.mixers or record.neurons)
    others = [step for steps in edits.by_layer.values() for step in steps]
    layers = range(network.depth + 1)
    found = yield from run_pass(network, sequences, Record(layers), Edits(others), may_share=False)
    states: dict[int, list[torch.Tensor]] = {k: [] for k in {*record.states, network.depth}}
    for owners in groups_that_fit(network, edits.edges, list(map(len, sequences))):
        rows = Rows([list(range(max(map(len, sequences))))] * len(owners), owners)
        rewiring = rewiring_of(network, edits.edges, found, rows)
        opened = yield from network.route.layers(without_edits(found), layers[1:], rows.length)
        rewired = rewired_states(network, found, rewiring, opened, network.dtype, set(states))
        for layer, x in rewired.items():
            states[layer].append(rows.pad(x[None])[0].to(network.dtype))
    found.states = {layer: torch.cat(pieces) for layer, pieces in states.items()}
    found.edits = edits.with_steps([*found.edits.steps, *edits.edges])
    found.nodes = nodes_of(sequences, found.edits) if len(sequences) > 1 else []
    return found


def _after_common_start(wanted: Pass, length: int) -> Work[Activations]:
    """The first ``length`` positions run once, and the rest over the KV cache of those."""
    past: Past = {"cache": None, "length": 0}
    first = Edits(step for step in wanted["edits"].steps if step.at["sequence"] == 0)
    ids = wanted["sequences"][0][:length]
    start = yield {**wanted, "sequences": [ids], "edits": first, "past": past}
    past["cache"].reorder_cache(torch.zeros(len(wanted["sequences"]), dtype=torch.long))
    activations = yield {**wanted, "past": past}
    activations.prepend(start)
    return activations
