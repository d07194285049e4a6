"""Show that the method's premises hold for a model that we may never have seen.

It must be causal and have one stream, which each layer takes once and hands to the next. That state
must decide the rest of the pass, and with the mixers' outputs fixed no position may affect another.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..calls import as_table, first, length_of, state_key, tensors_in
from ..compare import check_ids, is_close, require
from ..finite import require_finite
from ..network import Network
from ..passes.running import steered_pass
from ..passes.site import Site
from ..routes.mixing import Mixer
from ..routes.own_layer import OwnLayer, own_layers
from ..rows import Rows, whole_rows
from .parts import learn_head, learn_heads, learn_writes

if TYPE_CHECKING:
    from ..protocols import Work
    from ..types import Arguments


def check_premises(network: Network) -> Work[None]:
    """Also learns what the general route needs to know of each layer."""
    vocabulary = network.architecture["vocabulary"]
    ids = check_ids(vocabulary, network.architecture["max_length"])
    half = len(ids) // 2
    activations = Activations(
        [ids, ids[:half] + [(token + 11) % vocabulary for token in ids[half:]]]
    )
    yield steered_pass(activations.sequences, logits=True)
    inputs = {
        number: _watch_layer(network, activations, number) for number in range(1, network.depth + 1)
    }
    activations.logits = network.model.output.logits
    require_finite(activations.states[network.depth], network.dtype)
    require(
        all(is_close(x[0, :half], x[1, :half]) for x in activations.states.values()),
        "it is not causal: later tokens change earlier states",
    )
    if any(activations.token_inputs.values()):
        yield from _require_inputs_from_tokens_alone(network, activations)
    for layer in (yield from own_layers(network, activations, list(inputs), len(ids))):
        _try_layer(network, activations, layer, inputs[layer.number])
    learn_head(network, activations)
    learn_heads(network, activations)
    yield from learn_writes(network, activations)


def _watch_layer(network: Network, activations: Activations, number: int) -> torch.Tensor:
    """Record one layer of the model's own pass. Returns the mixer's input."""
    shape, module = network.shape(number), network.layer(number)
    arguments = as_table(module.inputs)
    x = y = _one_stream(network, activations, arguments.pop(state_key(arguments)), number)
    if number == 1:
        network.dtype, network.devices[0], activations.states[0] = x.dtype, x.device, x
    _require_handed_on(network, activations, number - 1, x)
    activations.token_inputs[number] = _by_token(arguments, x)
    shape["token_inputs"] = list(activations.token_inputs[number])
    require(
        all(
            isinstance(each, torch.Tensor) and each.shape[:2] == x.shape[:2]
            for each in activations.token_inputs[number].values()
        ),
        f"layer {number} gets more from the tokens than we can follow: several streams, or keys "
        "shared between layers",
    )
    if shape["mixer"]:
        y = _watch_mixer(network, activations, number)
    output = module.output
    shape["outputs"] = length_of(output)
    activations.states[number] = _one_stream(network, activations, first(output), number)
    network.devices[number] = activations.states[number].device
    return y


def _watch_mixer(network: Network, activations: Activations, number: int) -> torch.Tensor:
    shape = network.shape(number)
    mixer = network.layer(number, shape["mixer"])
    arguments = as_table(mixer.inputs)
    y = _one_stream(network, activations, arguments.pop(state_key(arguments)), number)
    require(
        not _by_token(arguments, y),
        f"the mixer of layer {number} takes more than one state: a residual inside the mixer, a "
        "second stream, or keys shared between layers",
    )
    if shape["projection"]:
        mixed = network.layer(number, shape["projection"]).input
        if mixed.numel() == y.shape[0] * y.shape[1] * mixed.shape[-1]:
            activations.mixed[number] = mixed.reshape(*y.shape[:2], -1).clone()
    output = mixer.output
    shape["mixer_outputs"] = length_of(output)
    a = activations.attention[number] = _one_stream(network, activations, first(output), number)
    if shape["post_norm"] and not is_close(network.layer(number, shape["post_norm"]).input, a):
        shape["post_norm"] = None  # it norms the sum, for the MLP
    return y


def _one_stream(
    network: Network, activations: Activations, x: torch.Tensor, number: int
) -> torch.Tensor:
    expected = (len(activations.sequences), len(activations.sequences[0]), network.width)
    found = tuple(getattr(x, "shape", ()))
    require(
        found == expected,
        f"layer {number} works on a state of shape {found}, where one stream would be {expected}: "
        "it has several streams",
    )
    return x.clone()


def _require_handed_on(
    network: Network, activations: Activations, number: int, x: torch.Tensor
) -> None:
    require_finite(x, network.dtype)
    require(
        is_close(x, activations.states[number]),
        f"what follows layer {number} does not get that layer's output: its layers are looped, or "
        "a hook or a second stream changes the state between them",
    )


def _by_token(arguments: Arguments, x: torch.Tensor) -> Arguments:
    """The arguments that differ between the two sequences."""
    return {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in arguments.items()
        if any(
            each.dim() > 1 and len(each) == len(x) and not each[0].equal(each[1])
            for each in tensors_in(value)
        )
    }


def _require_inputs_from_tokens_alone(network: Network, activations: Activations) -> Work[None]:
    """An embedding for each layer is part of the model. One made from states is a stream."""
    yield steered_pass(activations.sequences)
    for number in range(1, network.depth + 1):
        site = Site(network, number - 1)
        require(
            all(
                site.arguments[key].equal(true)
                for key, true in activations.token_inputs[number].items()
            ),
            f"layer {number} gets something that earlier layers made, beside the state: it has "
            "several streams, or keys shared between layers",
        )
        site.set(site.x.flip(0, 1))


def _try_layer(
    network: Network, activations: Activations, layer: OwnLayer, true_y: torch.Tensor
) -> None:
    """Run a layer as a transport will, on rows in another order, against the model's own pass."""
    number, length = layer.number, len(activations.sequences[0])
    rows = Rows([[(5 * t + 3) % length for t in range(length)], list(range(length))[::-1]])
    x = rows.take(activations.states[number - 1])[None].to(network.devices[number])
    y, _ = layer.enter([(x, rows), (x.roll(1, 1), rows)])
    outside = f"positions meet outside the mixer of layer {number}, or it keeps a state of its own"
    require(is_close(y[0], rows.take(true_y)), outside)
    a = x
    if layer.mixer is not None:
        a = rows.take(activations.attention[number])[None]
        _try_mixer(layer, layer.mixer, true_y, activations.attention[number])
    after, moved = layer.finish([(x, a), (x.roll(1, 1), a)])
    require(is_close(after[0], rows.take(activations.states[number])), outside)
    require(
        not is_close(moved, after, torch.float32),
        f"the mixer of layer {number} decides the layer's output alone: it has the residual inside",
    )


def _try_mixer(layer: OwnLayer, mixer: Mixer, y: torch.Tensor, a: torch.Tensor) -> None:
    length, shape = y.shape[1], layer.shape
    rows = Rows([[0, length // 2], [1, length - 1]])
    mixed = mixer.row_by_row(rows.take(y)[None], y[None], rows)
    require(
        is_close(mixed[0], rows.take(a)) and is_close(layer.alone(y[:, :1]), a[:, :1]),
        f"the mixer of layer {layer.number} depends on more than its input, as with keys shared "
        "between layers",
    )
    # Other rows come last, so that whatever a mixer keeps for a later one is wrong.
    rows = whole_rows([length])
    other, prefix = y[1:].flip(1), y[None, :1]
    some = Rows([[1, length // 2, length - 1]])
    expected = mixer.row_by_row(other[:, some.positions[0]], prefix, some)
    beside = mixer.side_by_side(other, prefix, rows) if shape["side_by_side"] else None
    shape["side_by_side"] = beside is not None and is_close(beside[:, some.positions[0]], expected)
