"""The families that the opened route knows, and how a configuration becomes its settings.

A family says where its modules are. ``parts`` maps the roles of ``engine.layers.opened`` to paths
inside one layer; a role that a family lacks is left out.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from ..engine.types import AttentionSettings, OpenedSettings

# Those whose angles do not depend on the prompt's length, within the model's own length.
ROTARY_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")

LLAMA_PATHS = {
    "blocks": "model.layers",
    "final_norm": "model.norm",
    "rotary": "model.rotary_emb",
}
GPT_PATHS = {
    "blocks": "transformer.h",
    "final_norm": "transformer.ln_f",
}
PROJECTIONS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "mlp": "mlp",
}
NORMS_BEFORE = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
NORMS_AFTER = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
QK_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
GEMMA_PARTS = PROJECTIONS | NORMS_BEFORE | NORMS_AFTER | {"mlp_norm": "pre_feedforward_layernorm"}


@dataclass(frozen=True)
class Family:
    parts: dict[str, str]
    paths: dict[str, str] = field(default_factory=LLAMA_PATHS.copy)
    mlp_parts: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    fused_projection: str | None = None
    windows: str | None = None  # "every_layer", or "by_layer_type"
    norms_each_head: bool = False
    norm_centres: bool = False
    rotary_by_layer_type: bool = False
    rotary_pairs: bool = False
    parallel: bool | str = False  # or the name of the setting that says so
    caps_scores: bool = False
    caps_logits: bool = False
    has_experts: bool = False
    scale_switches: bool = False
    rotary_layers: str | None = None  # the setting that says which layers turn their keys
    scale_by: str | None = None  # the setting that stands for the head's width in a score's scale


LLAMA = Family(PROJECTIONS | NORMS_BEFORE)
OLMO = Family(PROJECTIONS | NORMS_AFTER | QK_NORMS)
QWEN = replace(LLAMA, windows="by_layer_type")
GEMMA = Family(
    GEMMA_PARTS, windows="by_layer_type", caps_logits=True, scale_by="query_pre_attn_scalar"
)

FAMILIES = {
    "olmo3": replace(OLMO, windows="by_layer_type", rotary_by_layer_type=True),
    "olmo2": OLMO,
    "smollm3": replace(QWEN, rotary_layers="no_rope_layers"),
    "llama": LLAMA,
    "mistral": replace(LLAMA, windows="every_layer"),
    "mixtral": replace(LLAMA, windows="every_layer", has_experts=True),
    "qwen2": QWEN,
    "qwen3": replace(QWEN, parts=QWEN.parts | QK_NORMS, norms_each_head=True),
    "gemma2": replace(GEMMA, caps_scores=True),
    "gemma3_text": replace(
        GEMMA,
        parts=GEMMA_PARTS | QK_NORMS,
        norms_each_head=True,
        rotary_by_layer_type=True,
    ),
    "gpt2": Family(
        {
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "output": "attn.c_proj",
            "mlp_norm": "ln_2",
            "mlp": "mlp",
        },
        GPT_PATHS,
        mlp_parts=("c_fc", "c_proj"),
        fused_projection="by_role",
        scale_switches=True,
        norm_centres=True,
    ),
    "gpt_neox": Family(
        NORMS_BEFORE
        | {"qkv": "attention.query_key_value", "output": "attention.dense", "mlp": "mlp"},
        {
            "blocks": "gpt_neox.layers",
            "final_norm": "gpt_neox.final_layer_norm",
            "rotary": "gpt_neox.rotary_emb",
        },
        mlp_parts=("dense_h_to_4h", "dense_4h_to_h"),
        fused_projection="by_head",
        parallel="use_parallel_residual",
        norm_centres=True,
    ),
    "gptj": Family(
        {
            "attention_norm": "ln_1",
            "query": "attn.q_proj",
            "key": "attn.k_proj",
            "value": "attn.v_proj",
            "output": "attn.out_proj",
            "mlp_norm": "ln_1",
            "mlp": "mlp",
        },
        GPT_PATHS,
        mlp_parts=("fc_in", "fc_out"),
        parallel=True,
        rotary_pairs=True,
        norm_centres=True,
    ),
}


# The types that the tests hold to transformers' own pass.
TESTED_TYPES = (
    *FAMILIES,
    "gemma3",
    "gemma4",
    "gemma4_text",
    "gpt_oss",
    "qwen3_moe",
    "olmoe",
    "glm4_moe",
    "deepseek_v3",
    "phi3",
    "qwen3_5",
    "qwen3_5_text",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "olmo_hybrid",
    "llama4",
    "llama4_text",
    "gemma",
    "olmo",
    "phi",
    "opt",
)


def opened_settings(config: PretrainedConfig) -> OpenedSettings | None:
    """None for a model that the opened route does not know."""
    kind, family = config.model_type, FAMILIES.get(config.model_type)
    scalings = {each.get("rope_type", "default") for each in rotary_settings(config).values()}
    if family is None or not scalings <= set(ROTARY_TYPES):
        return None
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = first_of(config, "head_dim") or width // heads
    return {
        "family": kind,
        "width": width,
        "depth": config.num_hidden_layers,
        "heads": heads,
        "key_heads": first_of(config, "num_key_value_heads") or heads,
        "head_width": head_width,
        "vocabulary": config.vocab_size,
        "rotary": family.paths.get("rotary"),
        "parts": dict(family.parts),
        "fused_projection": family.fused_projection,
        "norms_each_head": family.norms_each_head,
        "norm_centres": family.norm_centres,
        "parallel": getattr(config, family.parallel)
        if isinstance(family.parallel, str)
        else family.parallel,
        "epsilon": first_of(config, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
        "score_cap": config.attn_logit_softcapping if family.caps_scores else None,
        "rotary_pairs": (config.rotary_dim or head_width) if family.rotary_pairs else 0,
        "rotary_by_layer_type": family.rotary_by_layer_type,
        "rotary_settings": rotary_settings(config),
        "layers": [_layer(config, index, head_width) for index in range(config.num_hidden_layers)],
        "mlp": {
            "experts": config.num_local_experts if family.has_experts else 0,
            "activation": first_of(
                config, "hidden_activation", "activation_function", "hidden_act"
            ),
            "parts": list(family.mlp_parts),
            "width": first_of(config, "intermediate_size", "n_inner") or 4 * width,
        },
    }


def rotary_settings(config: PretrainedConfig) -> dict[str, dict[str, Any]]:
    """By layer type, or under "all"."""
    settings = first_of(config, "rope_parameters") or {}
    by_type = {name: setting for name, setting in settings.items() if isinstance(setting, dict)}
    return by_type or {"all": settings}


def count_parameters(architecture: OpenedSettings, tied: bool) -> int:
    """The matrices alone: norms and biases add less than a thousandth."""
    width, mlp = architecture["width"], architecture["mlp"]
    attention = 2 * (architecture["heads"] + architecture["key_heads"]) * architecture["head_width"]
    each_layer = attention + len(mlp["parts"]) * mlp["width"] * max(mlp["experts"], 1)
    tables = architecture["vocabulary"] * (1 if tied else 2)
    return width * (architecture["depth"] * each_layer + tables)


def _layer(config: PretrainedConfig, index: int, head_width: int) -> AttentionSettings:
    family = FAMILIES[config.model_type]
    layer_type = config.layer_types[index] if family.windows == "by_layer_type" else None
    slides = family.windows == "every_layer" or layer_type == "sliding_attention"
    scale = (getattr(config, family.scale_by) if family.scale_by else head_width) ** -0.5
    rotary = layer_type if family.rotary_by_layer_type else "all"
    if family.scale_switches:
        scale = scale if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
    is_turned = not family.rotary_layers or getattr(config, family.rotary_layers)[index]
    if not (is_turned and (family.rotary_pairs or "rotary" in family.paths)):
        rotary = None
    return {"window": config.sliding_window if slides else None, "scale": scale, "rotary": rotary}


def first_of(config: PretrainedConfig, *names: str) -> Any:
    """The first of these settings that the configuration has."""
    for name in names:
        with suppress(Exception):  # transformers raises for a setting that differs by layer
            if (value := getattr(config, name)) is not None:
                return value
    return None
