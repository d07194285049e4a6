"""Tiny random models of every family, in which attention matters and windows bite."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

DEPTH, WIDTH, HEADS, VOCABULARY, MAX_LENGTH = 4, 32, 4, 300, 160
WINDOW = 4
WORDS = [" Paris", " Rome", " the", " is", " of", " city", " Mary", " John", " London"]
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = GROUPED | ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 12}


def by_layer_type(full):
    return {
        "full_attention": full | {"rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }


SETTINGS = {
    "olmo3": GROUPED | ALTERNATING | {"rope_parameters": by_layer_type(YARN)},
    "olmo2": GROUPED,
    "smollm3": GROUPED | ALTERNATING | {"use_sliding_window": True, "no_rope_layers": [1, 1, 0, 1]},
    "llama": GROUPED | {"rope_parameters": LLAMA3 | {"rope_theta": 500.0}, "attention_bias": True},
    "mistral": GROUPED | {"sliding_window": WINDOW, "head_dim": 16},
    "mixtral": GROUPED | {"sliding_window": WINDOW, "num_local_experts": 4},
    "qwen2": GROUPED | ALTERNATING | {"use_sliding_window": True},
    "qwen3": GROUPED | ALTERNATING | {"use_sliding_window": True, "head_dim": 16},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA
    | {"rope_parameters": by_layer_type({"rope_type": "linear", "factor": 2.0})},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "gptj": {"rotary_dim": 4},
}
FAMILIES = list(SETTINGS)


def tiny_model(family, seed=0, **changes):
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": HEADS}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": MAX_LENGTH}
    special = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **sizes | special | SETTINGS[family] | changes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    random = np.random.RandomState(seed)  # the same on every machine, as the stored files need
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            noise = torch.tensor(random.randn(*parameter.shape)).float()
            if parameter.dim() == 1:
                parameter.add_(0.2 * noise)
            else:
                is_table = any(part in name for part in ("embed", "wte", "wpe"))
                parameter.copy_(noise * (0.4 if is_table else 1.2 * config.hidden_size**-0.5))
    return model.eval()


def tiny_tokenizer(adds_bos=False):
    """Bytes, and a few whole words."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [word.replace(" ", "Ġ") for word in WORDS]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny(folder, family, **options):
    tiny_model(family, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def random_ids(length, seed=0):
    return random_sequences(1, length, seed)[0].tolist()


def random_sequences(count=8, length=24, seed=100):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(2, 258, (count, length), generator=random)
