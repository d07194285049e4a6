"""Describe a model for the engine, and choose its route."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from . import families
from .identity import digest_of_family, digest_of_settings
from .structure import Finder, Structure, unreadable

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

    from ..engine.types import Architecture, Feature, LayerShape, OpenedSettings

# For models that set no length of their own.
LONGEST_PROMPT = 2**20
LENGTH_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions")
MLP_WIDTH_NAMES = ("intermediate_size", "ffn_dim", "decoder_ffn_dim", "n_inner")
CAP_NAMES = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
RECURRENT_CHUNK = 64
NO_NEURONS = "its MLPs are mixtures of experts, or their last projection is not found"


def describe(
    config: PretrainedConfig,
    modules: Callable[[], Any],
    route: str = "auto",
    given: Structure | None = None,
) -> Architecture:
    """``modules`` gives the model, with weights or without. The opened route needs none."""
    if families.first_of(config, "use_bidirectional_attention", "add_cross_attention") is True:
        raise unreadable("it is no causal decoder", "Choose one that predicts the next token.")
    settings = families.opened_settings(config)
    if settings is not None and route != "general" and given is None:
        return _opened(config, settings)
    if route == "opened":
        raise InputError(
            f"The opened route is for plain models of these types: {', '.join(families.FAMILIES)}. "
            "Leave the route out."
        )
    model = modules()
    general = _general(model, model.config.get_text_config(decoder=True), given or Structure())
    if settings is not None:  # one calibration serves both routes
        general["configuration"] = digest_of_family(settings)
    return general


def _opened(config: PretrainedConfig, settings: OpenedSettings) -> Architecture:
    family = families.FAMILIES[config.model_type]
    projection = family.parts["output"]
    shape = _layer_shape(projection.partition(".")[0], projection, settings["heads"])
    shape["mixer_output"], shape["side_by_side"] = projection, True
    shape["post_norm"] = family.parts.get("attention_post_norm")
    shape["mlp_writer"] = family.parts.get("mlp_post_norm", family.parts["mlp"])
    if not family.has_experts:
        shape["neurons"] = {
            "projection": f"{family.parts['mlp']}.{family.mlp_parts[-1]}",
            "count": settings["mlp"]["width"],
            "post_norm": family.parts.get("mlp_post_norm"),
        }
    return {
        "family": config.model_type,
        "configuration": digest_of_family(settings),
        "route": "opened",
        "width": settings["width"],
        "depth": settings["depth"],
        "heads": settings["heads"],
        "heads_width": settings["heads"] * settings["head_width"],
        "vocabulary": settings["vocabulary"],
        "max_length": config.max_position_embeddings,
        "mlp_width": settings["mlp"]["width"],
        "parameters": families.count_parameters(settings, config.tie_word_embeddings),
        "blocks": family.paths["blocks"],
        "before_head": [family.paths["final_norm"]],
        "head": "lm_head",
        "head_inputs": settings["width"],
        "norm_centres": family.norm_centres,
        "logit_scale": 1.0,
        "logit_cap": config.final_logit_softcapping if family.caps_logits else None,
        "takes_logits_to_keep": True,
        "layers": [shape.copy() for _ in range(settings["depth"])],
        "opened": settings,
        "lacks": {} if shape["neurons"] else {"neurons": NO_NEURONS},
        "attention": config._attn_implementation or "",
        "derivatives": {},
        "repeated_layers": [],
    }


def _general(model: PreTrainedModel, config: PretrainedConfig, given: Structure) -> Architecture:
    finder = Finder(model, config, given)
    width = families.first_of(config, "hidden_size", "d_model")
    head = model.get_submodule(finder.head())
    if not isinstance(width, int) or not hasattr(head, "out_features"):
        raise unreadable("it names no hidden size, or its head is no linear map")
    layers = [_found_layer(finder, number, width) for number in range(1, len(finder.layers) + 1)]
    heads = max(shape["heads"] for shape in layers)
    lacks: dict[Feature, str] = {}
    if not heads:
        lacks["heads"] = "its mixers have no output projection over heads"
    if not any(shape["neurons"] for shape in layers):
        lacks["neurons"] = NO_NEURONS
    mlp_width = families.first_of(config, *MLP_WIDTH_NAMES) or 4 * width
    return {
        "family": model.config.model_type,
        "configuration": digest_of_settings(config, [shape["mixer"] for shape in layers]),
        "route": "general",
        "width": width,
        "depth": len(layers),
        "heads": heads,
        "heads_width": width,
        "vocabulary": head.out_features,
        "max_length": _max_length(config),
        "mlp_width": max(mlp_width) if isinstance(mlp_width, list | tuple) else mlp_width,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "blocks": finder.layers_path,
        "before_head": finder.before_head(),
        "head": finder.head(),
        "head_inputs": head.in_features,
        "norm_centres": False,
        "logit_scale": 1.0,
        "logit_cap": families.first_of(config, *CAP_NAMES),
        "takes_logits_to_keep": "logits_to_keep"
        in inspect.signature(type(model).forward).parameters,
        "layers": layers,
        "opened": None,
        "lacks": lacks,
        "attention": config._attn_implementation or "eager",
        "derivatives": {},
        "repeated_layers": [],
    }


def _found_layer(finder: Finder, number: int, width: int) -> LayerShape:
    path = finder.mixer(number)
    if path is None:
        return _layer_shape(None, None, 0) | {"neurons": finder.neurons(number)}
    mixer = finder.layers[number - 1].get_submodule(path)
    projection, heads = finder.projection_and_heads(mixer)
    shape = _layer_shape(path, projection and f"{path}.{projection}", heads)
    shape["post_norm"], shape["neurons"] = finder.post_norm(number), finder.neurons(number)
    shape["head_inputs"] = finder.head_inputs(number, path, shape["projection"])
    widest = max(getattr(module, "out_features", width) for module in mixer.modules())
    shape["mixer_bytes"] = 4 * 12 * max(widest, width)
    is_recurrent = any(
        "Conv" in type(each).__name__ and hasattr(each, "groups") for each in mixer.modules()
    )
    shape["side_by_side"] = not is_recurrent
    if is_recurrent:  # without special kernels, a scan holds a state for each token
        chunk = shape["mixer_chunk"] = getattr(mixer, "chunk_size", RECURRENT_CHUNK)
        scanned = max(getattr(mixer, "intermediate_size", 0), heads * chunk)
        shape["mixer_bytes"] += 4 * 4 * scanned * getattr(mixer, "ssm_state_size", 1)
    return shape


def _layer_shape(mixer: str | None, projection: str | None, heads: int) -> LayerShape:
    return {
        "mixer": mixer,
        "mixer_output": mixer,
        "projection": projection,
        "post_norm": None,
        "mlp_writer": None,
        "heads": heads,
        "neurons": None,
        "head_inputs": {},
        "mixer_bytes": 0,
        "mixer_chunk": 1,
        "keep": 1.0,
        "gain": 1.0,
        "post_norm_centres": False,
        "outputs": 0,
        "mixer_outputs": 0,
        "token_inputs": [],
        "side_by_side": False,
    }


def _max_length(config: PretrainedConfig) -> int:
    """Past its first length, ``longrope`` turns the earlier positions anew: it is not causal."""
    lengths = [LONGEST_PROMPT, families.first_of(config, *LENGTH_NAMES)]
    for rotary in families.rotary_settings(config).values():
        if rotary.get("rope_type") == "longrope":
            name = "original_max_position_embeddings"
            lengths += [rotary.get(name), getattr(config, name, None)]
    return min(length for length in lengths if isinstance(length, int) and length > 0)
