"""Where an answer came from."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..support.components import head_name
from ..support.records import storable
from ..text.prompts import Tokenized
from .base import Info, Label, Measure, Row
from .interventions import AtPosition, Target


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
    correct: bool | None = None

    MAPS: ClassVar = {"sources": "where attention read"}
    TITLE: ClassVar = "the ledger"
    MEASURES: ClassVar = {
        "base": Measure((), "The target"),
        "steps": Measure(("layer",), "step (nats)"),
        "sources": Measure(("layer", "position"), "read there (nats)"),
        "head_sources": Measure(("layer", "head", "position")),
    }

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        sources = range(self.position + 1)
        back = [f"{self.position - s} before the one read" for s in sources[:-1]] + ["the one read"]
        return [(*ways, way) for ways, way in zip(self._labels(sources, ()), back, strict=True)]

    @property
    def caption(self) -> str:
        return (
            "In nats: what each layer's real attention adds to the order-0 log-probability, over "
            "its typical value. A source is where attention read, not how much its token "
            "matters: what a token says is often read at a later position. To test one, ablate it."
        )

    def rows(self) -> Iterator[Row]:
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
