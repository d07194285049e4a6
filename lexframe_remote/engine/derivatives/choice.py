"""The one place that chooses where derivatives come from, and checks them at first use.

A kernel may have no backward, and a sandbox may cut or refuse one. Through a residual connection
such a gradient is not missing but wrong, so it is compared with a difference, part by part.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..compare import check_ids
from ..network import Network
from ..nnsight_internals import module_of
from ..passes.running import run_pass
from ..routes.block import settings_of
from ..rows import Rows, whole_rows
from .backward import Backward, gradient
from .base import Derivatives
from .copies import can_read_every_weight
from .differences import Differences
from .through import ThroughCopies, ThroughModules

if TYPE_CHECKING:
    from ..protocols import Layer, Work
    from ..types import DerivativeSource

# Of each coordinate, by bytes a number: large beside the rounding, and small beside the curvature.
STEPS = {2: 2.0**-4, 4: 2.0**-9, 8: 2.0**-9}
TOLERANCES = {2: 0.25, 4: 0.02, 8: 0.02}
# A row can judge only where the differences at a step and at its half are this close. They are
# not where experts switch, or where the rounding of huge scores decides attention.
STEADY_WITHIN = 0.3
LEAST_JUDGES = 3
# A gradient that predicts less of the change than this is missing, however unsteady the rows.
LEAST_PREDICTED = 0.02


def checked_derivatives(network: Network) -> Work[Derivatives]:
    """A backward pass that has proved true here, or else differences."""
    known = network.architecture["derivatives"]
    place = "sandbox" if network.is_sandboxed() else "beside the weights"
    if place not in known:
        known[place] = yield from _choose(network)
    if known[place] == "differences":
        return Differences(network)
    return _backward_through(network, known[place])


def is_backward_true(network: Network, source: DerivativeSource, numbers: list[int]) -> Work[bool]:
    """Whether gradients through these layers, and through the head, are true."""
    ids = check_ids(network.architecture["vocabulary"], network.architecture["max_length"])
    activations = yield from run_pass(network, [ids], Record(range(network.depth + 1)))
    backward = _backward_through(network, source)
    if source == "modules":
        weights = module_of(network.layer(1)).parameters()
        if any(each.is_inference() for each in weights) or not _is_head_true(backward, activations):
            return False
    return (yield from _are_layers_true(backward, activations, numbers))


def _backward_through(network: Network, source: DerivativeSource) -> Backward:
    return ThroughModules(network) if source == "modules" else ThroughCopies(network)


def _choose(network: Network) -> Work[DerivativeSource]:
    for source, numbers in _candidates(network) if _allows_backward(network) else ():
        if (yield from is_backward_true(network, source, numbers)):
            return source
    return "differences"


def _candidates(network: Network) -> list[tuple[DerivativeSource, list[int]]]:
    """What a backward pass may go through, the best first, and at which layers to check it."""
    modules: tuple[DerivativeSource, list[int]] = ("modules", list(range(1, network.depth + 1)))
    if network.route.runs_whole_layers:
        return [modules]
    # Copies of one kind share their code, and each may cost the recovery of its weights.
    layers = enumerate(settings_of(network)["layers"], start=1)
    one_of_each_kind = {(each["window"], each["rotary"]): number for number, each in layers}
    copies: tuple[DerivativeSource, list[int]] = ("copies", sorted(one_of_each_kind.values()))
    return [copies] if can_read_every_weight(network) else [modules, copies]


def _allows_backward(network: Network) -> bool:
    """Some servers refuse any backward pass to an ordinary key. That is the operator's rule."""
    try:
        with torch.enable_grad():
            leaf = torch.ones(1, requires_grad=True)
            gradient(network, leaf * 2, leaf, torch.ones(1))
    except Exception:
        return False
    return True


def _is_head_true(backward: Backward, activations: Activations) -> bool:
    network = backward.network
    x = activations.states[network.depth][0, 1:]
    ends = _either_side(x)
    with torch.enable_grad():
        leaf = backward.leaf(x)
        return _agrees(network, network.own_logits(leaf), leaf, ends, network.own_logits(ends))


def _are_layers_true(
    backward: Backward, activations: Activations, numbers: list[int]
) -> Work[bool]:
    """The differences come from the model's own layers, whichever the gradients go through."""
    network, length = backward.network, len(activations.sequences[0])
    rows = Rows([list(range(1, length))])

    def states_before(layer: Layer) -> torch.Tensor:
        return activations.states[layer.number - 1].to(network.devices[layer.number])

    at_ends = {}
    for layer in (yield from network.route.layers(activations, numbers, length)):
        states = states_before(layer)
        moved = _either_side(rows.take(states))[:, None].expand(-1, 3, -1, -1)
        at_ends[layer.number] = _paths(network, layer, states, rows, moved)
    are_true = True
    # A sandbox keeps every graph until its pass ends, so there each layer gets a pass.
    for some in [[number] for number in numbers] if network.is_sandboxed() else [numbers]:
        for layer in (yield from backward.layers(activations, some, length)):
            states = states_before(layer)
            x = rows.take(states).expand(3, -1, -1)
            with torch.enable_grad():
                leaf = backward.leaf(x)
                value = _paths(network, layer, states.to(leaf.dtype), rows, leaf[None])[0]
                are_true &= _agrees(network, value, leaf, _either_side(x), at_ends[layer.number])
    return are_true


def _paths(
    network: Network, layer: Layer, states: torch.Tensor, rows: Rows, moved: torch.Tensor
) -> torch.Tensor:
    """A layer's three paths, each as a function of its own states in ``moved`` [n, 3, N, d].

    They are the mixer, the rest of the layer beside the residual, and the way from the mixer's
    output. Together, the residual would hide a path that has no gradient.
    """
    whole, still = whole_rows([states.shape[1]]), rows.take(states).expand_as(moved[:, 0])
    x = torch.cat([moved[:, 0], moved[:, 1], still])
    y_before, y = layer.enter([(states, whole), (x, rows)])
    prefix, y = tuple(map(whole.as_prefix, layer.project(y_before, whole))), y[: len(moved)]
    mixed = layer.mix(y, layer.project(y, rows), prefix, rows)
    # Any vector of a plausible size will do for the mixer's output.
    a = torch.cat([still, still, moved[:, 2]]).flip(-1) / 4
    after = layer.finish([(states, None), (x, a)])[1].float().unflatten(0, (3, -1))
    rest = after[1] - network.shape(layer.number)["keep"] * moved[:, 1].float()
    return torch.stack([mixed.float(), rest, after[2]], dim=1)


def _either_side(x: torch.Tensor) -> torch.Tensor:
    """[..., d] -> [4, ..., d]: a step either way along a fixed direction, and a half step."""
    count = x.shape[-2] * x.shape[-1]
    signs = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2 - 1
    move = x * STEPS[x.dtype.itemsize] * signs.view(x.shape[-2:]).to(x)
    return torch.stack([x + move, x - move, x + move / 2, x - move / 2])


def _agrees(
    network: Network,
    value: torch.Tensor,
    leaf: torch.Tensor,
    ends: torch.Tensor,
    at_ends: torch.Tensor,
) -> bool:
    """Whether the gradient predicts the change between the ends, along that change itself."""
    change, size = at_ends[0] - at_ends[1], network.dtype.itemsize
    try:
        pulled = gradient(network, value, leaf, change)
    except Exception as error:  # a kernel or a server may say that it has no backward
        if "out of memory" in str(error).lower():
            raise
        return False
    predicted = (pulled * (ends[0].float() - ends[1].float())).sum(-1)
    measured = change.square().sum(-1)
    doubt = (change - 2 * (at_ends[2] - at_ends[3])).norm(dim=-1) / change.norm(dim=-1)
    shares = (predicted / measured).reshape(-1, measured.shape[-1])
    for share, unsteadiness in zip(shares, doubt.view_as(shares), strict=True):
        if share.abs().nanmedian() < LEAST_PREDICTED and unsteadiness.nanmedian() < 1:
            return False
        misses = ((share - 1).abs() - unsteadiness)[unsteadiness < STEADY_WITHIN]
        if len(misses) >= LEAST_JUDGES and misses.median() > TOLERANCES[size]:
            return False
    return True
