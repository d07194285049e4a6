"""Continue a prompt under edits.

A new token runs alone, over the model's own cache, unless an edit must see the whole text: a user's
function, or the ablation of a source.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..network import Network
from ..rows import Rows
from ..sources import edited_pass, with_sources

if TYPE_CHECKING:
    from ..types import Answer, EditStep, Work


def generate(
    network: Network,
    ids: list[int],
    edits: list[EditStep],
    functions: list[Any],
    max_new_tokens: int,
    temperature: float,
    seed: int,
    stop_ids: list[int],
) -> Work[Answer]:
    edits = yield from with_sources(network, edits)
    random = torch.Generator("cpu").manual_seed(seed)
    new: list[int] = []
    network.expect(max_new_tokens)
    sees_all = bool(functions) or any(edit["kind"] == "unread" for edit in edits)
    pasts: Any = None
    if network.cache_name and not sees_all:
        pasts = ({"cache": None, "length": 0}, {"cache": None, "length": 0})
    while len(new) < max_new_tokens and not (new and new[-1] in stop_ids):
        truth = yield from edited_pass(network, [ids + new], [], edits, functions, pasts)
        log_probs = truth.output(network, Rows([[len(ids) + len(new) - 1 - truth.offset]]))[0].cpu()
        if temperature > 0:
            probs = ((log_probs - log_probs.max()) / temperature).softmax(-1)
            new.append(int(torch.multinomial(probs, 1, generator=random)))
        else:
            new.append(int(log_probs.argmax()))
        network.advance(1)
    return {"ids": new}
