"""The tokens that many results list most often, layer by layer."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ..support.records import Frozen, JsonObject, jsonable, storable


@storable
@dataclass(frozen=True, eq=False)
class FrequentTokens(Frozen):
    """[layer, k]: each token, and the share of all positions at which it is listed."""

    tokens: np.ndarray
    share: np.ndarray

    def to_json(self) -> JsonObject:
        return dict(jsonable(vars(self)))


class Tally:
    def __init__(self, layers: int) -> None:
        self.counts: list[Counter[str]] = [Counter() for _ in range(layers)]
        self.positions = self.top_k = 0

    def add(self, tokens: np.ndarray) -> None:
        """[layer, position, k], in which "" is no token."""
        self.positions, self.top_k = self.positions + tokens.shape[1], tokens.shape[2]
        for counts, listed in zip(self.counts, tokens, strict=True):
            counts.update(filter(None, listed.T.ravel()))  # by rank, which then breaks ties

    def frequent(self) -> FrequentTokens:
        tokens = np.full((len(self.counts), self.top_k), "", object)
        share = np.zeros(tokens.shape)
        for layer, counts in enumerate(self.counts):
            for rank, (token, count) in enumerate(counts.most_common(self.top_k)):
                tokens[layer, rank], share[layer, rank] = token, count / self.positions
        return FrequentTokens(tokens, share)
