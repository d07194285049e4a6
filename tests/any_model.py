"""A tiny random model of any causal type in transformers, with large weights and short windows."""

import copy

import numpy as np
import torch
import transformers
from tiny_models import DEPTH, HEADS, MAX_LENGTH, VOCABULARY, WIDTH, WINDOW

# Each setting, under all the names that configurations give it.
SIZES = {
    "hidden_size d_model n_embd embedding_size word_embed_proj_dim emb_dim lru_width"
    " attention_hidden_size embedding_dim hidden_dim": WIDTH,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
    " encoder_layers num_blocks": DEPTH,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"
    " linear_num_value_heads linear_num_heads swa_num_attention_heads index_n_heads": HEADS,
    "num_key_value_heads num_kv_heads linear_num_key_heads num_global_key_value_heads"
    " swa_num_key_value_heads kv_n_heads": 2,
    "head_dim global_head_dim v_head_dim kv_channels linear_key_head_dim linear_value_head_dim"
    " linear_head_dim swa_head_dim swa_v_head_dim mamba_d_head mamba_head_dim rotary_dim"
    " hidden_size_per_layer_input qk_rope_head_dim qk_nope_head_dim": 8,
    "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff n_inner"
    " intermediate_size_mlp dense_intermediate_size d_inner mlp_intermediate_size": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank index_head_dim"
    " expert_intermediate_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts state_size mamba_d_state"
    " ssm_state_size chunk_size mamba_chunk_size": 4,
    "num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token": 2,
    "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers": 1,
    "mamba_n_heads mamba_num_heads": 8,
    "sliding_window attention_chunk_size window_size attention_window_size local_attention"
    " sliding_window_size": WINDOW,
    "vocab_size vocab_size_per_layer_input decoder_vocab_size": VOCABULARY,
    "max_position_embeddings n_positions max_seq_len max_target_positions context_length"
    " original_max_position_embeddings": MAX_LENGTH,
    "bos_token_id decoder_start_token_id": 0,
    "eos_token_id pad_token_id": 1,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    "is_decoder": True,
}
SMALL = {name: value for names, value in SIZES.items() for name in names.split()}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SPECIAL = {
    "llama4_text": {"floor_scale": 5, "no_rope_layers": [1, 0, 1, 0], "moe_layers": [1, 3]},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "granite": {"residual_multiplier": 0.4, "logits_scaling": 3.0, "attention_multiplier": 0.3},
    "granitemoehybrid": HYBRID,
    "gemma4_text": {"final_logit_softcapping": 4.0},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "kv_channels": 16},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
}


def tiny_settings(kind):
    defaults = transformers.AutoConfig.for_model(kind).to_dict()
    settings = _shrunk(defaults, kind)
    return settings | copy.deepcopy(SPECIAL.get(kind, {}))


def _shrunk(defaults, kind):
    settings = {
        name: SMALL[name]
        for name in defaults
        if name in SMALL and not isinstance(defaults[name], list)
    }
    depth = defaults.get("num_hidden_layers") or len(defaults.get("layers_block_type") or ())
    for name, value in defaults.items():
        if isinstance(value, dict) and name.endswith("_config") and "model_type" in value:
            inner = value["model_type"]
            settings[name] = _shrunk(value, inner) | SPECIAL.get(inner, {}) | {"model_type": inner}
        elif isinstance(value, list) and len(value) == depth > 1:
            kinds = [SMALL[name]] if name in SMALL else list(dict.fromkeys(value))
            settings[name] = (kinds * DEPTH)[:DEPTH]
    if "kv_lora_rank" in settings:  # latent attention has a key for each head
        settings["num_key_value_heads"] = HEADS
    elif (
        "num_attention_heads" in settings
        and "head_dim" not in settings
        and kind in ("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")
    ):
        settings["head_dim"] = 8
    return settings


def tiny_any(kind, attention=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **tiny_settings(kind) | changes)
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > 10**8:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, attn_implementation=attention, dtype=torch.float32)
    random = np.random.default_rng(0)
    for name, parameter in sorted(model.named_parameters(), key=lambda pair: pair[0]):
        noise = torch.tensor(random.standard_normal(parameter.shape, np.float32))
        if parameter.dim() < 2:
            parameter.data += 0.2 * noise
        else:
            is_table = any(part in name for part in ("embed", "wte", "wpe", "conv"))
            parameter.data.copy_(noise * (0.4 if is_table else WIDTH**-0.5))
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.fill_(0.8)
    return model.eval().requires_grad_(False)
