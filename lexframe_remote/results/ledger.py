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

    Attributes:
        base: The log-probability at the model's output, at ``position``. Of a contrast it is the
            difference of two.
        log_probability: At order 0, [layer 0..L].
        steps: Its rise in each of the ``layers``, 1 to L.
        sources: Each step's split, [layer, source position].
        head_sources: [layer, head, source position].
        sinks: The share of the weight that goes to no position, [layer].
        error: By how much the sources and sinks miss the step, [layer].
        unsplit: The layers whose sources, sinks and error are NaN, [layer].
    """

    info: Info
    prompt: Tokenized
    position: int
    target: Target
    base: float
    layers: np.ndarray
    log_probability: np.ndarray
    steps: np.ndarray
    sources: np.ndarray
    head_sources: np.ndarray | None
    sinks: np.ndarray
    error: np.ndarray
    unsplit: np.ndarray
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
