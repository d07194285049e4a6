"""Short names for Hub ids."""

DEFAULT_MODEL = "smollm2"

ALIASES = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M",
    "smollm2-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B-Base",
    "olmo3": "allenai/Olmo-3-1025-7B",
    "gpt2": "openai-community/gpt2",
    "pythia-70m": "EleutherAI/pythia-70m",
    "gptj": "EleutherAI/gpt-j-6b",
    "gemma2-9b-it": "google/gemma-2-9b-it",
    "llama3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama3.1-70b": "meta-llama/Llama-3.1-70B",
    "llama3.1-70b-instruct": "meta-llama/Llama-3.1-70B-Instruct",
    "llama3.1-405b-instruct": "meta-llama/Llama-3.1-405B-Instruct",
    "llama3.1-405b": "meta-llama/Llama-3.1-405B",
}
