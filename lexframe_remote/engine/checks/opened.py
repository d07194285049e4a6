"""Compare the opened layers with the model's own."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import length_of
from ..forward import Truth, steered_pass, wanted_pass
from ..layers.opened import open_block
from ..network import Network
from ..rows import whole_rows
from .compare import check_ids, relative_error, require_close

if TYPE_CHECKING:
    from ..types import Work


def check_opened(network: Network) -> Work[None]:
    """Also learns the form of a layer's output, and whether the model caps its scores."""
    settings = network.architecture["opened"]
    assert settings is not None
    ids = check_ids(network.architecture["vocabulary"], network.architecture["max_length"])
    layers = range(1, network.depth + 1)
    yield steered_pass([ids[:1]])
    outputs = length_of(network.layer(1).output)
    for layer in layers:
        network.shape(layer)["outputs"] = outputs
    truth = yield {**wanted_pass([ids], states=[0, *layers], heads=layers), "logits": True}

    errors = _layer_errors(network, truth)
    if settings["score_cap"] is not None:
        # transformers applies the cap with eager attention, and leaves it out with SDPA.
        cap, settings["score_cap"] = settings["score_cap"], None
        uncapped = _layer_errors(network, truth)
        if sum(map(float, uncapped.values())) < sum(map(float, errors.values())):
            errors = uncapped
        else:
            settings["score_cap"] = cap

    logits = network.capped(network.logits(truth.states[network.depth]))
    require_close(network.dtype, errors | {"the head": relative_error(logits, truth.logits)})


def _layer_errors(network: Network, truth: Truth) -> dict[str, torch.Tensor]:
    """Rows are packed otherwise than in the model, so that a hook on one position shows."""
    rows = whole_rows([len(truth.sequences[0])] * 2)
    errors = {}
    for layer in range(1, network.depth + 1):
        block = open_block(network, layer, rows.length)
        x, true = (
            truth.states[layer - 1].to(network.devices[layer]),
            truth.attention[layer].to(network.devices[layer]),
        )
        own = block.project(block.apply("attention_norm", x.repeat(1, 2, 1)), rows)
        a = block.mix(own, tuple(map(rows.pad, own[1:])), rows)
        errors[f"the attention of layer {layer}"] = relative_error(a, true.repeat(1, 2, 1))
        finished = block.finish([(x.roll(1, 1), true.roll(1, 1))])[0].roll(-1, 1)
        errors[f"the output of layer {layer}"] = relative_error(finished, truth.states[layer])
    return errors
