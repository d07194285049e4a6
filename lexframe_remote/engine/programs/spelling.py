"""The model's own log-probabilities of some tokens after a text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..network import Network
from ..passes.running import run_pass
from ..rows import Rows

if TYPE_CHECKING:
    from typing import TypedDict

    from ..protocols import Work

    class Odds(TypedDict):
        log_odds: torch.Tensor


def spelling_odds(network: Network, ids: list[int], pairs: list[list[int]]) -> Work[Odds]:
    """For each pair of tokens, the log of how many times likelier the second is."""
    activations = yield from run_pass(network, [ids], Record())
    log_probs = network.output(activations, Rows([[len(ids) - 1]]))[0]
    typed, other = map(list, zip(*pairs, strict=True))
    return {"log_odds": log_probs[other] - log_probs[typed]}
