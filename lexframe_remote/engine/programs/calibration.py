"""Fit each mixer's typical output, from its inputs and outputs in the model's own pass.

A sweep over the text serves as many layers as memory holds moments for.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ..calls import as_table, first, state_key
from ..derivatives.copies import Weights
from ..finite import require_finite
from ..forward import steered_pass, wanted_pass
from ..layers.opened import open_block
from ..network import Network
from ..regression import Moments, fit
from ..rows import Rows, spans, whole_rows
from ..site import Site

if TYPE_CHECKING:
    from ..types import Affine, Answer, Work


def calibrate_until(
    network: Network,
    clock: Callable[[], float],
    seconds: float,
    seconds_a_layer: float | None,
    first_layer: int,
    at_once: int,
    **text: Any,
) -> Work[Answer]:
    """The "maps" of as many layers as fit in the time, and the "seconds_a_layer" that they took.

    Earlier layers run again in each sweep. That costs nothing across a sandbox's socket, and
    their states would.
    """
    began = clock()
    maps: dict[int, Affine] = {}
    while (layer := first_layer + len(maps)) <= network.depth:
        start = clock()
        count = (
            1
            if seconds_a_layer is None
            else int((began + seconds - start) // max(seconds_a_layer, 1e-9))
        )
        if count < 1 and maps:
            break
        layers = list(range(layer, network.depth + 1))[: max(1, min(count, at_once))]
        maps.update((yield from calibrate(network, layers=layers, **text))["maps"])
        seconds_a_layer = (clock() - start) / len(layers)
    return {"maps": maps, "seconds_a_layer": seconds_a_layer}


def calibrate(
    network: Network,
    sequences: list[list[int]],
    halves: list[list[int]],
    layers: list[int],
    rank: int | None,
    batch_rows: int,
    with_heads: bool = False,
    states: dict[int, torch.Tensor] | None = None,
    keeps_states: bool = False,
) -> Work[Answer]:
    """One sweep: the "maps" of some consecutive layers. ``halves`` gives each token's side, 0 or 1.

    ``states`` has each batch's before the first of them, so that earlier layers need not run.
    With ``keeps_states``, those after the last are returned as "states".
    """
    if network.depth not in network.devices:
        yield wanted_pass([sequences[0][:1]], [])  # one token shows the dtype and a device
    by_side = sorted(
        zip(sequences, halves, strict=True), key=lambda pair: (pair[1][0], len(pair[0]))
    )
    batches = [by_side[at] for at in spans(len(by_side), batch_rows // max(map(len, sequences)))]
    moments = {layer: (Moments(), Moments()) for layer in layers if network.shape(layer)["mixer"]}
    after, projections = {}, _projections(network, list(moments))
    for index, batch in enumerate(batches):
        yield steered_pass([ids for ids, _ in batch])
        rows = whole_rows([len(ids) for ids, _ in batch])
        sides = torch.tensor([side for _, half in batch for side in half])
        if states is not None:
            network.skip(range(1, layers[0]), len(batch), rows.length)
            site = Site(network, layers[0] - 1)
            site.set(states[index].to(site.x, copy=True))
        for layer, pair in moments.items():
            y, a = _input_and_output(network, layer, rows, projections.get(layer))
            require_finite(a, network.dtype)
            for side in sides.unique().tolist():
                pair[side].update(y[sides == side], a[sides == side])
        if keeps_states and layers[-1] < network.depth:
            after[index] = Site(network, layers[-1]).x
        network.skip(range(layers[-1] + 1, network.depth + 1), len(batch), rows.length)
    maps = {layer: _zero(network) for layer in layers}
    for layer in list(moments):
        device = moments[layer][0].yy.device
        own = _own_weights(network, layer, device, projections.get(layer)) if with_heads else None
        maps[layer] = fit(*moments.pop(layer), rank, own)
    return {"maps": maps, "states": after}


def _own_weights(
    network: Network, layer: int, device: torch.device, projection: dict[str, Any] | None
) -> list[torch.Tensor]:
    """What takes a position to its own output: the values by head and the output, with biases."""
    network.devices.setdefault(layer, device)
    block, weights = open_block(network, layer, 1, modules_only=True), Weights(network)

    def with_bias(weight: torch.Tensor, bias: torch.Tensor | None) -> list[torch.Tensor]:
        return [weight, weight.new_zeros(len(weight)) if bias is None else bias]

    weight, bias = with_bias(
        *weights.matrix(block.parts[block.value_role()], network.width, device)
    )
    values = block.values_by_head(weight.T).permute(1, 2, 0)
    inputs = values.shape[0] * values.shape[1]
    output = (
        projection.values() if projection else weights.matrix(block.parts["output"], inputs, device)
    )
    return [values, block.values_by_head(bias), *with_bias(*output)]


def _input_and_output(
    network: Network, layer: int, rows: Rows, projection: dict[str, Any] | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """[N, d] each. With a ``projection`` to fill, the output is made from that module's input."""
    shape = network.shape(layer)
    mixer = network.layer(layer, shape["mixer"])
    arguments = as_table(mixer.inputs)
    y = rows.take(arguments[state_key(arguments)])
    if projection is None:
        return y, rows.take(first(mixer.output))
    module = network.layer(layer, shape["projection"])
    mixed = module.input
    mixed = rows.take(mixed.reshape(len(rows.positions), -1, mixed.shape[-1]))
    if not projection:
        projection["weight"], projection["bias"] = Weights(network).matrix(
            module, mixed.shape[-1], mixed.device
        )
    return y, torch.nn.functional.linear(mixed, **projection)


def _projections(network: Network, layers: list[int]) -> dict[int, dict[str, Any]]:
    """A sandbox must not read a mixer's output, which NDIF 0.1.2 puts back on the first GPU."""
    if not network.is_sandboxed() or "heads" in network.architecture["lacks"]:
        return {}
    return {layer: {} for layer in layers if network.shape(layer)["projection"]}


def _zero(network: Network) -> Affine:
    """For a layer without a mixer."""
    return {"bias": torch.zeros(network.width), "a_mean": torch.zeros(network.width)}
