"""Compare the opened layers with the model's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..calls import length_of
from ..compare import check_ids, relative_error, require_close
from ..network import Network
from ..passes.running import steered_pass
from ..routes.block import open_block, settings_of
from ..rows import whole_rows

if TYPE_CHECKING:
    from ..protocols import Work


def check_opened(network: Network) -> Work[None]:
    """Also learns the form of a layer's output, and whether the model caps its scores."""
    settings = settings_of(network)
    ids = check_ids(network.architecture["vocabulary"], network.architecture["max_length"])
    layers = range(1, network.depth + 1)
    yield steered_pass([ids[:1]])
    outputs = length_of(network.layer(1).output)
    for layer in layers:
        network.shape(layer)["outputs"] = outputs
    activations = yield {
        **steered_pass([ids], logits=True),
        "record": Record([0, *layers], heads=layers),
    }

    errors = _layer_errors(network, activations)
    if settings["score_cap"] is not None:
        # transformers applies the cap with eager attention, and leaves it out with SDPA.
        cap, settings["score_cap"] = settings["score_cap"], None
        uncapped = _layer_errors(network, activations)
        if sum(map(float, uncapped.values())) < sum(map(float, errors.values())):
            errors = uncapped
        else:
            settings["score_cap"] = cap

    logits = network.capped(network.own_logits(activations.states[network.depth]))
    assert activations.logits is not None
    require_close(network.dtype, errors | {"the head": relative_error(logits, activations.logits)})


def _layer_errors(network: Network, activations: Activations) -> dict[str, torch.Tensor]:
    """Rows are packed otherwise than in the model, so that a hook on one position shows."""
    rows = whole_rows([len(activations.sequences[0])] * 2)
    errors = {}
    for layer in range(1, network.depth + 1):
        block = open_block(network, layer, rows.length)
        x = activations.states[layer - 1].to(network.devices[layer])
        true = activations.attention[layer].to(network.devices[layer])
        y = block.apply("attention_norm", x.repeat(1, 2, 1))
        own = block.project(y, rows)
        a = block.mix(y, own, tuple(map(rows.pad, own)), rows)
        errors[f"the attention of layer {layer}"] = relative_error(a, true.repeat(1, 2, 1))
        finished = block.finish([(x.roll(1, 1), true.roll(1, 1))])[0].roll(-1, 1)
        errors[f"the output of layer {layer}"] = relative_error(finished, activations.states[layer])
    return errors
