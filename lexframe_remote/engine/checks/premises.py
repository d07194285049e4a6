"""Show that the method's premises hold for a model that we may never have seen.

It must be causal and have one stream, which each layer takes once and hands to the next. That state
must decide the rest of the pass, and with the mixers' outputs fixed no position may affect another.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..calls import as_table, first, length_of, state_key, tensors_in
from ..derivatives.differences import TOO_COARSE, has_gradients
from ..finite import require_finite
from ..forward import Truth, steered_pass
from ..layers.routes import open_layers
from ..network import Network
from ..rows import Rows, whole_rows
from ..site import Site
from .compare import check_ids, is_close, require
from .parts import learn_head, learn_heads, learn_writes

if TYPE_CHECKING:
    from ..types import Work


def check_premises(network: Network) -> Work[None]:
    """Also learns what the general route needs to know of each layer."""
    vocabulary = network.architecture["vocabulary"]
    ids = check_ids(vocabulary, network.architecture["max_length"])
    half = len(ids) // 2
    truth = Truth([ids, ids[:half] + [(token + 11) % vocabulary for token in ids[half:]]], False)
    yield steered_pass(truth.sequences, logits=True)
    inputs = {
        number: _watch_layer(network, truth, number) for number in range(1, network.depth + 1)
    }
    truth.logits = network.model.output.logits
    require_finite(truth.states[network.depth], network.dtype)
    require(
        all(is_close(x[0, :half], x[1, :half]) for x in truth.states.values()),
        "it is not causal: later tokens change earlier states",
    )
    if any(truth.token_inputs.values()):
        yield from _require_inputs_from_tokens_alone(network, truth)
    for layer in (yield from open_layers(network, truth, inputs, len(ids))):
        _try_layer(network, truth, layer, inputs[layer.number])
    learn_head(network, truth)
    learn_heads(network, truth)
    yield from learn_writes(network, truth)
    if network.dtype.itemsize < 4 and not has_gradients(network):
        network.architecture["lacks"]["derivatives"] = TOO_COARSE


def _watch_layer(network: Network, truth: Truth, number: int) -> torch.Tensor:
    """Record one layer of the model's own pass. Returns the mixer's input."""
    shape, module = network.shape(number), network.layer(number)
    arguments = as_table(module.inputs)
    x = y = _one_stream(network, truth, arguments.pop(state_key(arguments)), number)
    if number == 1:
        network.dtype, network.devices[0], truth.states[0] = x.dtype, x.device, x
    _require_handed_on(network, truth, number - 1, x)
    truth.token_inputs[number] = _by_token(arguments, x)
    shape["token_inputs"] = list(truth.token_inputs[number])
    require(
        all(
            isinstance(each, torch.Tensor) and each.shape[:2] == x.shape[:2]
            for each in truth.token_inputs[number].values()
        ),
        f"layer {number} gets more from the tokens than we can follow: several streams, or keys "
        "shared between layers",
    )
    if shape["mixer"]:
        y = _watch_mixer(network, truth, number)
    output = module.output
    shape["outputs"] = length_of(output)
    truth.states[number] = _one_stream(network, truth, first(output), number)
    network.devices[number] = truth.states[number].device
    return y


def _watch_mixer(network: Network, truth: Truth, number: int) -> torch.Tensor:
    shape = network.shape(number)
    mixer = network.layer(number, shape["mixer"])
    arguments = as_table(mixer.inputs)
    y = _one_stream(network, truth, arguments.pop(state_key(arguments)), number)
    require(
        not _by_token(arguments, y),
        f"the mixer of layer {number} takes more than one state: a residual inside the mixer, a "
        "second stream, or keys shared between layers",
    )
    if shape["projection"]:
        mixed = network.layer(number, shape["projection"]).input
        if mixed.numel() == y.shape[0] * y.shape[1] * mixed.shape[-1]:
            truth.mixed[number] = mixed.reshape(*y.shape[:2], -1).clone()
    output = mixer.output
    shape["mixer_outputs"] = length_of(output)
    a = truth.attention[number] = _one_stream(network, truth, first(output), number)
    if shape["post_norm"] and not is_close(network.layer(number, shape["post_norm"]).input, a):
        shape["post_norm"] = None  # it norms the sum, for the MLP
    return y


def _one_stream(network: Network, truth: Truth, x: Any, number: int) -> torch.Tensor:
    expected = (len(truth.sequences), len(truth.sequences[0]), network.width)
    found = tuple(getattr(x, "shape", ()))
    require(
        found == expected,
        f"layer {number} works on a state of shape {found}, where one stream would be {expected}: "
        "it has several streams",
    )
    return x.clone()


def _require_handed_on(network: Network, truth: Truth, number: int, x: torch.Tensor) -> None:
    require_finite(x, network.dtype)
    require(
        is_close(x, truth.states[number]),
        f"what follows layer {number} does not get that layer's output: its layers are looped, or "
        "a hook or a second stream changes the state between them",
    )


def _by_token(arguments: dict[Any, Any], x: torch.Tensor) -> dict[Any, Any]:
    """The arguments that differ between the two sequences."""
    return {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in arguments.items()
        if any(
            each.dim() > 1 and len(each) == len(x) and not each[0].equal(each[1])
            for each in tensors_in(value)
        )
    }


def _require_inputs_from_tokens_alone(network: Network, truth: Truth) -> Work[None]:
    """An embedding for each layer is part of the model. One made from states is a stream."""
    yield steered_pass(truth.sequences)
    for number in range(1, network.depth + 1):
        site = Site(network, number - 1)
        require(
            all(
                site.arguments[key].equal(true) for key, true in truth.token_inputs[number].items()
            ),
            f"layer {number} gets something that earlier layers made, beside the state: it has "
            "several streams, or keys shared between layers",
        )
        site.set(site.x.flip(0, 1))


def _try_layer(network: Network, truth: Truth, layer: Any, true_y: torch.Tensor) -> None:
    """Run a layer as a transport will, on rows in another order, against the model's own pass."""
    number, length = layer.number, len(truth.sequences[0])
    rows = Rows([[(5 * t + 3) % length for t in range(length)], list(range(length))[::-1]])
    x = rows.take(truth.states[number - 1])[None].to(network.devices[number])
    y, _ = layer.enter([(x, rows), (x.roll(1, 1), rows)])
    outside = f"positions meet outside the mixer of layer {number}, or it keeps a state of its own"
    require(is_close(y[0], rows.take(true_y)), outside)
    a = x
    if layer.mixer is not None:
        a = rows.take(truth.attention[number])[None]
        _try_mixer(network, layer, true_y, truth.attention[number])
    after, moved = layer.finish([(x, a), (x.roll(1, 1), a)])
    require(is_close(after[0], rows.take(truth.states[number])), outside)
    require(
        not is_close(moved, after, torch.float32),
        f"the mixer of layer {number} decides the layer's output alone: it has the residual inside",
    )


def _try_mixer(network: Network, layer: Any, y: torch.Tensor, a: torch.Tensor) -> None:
    length, shape = y.shape[1], network.shape(layer.number)
    rows = Rows([[0, length // 2], [1, length - 1]])
    mixed = layer.mixer.row_by_row(rows.take(y)[None], y[None], rows)
    require(
        is_close(mixed[0], rows.take(a)) and is_close(layer.alone(y[:, :1]), a[:, :1]),
        f"the mixer of layer {layer.number} depends on more than its input, as with keys shared "
        "between layers",
    )
    # Other rows come last, so that whatever a mixer keeps for a later one is wrong.
    rows = whole_rows([length])
    other, prefix = y[1:].flip(1), y[None, :1]
    some = Rows([[1, length // 2, length - 1]])
    expected = layer.mixer.row_by_row(other[:, some.positions[0]], prefix, some)
    beside = layer.mixer.side_by_side(other, prefix, rows) if shape["side_by_side"] else None
    shape["side_by_side"] = beside is not None and is_close(beside[:, some.positions[0]], expected)
