"""How many bytes a call gets, here and on a server. ``engine/budget`` divides them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..engine.budget import USUAL_MEMORY
from ..errors import InputError

if TYPE_CHECKING:
    from ..engine.types import Architecture

DEFAULT_MEMORY = USUAL_MEMORY
# Of what a GPU has free beside the model and its calibration. The allocator wastes some too.
DEVICE_SHARE = 0.6
LEAST_DEVICE_MEMORY = 10**8
DEFAULT_UPLOAD = 40 * 10**6
# The server holds 512 MB; the rest is left for code, ids and framing.
LARGEST_REQUEST = 480 * 10**6
# NDIF lets a model's process grow to 1.15 times its weights, plus 500 MiB.
SERVER_SPARE_SHARE, SERVER_SPARE_BYTES = 0.15, 500 * 2**20
SERVER_SAFETY = 0.7
# An ordinary key's sandbox is another process, outside that cap.
SANDBOX_MEMORY = 4 * 10**9
# Its id, text and probability, as arrays and then as JSON.
BYTES_PER_TOP_TOKEN = 200


def calibration_bytes(architecture: Architecture) -> int:
    return 4 * architecture["depth"] * architecture["width"] ** 2


def device_budget(spare: int) -> int:
    """The default on a GPU. It moves in steps, so that like runs plan alike and round alike."""
    share = int(DEVICE_SHARE * spare)
    step = DEFAULT_MEMORY if share >= DEFAULT_MEMORY else LEAST_DEVICE_MEMORY
    return max(LEAST_DEVICE_MEMORY, share // step * step)


def server_spare(architecture: Architecture) -> int:
    """What the model's own process may use for its passes and module calls."""
    weights = 2 * architecture["parameters"]
    return int(SERVER_SAFETY * (SERVER_SPARE_SHARE * weights + SERVER_SPARE_BYTES))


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
