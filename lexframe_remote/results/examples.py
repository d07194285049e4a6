"""The places in a corpus where something is most active."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..support.records import storable
from .base import Info, Result, Row


@storable
@dataclass(frozen=True, eq=False)
class Examples(Result):
    """Max-activating examples. Arrays are [of, top], the largest value first.

    Attributes:
        names, measures: [of]: each one's name, and what its values are: a neuron's "activation",
            the "norm" of a write or a state, or a vector's dot "product".
        values: That measure at each place.
        texts: Which of the given texts it is in, counted from 0.
        positions: Which token of that text it is.
        tokens: That token.
        contexts: The text around it.
        context_tokens, context_values: [of, top, 2 context + 1]: the tokens around it, with it in
            the middle, and their values. Past an end they are "" and NaN.
        searched_texts, searched_tokens: How many there were.
        vectors_at: For vectors, what they were multiplied with.
        lowest: Whether these are the smallest values, with the smallest first.
    """

    info: Info
    names: tuple[str, ...]
    measures: tuple[str, ...]
    values: np.ndarray
    texts: np.ndarray
    positions: np.ndarray
    context_tokens: np.ndarray
    context_values: np.ndarray
    contexts: np.ndarray
    searched_texts: int
    searched_tokens: int
    vectors_at: str | None
    lowest: bool

    @property
    def tokens(self) -> np.ndarray:
        return self.context_tokens[..., self.context_tokens.shape[-1] // 2]

    def rows(self) -> Iterator[Row]:
        for index, rank in np.ndindex(self.values.shape):
            yield {
                "name": self.names[index],
                "measure": self.measures[index],
                "rank": rank + 1,
                "value": float(self.values[index, rank]),
                "text": int(self.texts[index, rank]),
                "position": int(self.positions[index, rank]),
                "token": self.tokens[index, rank],
                "context": self.contexts[index, rank],
                "edits": "; ".join(self.info.edits),
            }
