"""The model's own log-probabilities of some tokens after a text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..forward import wanted_pass
from ..network import Network
from ..rows import Rows

if TYPE_CHECKING:
    from ..types import Answer, Work


def spelling_odds(network: Network, ids: list[int], pairs: list[list[int]]) -> Work[Answer]:
    """For each pair of tokens, the log of how many times likelier the second is."""
    truth = yield wanted_pass([ids], [])
    log_probs = truth.output(network, Rows([[len(ids) - 1]]))[0]
    typed, other = map(list, zip(*pairs, strict=True))
    return {"log_odds": log_probs[other] - log_probs[typed]}
