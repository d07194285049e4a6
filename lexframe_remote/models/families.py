"""The supported families, and how a configuration becomes the engine's "architecture".

A family says where its modules are. ``parts`` maps the roles of ``engine.block`` to paths
inside one layer; a role that a family lacks is left out.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InputError

# Those whose angles do not depend on the prompt's length, within the model's own length.
ROTARY_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")

LLAMA_PATHS = {
    "blocks": "model.layers",
    "final_norm": "model.norm",
    "head": "lm_head",
    "embedding": "model.embed_tokens",
    "rotary": "model.rotary_emb",
}
GPT_PATHS = {
    "blocks": "transformer.h",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
    "embedding": "transformer.wte",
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


LLAMA = Family(PROJECTIONS | NORMS_BEFORE)
OLMO = Family(PROJECTIONS | NORMS_AFTER | QK_NORMS)
QWEN = replace(LLAMA, windows="by_layer_type")

FAMILIES = {
    "olmo3": replace(OLMO, windows="by_layer_type", rotary_by_layer_type=True),
    "olmo2": OLMO,
    "smollm3": QWEN,
    "llama": LLAMA,
    "mistral": replace(LLAMA, windows="every_layer"),
    "mixtral": replace(LLAMA, windows="every_layer"),
    "qwen2": QWEN,
    "qwen3": replace(QWEN, parts=QWEN.parts | QK_NORMS, norms_each_head=True),
    "gemma2": Family(GEMMA_PARTS, windows="by_layer_type"),
    "gemma3_text": Family(
        GEMMA_PARTS | QK_NORMS,
        windows="by_layer_type",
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
        GPT_PATHS | {"position_embedding": "transformer.wpe"},
        mlp_parts=("c_fc", "c_proj"),
        fused_projection="by_role",
        norm_centres=True,
    ),
    "gpt_neox": Family(
        NORMS_BEFORE
        | {"qkv": "attention.query_key_value", "output": "attention.dense", "mlp": "mlp"},
        {
            "blocks": "gpt_neox.layers",
            "final_norm": "gpt_neox.final_layer_norm",
            "head": "lm_head",
            "embedding": "gpt_neox.embed_in",
            "rotary": "gpt_neox.rotary_emb",
        },
        mlp_parts=("dense_h_to_4h", "dense_4h_to_h"),
        fused_projection="by_head",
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
        norm_centres=True,
    ),
}


def family_of(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"The family {model_type!r} is not supported. Choose a model of one of these: "
            f"{', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def describe(config: Any) -> dict[str, Any]:
    """Plain values for the engine, which cannot rely on the configuration in a sandbox."""
    kind, family = config.model_type, family_of(config.model_type)
    _refuse_unknown_settings(config)
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = _first(config, "head_dim") or width // heads
    return {
        "family": kind,
        "width": width,
        "depth": config.num_hidden_layers,
        "heads": heads,
        "key_heads": _first(config, "num_key_value_heads") or heads,
        "head_width": head_width,
        "vocabulary": config.vocab_size,
        "max_length": config.max_position_embeddings,
        "paths": dict(family.paths),
        "parts": dict(family.parts),
        "fused_projection": family.fused_projection,
        "norms_each_head": family.norms_each_head,
        "norm_centres": family.norm_centres,
        "parallel": kind == "gptj" or (kind == "gpt_neox" and config.use_parallel_residual),
        "epsilon": _first(config, "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
        "score_cap": config.attn_logit_softcapping if kind == "gemma2" else None,
        "logit_cap": config.final_logit_softcapping if kind.startswith("gemma") else None,
        "rotary_pairs": (config.rotary_dim or head_width) if kind == "gptj" else 0,
        "rotary_by_layer_type": family.rotary_by_layer_type,
        "rotary_settings": rotary_settings(config),
        "layers": [_layer(config, index, head_width) for index in range(config.num_hidden_layers)],
        "mlp": {
            "experts": config.num_local_experts if kind == "mixtral" else 0,
            "activation": _first(config, "hidden_activation", "activation_function", "hidden_act"),
            "parts": list(family.mlp_parts),
            "width": _first(config, "intermediate_size", "n_inner") or 4 * width,
        },
    }


def rotary_settings(config: Any) -> dict[str, dict[str, Any]]:
    """By layer type, or under "all"."""
    settings = _first(config, "rope_parameters") or {}
    by_type = {name: own for name, own in settings.items() if isinstance(own, dict)}
    return by_type or {"all": settings}


def count_parameters(architecture: dict[str, Any], tied: bool) -> int:
    """The matrices alone: norms and biases add less than a thousandth."""
    width, mlp = architecture["width"], architecture["mlp"]
    attention = 2 * (architecture["heads"] + architecture["key_heads"]) * architecture["head_width"]
    each_layer = attention + len(mlp["parts"]) * mlp["width"] * max(mlp["experts"], 1)
    tables = architecture["vocabulary"] * (1 if tied else 2)
    return width * (architecture["depth"] * each_layer + tables)


def _layer(config: Any, index: int, head_width: int) -> dict[str, Any]:
    kind, family = config.model_type, FAMILIES[config.model_type]
    layer_type = config.layer_types[index] if family.windows == "by_layer_type" else None
    slides = family.windows == "every_layer" or layer_type == "sliding_attention"
    scale = (config.query_pre_attn_scalar if kind.startswith("gemma") else head_width) ** -0.5
    rotary = layer_type if family.rotary_by_layer_type else "all"
    if kind == "gpt2":
        scale = scale if config.scale_attn_weights else 1.0
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
    if kind == "gpt2" or (kind == "smollm3" and not config.no_rope_layers[index]):
        rotary = None
    return {"window": config.sliding_window if slides else None, "scale": scale, "rotary": rotary}


def _refuse_unknown_settings(config: Any) -> None:
    for settings in rotary_settings(config).values():
        if settings.get("rope_type", "default") not in ROTARY_TYPES:
            raise InputError(
                f"The rotary scaling {settings['rope_type']!r} is not supported. "
                f"Choose a model with one of these: {', '.join(ROTARY_TYPES)}."
            )
    if _first(config, "use_bidirectional_attention", "add_cross_attention"):
        raise InputError(
            "This model is no causal decoder. Choose one that predicts the next token."
        )


def _first(config: Any, *names: str) -> Any:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), None)
