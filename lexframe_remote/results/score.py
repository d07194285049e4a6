"""How likely each layer makes a whole answer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.records import storable
from ..text.prompts import Tokenized
from .base import Info, Measured, with_columns


@storable
@dataclass(frozen=True, eq=False)
class Score(Measured):
    """In nats. Each token of the answer is read after the true ones before it."""

    info: Info
    prompt: Tokenized
    ids: np.ndarray
    tokens: np.ndarray
    layers: np.ndarray
    log_probability: np.ndarray  # [layer]: of the whole answer
    token_log_probability: np.ndarray  # [layer, token]
    output_log_probability: float  # the model's own
    is_greedy: bool  # whether each token is the model's top one

    def measures(self) -> dict[str, Any]:
        return {
            "log_probability": self.log_probability,
            "output_log_probability": self.output_log_probability,
        }

    def is_correct(self) -> bool:
        return self.is_greedy

    def rows(self) -> Iterator[dict[str, Any]]:
        shared = {
            "prompt": self.prompt.text,
            "answer": "".join(self.tokens),
            "method": self.info.method,
        }
        for layer, value in zip(self.layers.tolist(), self.log_probability.tolist(), strict=True):
            yield with_columns(shared | {"layer": layer, "log_probability": value}, self.prompt)
