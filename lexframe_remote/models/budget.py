"""Plan the engine's chunk sizes, and a remote calibration's rank, from budgets in bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..engine.budget import STREAMS_IN_A_BUDGET
from ..errors import InputError
from .routes import route_of

if TYPE_CHECKING:
    from ..engine.types import Architecture, Limits

DEFAULT_MEMORY = 2 * 10**9
DEFAULT_UPLOAD = 40 * 10**6
# The server holds 512 MB; the rest is left for code, ids and framing.
LARGEST_REQUEST = 480 * 10**6
# NDIF lets a model's process grow to 1.15 times its weights, plus 500 MiB.
SERVER_SPARE_SHARE, SERVER_SPARE_BYTES = 0.15, 500 * 2**20
SERVER_SAFETY = 0.7
# An ordinary key's sandbox is another process, outside that cap.
SANDBOX_MEMORY = 4 * 10**9
LARGEST_BATCH_TOKENS = 2048
# Products gain nothing from more, and larger arrays leave the cache and cost page faults. A GPU or
# a sandbox pays for each call instead, so there only memory limits a batch.
ROWS_ON_A_CPU = 2560
# Its id, text and probability, as arrays and then as JSON.
BYTES_PER_TOP_TOKEN = 200


def server_spare(architecture: Architecture) -> int:
    """What the model's own process may use for its passes and module calls."""
    weights = 2 * architecture["parameters"]
    return int(SERVER_SAFETY * (SERVER_SPARE_SHARE * weights + SERVER_SPARE_BYTES))


def state_bytes(architecture: Architecture, tokens: int) -> int:
    """The true states of every layer, which a pass keeps."""
    return 4 * tokens * architecture["width"] * (architecture["depth"] + 1)


def batch_tokens(architecture: Architecture, budget: int, arrays: int = 1) -> int:
    return max(1, min(arrays * LARGEST_BATCH_TOKENS, budget // 8 // state_bytes(architecture, 1)))


def replies_at_once(architecture: Architecture, budget: int) -> int:
    """Each has its logits, and a few copies of them while a token is drawn."""
    return max(1, budget // 8 // (6 * 4 * architecture["vocabulary"]))


def plan_limits(
    architecture: Architecture, budget: int, for_calls: int, tokens: int, on_own_cpu: bool
) -> Limits:
    """Each divisor is the bytes that one unit keeps alive, times the inverse of its share.

    ``budget`` is for our own tensors, and ``for_calls`` for what the model's modules make.
    """
    free = max(budget - state_bytes(architecture, tokens), budget // 4)
    calls = min(free, for_calls)
    mlp_row = 3 * 4 * architecture["mlp_width"]
    head_row = 5 * 4 * architecture["vocabulary"]
    streams = calls if route_of(architecture).runs_whole_layers else free
    return {
        "stream_rows": ROWS_ON_A_CPU if on_own_cpu else free,
        "stream_bytes": max(1, streams // STREAMS_IN_A_BUDGET),
        "scores": max(1, free // (16 * 8)),
        "mlp_rows": max(1, calls // (mlp_row * 12)),
        "head_rows": max(1, calls // (head_row * 3)),
        "probe_numbers": max(1, calls // (16 * 8)),
    }


def calibration_rows(architecture: Architecture, budget: int, on_own_cpu: bool) -> int:
    """The tokens of one batch of the model's own pass."""
    mixer = max(shape["mixer_bytes"] for shape in architecture["layers"])
    row = max(mixer, 4 * (8 * architecture["width"] + 3 * architecture["mlp_width"]))
    return max(1, min(ROWS_ON_A_CPU if on_own_cpu else budget, budget // 4 // row))


def calibration_layers(width: int, budget: int) -> int:
    """How many layers a sweep serves. Each holds four float32 moments, and perhaps a projection."""
    fit, each = 8 * 8 * width**2, (4 * 4 + 2) * width**2
    return max(1, (budget - fit) // each)


def require_few_tokens(
    states: int, top_k: int, budget: int, which: str = "top", fix: str = "Lower --top-k"
) -> None:
    most = max(budget, DEFAULT_MEMORY) // BYTES_PER_TOP_TOKEN
    if states * top_k > most:
        raise InputError(
            f"The {which} {top_k:,} tokens of {states:,} states are {states * top_k:,}, and the "
            f"limit is {most:,}. {fix}, read fewer states, or raise --memory-budget."
        )


def lowest_measured_rank(width: int) -> int:
    return max(1, width // 64)


def remote_rank(width: int, depth: int, upload: int) -> int:
    """d/8, lowered to fit the budget, but not below d/64 while one request can hold that."""
    per_rank = (2 * width + 4) * depth  # two int8 factors and a scale, for each layer
    upload -= 4 * width * depth  # the biases
    floor = min(lowest_measured_rank(width), LARGEST_REQUEST // per_rank)
    return max(1, floor, min(width // 8, min(upload, LARGEST_REQUEST) // per_rank))
