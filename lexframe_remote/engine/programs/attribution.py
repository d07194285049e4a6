"""The effect of each write q of layer k:  c(x_k) - c(x_k - q),  both carried from layer k.

With ``propagate``, q is all that x_k loses when the write is removed where it is made.
The direct effect is instead q through the final norm, at the scale of the true x_L, and the head.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..derivatives.base import Derivatives, Origin
from ..derivatives.choice import checked_derivatives
from ..derivatives.vocabulary import Unembedding
from ..edits.steps import AddVector, Step, step_at
from ..network import Network
from ..passes.nulls import jitter, rounded_otherwise
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..passes.variants import measure_variants
from ..rows import Rows
from ..targets import Targets
from ..transport.methods import Method, carry, final_states, method_named
from ..transport.scheduling import has_edits_in_recurrent_mixers
from ..writer import at_scale_of
from ..writes import writes_of_heads
from .neurons import largest_neurons
from .propagating import propagated

if TYPE_CHECKING:
    from typing import Literal, NotRequired

    from ..protocols import Work
    from ..targets import OfTargets
    from ..types import SentEdits, TargetSets
    from .neurons import Neuron

    Form = Literal["difference", "linear", "direct"]

    class Attributed(OfTargets):
        base: torch.Tensor  # [B]
        # [B, layer 1..L, part]: the layer, attention, the MLP, the heads, and the neurons' slots
        effects: torch.Tensor
        noise: torch.Tensor  # [B]
        neurons: NotRequired[list[Neuron]]
        added: NotRequired[torch.Tensor]  # by the edits of states
        embedding: NotRequired[torch.Tensor]
        bias: NotRequired[torch.Tensor]
        derivatives: NotRequired[list[str]]


# Where no layer runs on a write, each layer has this many null writes.
NULL_WRITES = 3


def attribute(
    network: Network,
    sequences: list[list[int]],
    sets: list[TargetSets],
    sources: list[list[int]] | None,
    method: str,
    form: Form,
    heads: bool,
    neurons: int,
    propagate: bool,
    edits: SentEdits,
    source_edits: SentEdits,
) -> Work[Attributed]:
    """Attribute each target at its sequence's last token.

    The linear form and neurons take one sequence.
    """
    layers = list(range(1, network.depth + 1))
    record = Record(
        [0, *layers], layers, layers if heads else (), neurons=layers if neurons else ()
    )
    baseline, others = None, []
    if sources is not None:
        loaded = yield from load_edits(network, source_edits)
        others.append((yield from run_pass(network, sources, record, loaded)))
        baseline = _pieces(network, others[0] if neurons else others.pop(), heads)
    loaded = yield from load_edits(network, edits)
    activations = yield from run_pass(network, sequences, record, loaded)
    embedding, writes = _pieces(network, activations, heads)
    is_carried = form == "difference" and method_named(network, method).runs_layers
    nulls = writes[:, :, :0]
    if network.is_half() and (is_carried or propagate):
        nulls = _jittered_states(network, activations)
    elif network.is_half():
        twin = yield from rounded_otherwise(network, activations, record)
        nulls = _mixed(_pieces(network, twin, heads)[1] - writes)
    if baseline is not None:
        embedding, writes = embedding - baseline[0], writes - baseline[1]
    rows = activations.last_rows()
    targets = Targets(network, activations, sets, rows)
    final = rows.take(activations.states[network.depth])
    base = targets.from_states(final, targets.each)
    answer: Attributed = {
        **(yield from targets.judged(activations)),
        "base": base,
        "effects": writes,
        "noise": 0 * base,
    }

    if form == "linear" or neurons:
        derivatives = yield from checked_derivatives(network)
        if form == "direct":
            readout = _direct_readout(activations, targets, derivatives)
        else:
            readout = yield from _readout(
                activations, targets, method_named(network, method), derivatives
            )
            answer["derivatives"] = derivatives.names()
    if neurons:
        answer["neurons"], of_neurons = largest_neurons(
            network, [activations, *others], readout, derivatives, neurons
        )
        writes = torch.cat([writes, of_neurons[:, None]], dim=2)
    count, writes = writes.shape[2], torch.cat([writes, nulls], dim=2)

    if form == "direct":
        answer["embedding"], effects, added = _direct(activations, targets, embedding, writes)
        # What remains is the biases, and for a set what its logsumexp adds to its members' mean.
        weights = targets.weights(final, targets.each)
        spread = base - targets.from_states(final, targets.each, weights)
        bias = targets.from_states(0 * final, targets.each, weights) + spread
        answer["bias"] = bias if sources is None else torch.zeros_like(bias)
        if sources is None:
            answer["added"] = added
    elif form == "linear":
        effects = (writes * readout[:, None, None]).sum(-1)
    else:
        left = torch.stack([_surviving(activations, k, writes[k - 1]) for k in layers])
        if propagate:
            given = None if baseline is None else baseline[1]
            chosen = answer.get("neurons", [])
            yield from propagated(network, [activations, *others], left, given, heads, chosen)
        # No stream can see a function, and variants keep to the budget in a recurrent mixer.
        if method == "native" and (
            loaded.functions or has_edits_in_recurrent_mixers(network, activations)
        ):
            effects = yield from _by_variants(activations, targets, left, base)
        else:
            carrier = method_named(network, method)
            effects = yield from _differences(activations, targets, carrier, layers, left)
    answer["effects"] = effects[..., :count].transpose(0, 1)
    if network.is_half():
        answer["noise"] = effects[..., count:].square().mean((0, 2)).sqrt()
    return answer


def _jittered_states(network: Network, activations: Activations) -> torch.Tensor:
    """A null write for each layer, [layer, B, 1, d], where states are rounded once it is gone."""
    rows, device = activations.last_rows(), network.devices[network.depth]
    nulls = [
        jitter(rows.take(activations.states[layer]), network.dtype, layer).to(device)
        for layer in range(1, network.depth + 1)
    ]
    return torch.stack(nulls)[:, :, None]


def _mixed(errors: torch.Tensor) -> torch.Tensor:
    """Null writes from the errors of all parts, [layer, B, part, d].

    A sum under random signs has the sum of their effects' squares, so few stand for all.
    """
    depth, _, parts, _ = errors.shape
    random = torch.Generator("cpu").manual_seed(0)
    signs = torch.randint(2, (depth, 1, NULL_WRITES, parts), generator=random, device="cpu")
    return (2 * signs - 1).to(errors) @ errors / parts**0.5


def _surviving(activations: Activations, layer: int, writes: torch.Tensor) -> torch.Tensor:
    """What the edits of a layer's state leave of writes [B, n, d] at the last tokens."""
    edits = activations.edits_at(layer, activations.last_rows())
    return edits.surviving(writes.transpose(0, 1)).transpose(0, 1)


def _before_state_edits(
    activations: Activations, layer: int, readout: torch.Tensor
) -> torch.Tensor:
    """The one sequence's readout [d] of a state, as that of the state before its edits."""
    if not activations.edits_at(layer, activations.last_rows()).of("state"):
        return readout
    identity = torch.eye(len(readout), device=readout.device)
    return _surviving(activations, layer, identity[None])[0] @ readout


def _by_variants(
    activations: Activations, targets: Targets, writes: torch.Tensor, base: torch.Tensor
) -> Work[torch.Tensor]:
    """As ``_differences`` at native order, by the model's own pass for each write."""
    changes: list[tuple[int, list[Step]]] = []
    for layer, sequence, part in torch.ones(writes.shape[:3]).nonzero().tolist():
        last = len(activations.sequences[sequence]) - 1
        removal = AddVector(step_at(layer + 1, "state", [last]), -writes[layer, sequence, part])
        changes.append((sequence, [removal]))

    def measure(x: torch.Tensor, owners: list[int]) -> torch.Tensor:
        return base[owners] - targets.from_states(x, targets.each[owners])

    effects = yield from measure_variants(targets.network, activations, changes, measure)
    return effects.view(writes.shape[:3])


def _differences(
    activations: Activations,
    targets: Targets,
    method: Method,
    layers: list[int],
    writes: torch.Tensor,
) -> Work[torch.Tensor]:
    """Writes [layer, B, part, d] -> their effects, [layer, B, part]."""
    rows = activations.last_rows()
    x = torch.stack([rows.take(activations.states[layer]).to(writes) for layer in layers])[
        :, :, None
    ]
    moved = torch.cat([x, x - writes], dim=2)
    copies = Rows([positions * moved.shape[2] for positions in rows.positions])
    owners = copies.index("sequence", targets.each)
    carried = yield from carry(
        [method],
        activations,
        layers,
        copies,
        lambda x: targets.from_states(x, owners),
        moved.flatten(1, 2),
    )
    coefficients = torch.cat(carried[method.name]).view(moved.shape[:3])
    return coefficients[..., :1] - coefficients[..., 1:]


def _direct(
    activations: Activations, targets: Targets, embedding: torch.Tensor, writes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Of the embedding [B], the writes [layer, B, part], and what edits of states add [B].

    A layer that scales the stream, or an edit of it, acts on all that came before.
    """
    network, parts = targets.network, writes.shape[2]
    pieces = torch.cat([embedding[:, None], writes.transpose(0, 1).flatten(1, 2)], dim=1)
    for layer in range(1, network.depth + 1):
        earlier, made = slice(1 + (layer - 1) * parts), slice(1 + layer * parts)
        pieces[:, earlier] *= network.shape(layer)["keep"]
        pieces[:, made] = _surviving(activations, layer, pieces[:, made].clone())
    final = activations.last_rows().take(activations.states[network.depth]).float()
    added = final - pieces[:, 0] - pieces[:, 1::parts].sum(1)
    weights = targets.weights(final, targets.each)

    def of_target(x: torch.Tensor) -> torch.Tensor:
        return targets.from_states(x, targets.each, weights)[..., None]

    pieces = torch.cat([added[None], pieces.transpose(0, 1)])
    effects = at_scale_of(final, pieces, of_target, network.architecture["norm_centres"])[0][..., 0]
    return effects[1], effects[2:].unflatten(0, (-1, parts)).transpose(1, 2), effects[0]


def _direct_readout(
    activations: Activations, targets: Targets, derivatives: Derivatives
) -> torch.Tensor:
    """[layer, d]: what gives a write's direct effect on the one sequence's target."""
    network = targets.network
    final = activations.states[network.depth][0, -1:].float()
    rows = Unembedding(derivatives, _tokens_of(targets)).centred
    row = _of_target(targets, rows[None], targets.weights(final, targets.each))[0]
    identity = torch.eye(network.width, device=final.device)[:, None]

    def along_row(x: torch.Tensor) -> torch.Tensor:
        return network.normed(x).float() @ row[:, None]

    readout = at_scale_of(final, identity, along_row, network.architecture["norm_centres"])[0][
        :, 0, 0
    ]
    readouts = []
    for layer in range(network.depth, 0, -1):
        readouts.append(_before_state_edits(activations, layer, readout))
        readout = readouts[-1] * network.shape(layer)["keep"]
    return torch.stack(readouts[::-1])


def _readout(
    activations: Activations, targets: Targets, method: Method, derivatives: Derivatives
) -> Work[torch.Tensor]:
    """The gradient of the one sequence's target by each layer's writes, [layer, d]."""
    network, rows = method.network, activations.last_rows()
    layers = list(range(1, network.depth + 1))
    centred = Unembedding(derivatives, _tokens_of(targets)).centred
    readouts = yield from derivatives.pull_back(
        Origin(activations, layers, method), centred, torch.clone
    )
    weights = torch.ones(1, 2, 1, device=readouts.device)
    if targets.ids.shape[2] > 1:
        finals = yield from final_states(method, activations, layers, rows)
        weights = targets.weights(finals[:, 0], targets.each.expand(len(layers)))
    by_layer = zip(layers, _of_target(targets, readouts, weights), strict=True)
    return torch.stack([_before_state_edits(activations, *each) for each in by_layer])


def _tokens_of(targets: Targets) -> list[int]:
    return targets.ids[0].clamp_min(0).flatten().tolist()


def _of_target(targets: Targets, vectors: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Vectors [n, token, d] of the first target's tokens, and their weights -> its own, [n, d]."""
    by_set = (vectors.unflatten(1, targets.ids.shape[1:]) * weights[..., None]).sum(2)
    return by_set[:, 0] - by_set[:, 1].where(targets.is_contrast[0], 0)


def _pieces(
    network: Network, activations: Activations, heads: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """In float32: the embedding [B, d], and the writes [layer, B, part, d]."""
    rows, device = activations.last_rows(), network.devices[network.depth]
    every_head = list(range(network.architecture["heads"]))
    layers = []
    for layer in range(1, network.depth + 1):
        attention = rows.take(activations.writes["attention"][layer]).to(device, torch.float32)
        mlp = rows.take(activations.writes["mlp"][layer]).to(attention)
        parts = [torch.stack([attention + mlp, attention, mlp])]
        if heads:
            parts.append(
                writes_of_heads(network, activations, layer, rows, every_head).to(attention)
            )
        layers.append(torch.cat(parts).transpose(0, 1))
    return rows.take(activations.states[0]).to(device, torch.float32), torch.stack(layers)
