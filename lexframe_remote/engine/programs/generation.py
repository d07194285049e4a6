"""Continue prompts, each under its own edits.

A new token runs alone, over the model's own cache, unless an edit must see the whole text: a user's
function, a mask, or the ablation of a source.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..edits.layer import Edits
from ..network import Network
from ..passes.running import can_use_cache, run_pass
from ..passes.sources import load_edits
from ..rows import Rows

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Past, Work
    from ..types import SentEdits

    class Sampling(TypedDict):
        temperature: float
        top_p: float | None
        top_k: int | None

    class Continued(TypedDict):
        replies: list[list[int]]


# Float32 holds no temperature much nearer to 0, and none would draw differently.
COLDEST = 1e-30


def generate(
    network: Network,
    sequences: list[list[int]],
    edits: SentEdits,
    max_new_tokens: int,
    sampling: Sampling,
    seeds: list[int],
    stops: list[list[int]],
) -> Work[Continued]:
    """Each reply has its own seed, and ends with the first of the token sequences ``stops``."""
    loaded = yield from load_edits(network, edits)
    randoms = [torch.Generator("cpu").manual_seed(seed) for seed in seeds]
    past: Past | None = None
    unedited_past: Past | None = None
    if can_use_cache(network, loaded):
        # Over a cache, all must end at one position.
        padding = [max(map(len, sequences)) - len(ids) for ids in sequences]
        sequences = [[0] * count + ids for count, ids in zip(padding, sequences, strict=True)]
        loaded = Edits(step.shifted(padding[step.at["sequence"]]) for step in loaded.steps)
        past = {"cache": None, "length": 0, "padding": padding}
        unedited_past = past.copy()
    replies: list[list[int]] = [[] for _ in sequences]
    endings, sizes = set(map(tuple, stops)), set(map(len, stops))
    lengths: list[int | None] = [None] * len(sequences)  # of those that have ended
    network.expect(max_new_tokens)
    while len(replies[0]) < max_new_tokens and None in lengths:
        texts = [ids + reply for ids, reply in zip(sequences, replies, strict=True)]
        activations = yield from run_pass(network, texts, Record(), loaded, past, unedited_past)
        last = Rows([[len(ids) - 1 - activations.offset] for ids in texts])
        tokens = next_tokens(network.own_output(activations, last), sampling, randoms)
        for index, (reply, token) in enumerate(zip(replies, tokens, strict=True)):
            reply.append(token)
            if lengths[index] is None and any(tuple(reply[-size:]) in endings for size in sizes):
                lengths[index] = len(reply)
        network.advance(1)
    return {"replies": [reply[:length] for reply, length in zip(replies, lengths, strict=True)]}


def next_tokens(
    log_probs: torch.Tensor, sampling: Sampling, randoms: list[torch.Generator]
) -> list[int]:
    """As in transformers: the temperature, then the top k, then the fewest that hold top p."""
    if sampling["temperature"] == 0:
        return log_probs.argmax(-1).tolist()
    temperature = min(max(sampling["temperature"], COLDEST), 1 / COLDEST)
    scores = (log_probs - log_probs.amax(-1, keepdim=True)) / temperature
    if sampling["top_k"] is not None:
        scores = scores.where(scores >= scores.topk(sampling["top_k"]).values[:, -1:], -torch.inf)
    probs = scores.softmax(-1)
    if sampling["top_p"] is not None:
        ordered, order = probs.sort(descending=True, stable=True)
        is_needed = ordered.cumsum(-1) - ordered < sampling["top_p"]
        is_needed[:, 0] = True
        probs = probs.scatter(-1, order, ordered * is_needed)
    pairs = zip(probs.cpu(), randoms, strict=True)
    return [int(torch.multinomial(each, 1, generator=random)) for each, random in pairs]
