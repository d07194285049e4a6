"""Where an answer came from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.records import storable
from ..text.prompts import Tokenized
from .base import Info
from .interventions import AtPosition, Target, head_name


@storable
@dataclass(frozen=True, eq=False)
class Ledger(AtPosition):
    """The steps of a target's order-0 log-probability, in nats, split by where attention read.

    ``base`` is the log-probability at the model's output; of a contrast, the difference of two.
    A layer's ``sources`` and ``sinks`` add up to its step, within ``error``. All three are NaN
    where it is ``unsplit``.
    """

    info: Info
    prompt: Tokenized
    position: int
    target: Target
    base: float
    layers: np.ndarray  # 1..L
    log_probability: np.ndarray  # [layer 0..L]
    steps: np.ndarray  # [layer]
    sources: np.ndarray  # [layer, source position 0..position]
    head_sources: np.ndarray | None  # [layer, head, source position]
    sinks: np.ndarray  # [layer]: the share of weight that goes to no position
    error: np.ndarray  # [layer]
    unsplit: np.ndarray  # [layer]
    top_id: int | None = None

    @property
    def caption(self) -> str:
        return (
            "In nats: what each layer's real attention adds to the order-0 log-probability, over "
            "its typical value. A source is where attention read, which need not be the token "
            "that put the information there."
        )

    def measures(self) -> dict[str, Any]:
        return self._fields("base", "steps", "sources", "head_sources")

    def rows(self) -> Iterator[dict[str, Any]]:
        """A layer's rows of the kinds "source", "sink" and "unsplit" add up to its "step"."""
        for i, layer in enumerate(self.layers.tolist()):
            cells: list[Any] = [("step", None, None, self.steps[i])]
            if self.unsplit[i]:
                cells.append(("unsplit", None, None, self.steps[i]))
            else:
                cells += [("source", s, None, each) for s, each in enumerate(self.sources[i])]
                cells.append(("sink", None, None, self.sinks[i]))
                if self.head_sources is not None:
                    by_head = np.ndenumerate(self.head_sources[i])
                    cells += [("head", s, head, each) for (head, s), each in by_head]
            for kind, source, head, nats in cells:
                yield self._row(
                    {
                        "layer": layer,
                        "block": layer - 1,
                        "kind": kind,
                        "source": source,
                        "source_token": None if source is None else self.prompt.tokens[source],
                        "head": head,
                        "name": None if head is None else head_name(layer, head),
                        "nats": float(nats),
                    }
                )
