"""Max-activating examples: a corpus streams through the model, and the top places are kept."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import Backend
from ..context import warn
from ..edits.base import Edit
from ..edits.model import count_of
from ..errors import InputError
from ..fitting.supply import Supplier
from ..models.limits import require_few_tokens
from ..resolving.corpus import Texts
from ..resolving.stretches import Stretch, documents_of, stretches_of
from ..resolving.taps import taps_of
from ..resolving.vectors import are_names, placed_vectors
from ..results.base import Info
from ..results.examples import Examples
from ..support.components import neuron_name
from ..support.selection import resolve_index, whole_number
from .plan import Outcome
from .recording import RecordsTaps, arrays_by_prompt
from .streams import Prompts

if TYPE_CHECKING:
    from ..engine.programs.recording import Tap, Tapped

USUAL_LENGTH, SHORTEST_LENGTH = 256, 8
MOST_CONTEXT = 1000


@dataclass(frozen=True)
class ExampleOptions:
    """As ``LexFrame.examples`` explains them."""

    of: object
    layer: int | None
    top: int
    lowest: bool
    skip: int
    context: int
    length: int | None
    edits: Sequence[Edit]


class MeasureActivity(RecordsTaps[ExampleOptions, tuple[Info, np.ndarray]]):
    """For a stretch of text, a number for each position and each of the ``names``."""

    kind = "activity"

    def check_options(self, options: ExampleOptions) -> None:
        self.measures: dict[str, str] = {}  # by name
        self.vectors_at: str | None = None
        taps = self._named(options) if are_names(options.of) else self._of_vectors(options)
        self.choose(taps, "all", options.edits)

    def _named(self, options: ExampleOptions) -> dict[str, Tap]:
        if options.layer is not None:
            raise InputError("A component's name says its layer. Leave the layer out.")
        taps = taps_of(options.of, self.backend)
        for name, tap in taps.items():
            names, measure = [name], "activation" if tap["part"] == "neurons" else "norm"
            if measure == "norm":
                tap["gives_norm"] = True
            elif tap["unit"] is None:
                count = count_of(self.backend, tap["layer"], "neuron")
                names = [neuron_name(tap["layer"], each) for each in range(count)]
            if repeated := self.measures.keys() & names:
                raise InputError(
                    f"{min(repeated)} is named alone and with its block. Name it once."
                )
            self.measures |= dict.fromkeys(names, measure)
        return taps

    def _of_vectors(self, options: ExampleOptions) -> dict[str, Tap]:
        array, names, layer, part = placed_vectors(options.of, options.layer, self.backend)
        layer = resolve_index(layer, self.backend.depth + 1, "layer")
        tap: Tap = {"layer": layer, "part": "state", "unit": None}
        self.vectors_at = f"the state at layer {layer}"
        if layer > 0 and part in ("attention", "mlp"):
            tap["part"] = "mlp" if part == "mlp" else "attention"
            self.vectors_at = f"the write of {layer - 1}.{part}"
        if len(set(names)) < len(names):
            raise InputError("A feature is chosen twice. Choose each once.")
        self.measures = dict.fromkeys(names, "product")
        return {"vectors": {**tap, "vectors": self.backend.tensor(array)}}

    @staticmethod
    def assemble(outcome: Outcome[Tapped]) -> list[tuple[Info, np.ndarray]]:
        pairs = zip(outcome.facts["prompts"], arrays_by_prompt(outcome), strict=True)
        return [(outcome.info(facts), np.column_stack(list(own.values()))) for facts, own in pairs]


class TopPlaces:
    """The best places so far, [of, top, ...]. Of equal values, the earlier place stays ahead."""

    def __init__(self, count: int, top: int, context: int, sign: int) -> None:
        self.sign, self.around = sign, np.arange(-context, context + 1)
        self.seen = 0
        self.scores = np.full((count, top), -np.inf, np.float32)
        self.kept: dict[str, np.ndarray] = {
            "texts": np.zeros((count, top), np.int64),
            "positions": np.zeros((count, top), np.int64),
            "context_ids": np.full((count, top, len(self.around)), -1, np.int32),
            "context_values": np.zeros((count, top, len(self.around)), np.float32),
        }

    def add(self, stretch: Stretch, activity: np.ndarray, skip: int) -> None:
        """``activity`` is [position, of]."""
        first = max(stretch.first_new, skip - stretch.shift)
        if not len(scores := self.sign * activity[first:]):
            return
        self.seen += len(scores)
        top = self.scores.shape[1]
        (rows,) = np.nonzero(scores.max(0) > self.scores[:, -1])
        indices = first + np.argsort(-scores[:, rows].T, kind="stable")[:, :top]
        window = indices[..., None] + self.around
        is_inside = (window >= int(stretch.added_bos)) & (window < len(stretch.ids))
        window = window.clip(0, len(stretch.ids) - 1)
        new = {
            "texts": np.full(indices.shape, stretch.text),
            "positions": indices + stretch.shift,
            "context_ids": np.where(is_inside, np.array(stretch.ids)[window], -1),
            "context_values": np.where(is_inside, activity[window, rows[:, None, None]], np.nan),
        }
        both = np.hstack([self.scores[rows], self.sign * activity[indices, rows[:, None]]])
        best = np.arange(len(rows))[:, None], np.argsort(-both, kind="stable")[:, :top]
        self.scores[rows] = both[best]
        for name, kept in self.kept.items():
            kept[rows] = np.hstack([kept[rows], new[name]])[best]


def find_examples(supplier: Supplier, texts: Texts, options: ExampleOptions) -> Examples:
    backend, operation = supplier.backend, MeasureActivity(supplier, options)
    top, skip = whole_number(options.top, "top"), whole_number(options.skip, "skip", 0)
    context = whole_number(options.context, "context", 0, MOST_CONTEXT)
    count = len(operation.measures)
    fix = "Lower --top or --context"
    require_few_tokens(count * top, 2 * context + 1, backend.memory_budget, "surrounding", fix)
    places = TopPlaces(count, top, context, -1 if options.lowest else 1)
    info, searched_texts = None, 0
    for stretch, info, activity in _searched(operation, texts):  # noqa: B007
        places.add(stretch, activity, skip)
        searched_texts += stretch.shift == 0
    if info is None or not places.seen:
        raise InputError("The texts have no token to search. Give some, or skip fewer.")
    found = {name: array[:, : places.seen] for name, array in places.kept.items()}
    ids = found.pop("context_ids")
    _warn_of_first_tokens(found["positions"], places.seen, searched_texts)
    return Examples(
        info=info,
        names=tuple(operation.measures),
        measures=tuple(operation.measures.values()),
        values=places.sign * places.scores[:, : places.seen],
        context_tokens=backend.vocabulary.texts(ids),
        contexts=_contexts(ids, backend),
        searched_texts=searched_texts,
        searched_tokens=places.seen,
        vectors_at=operation.vectors_at,
        lowest=bool(options.lowest),
        **found,
    )


def _searched(
    operation: MeasureActivity, texts: Texts
) -> Iterator[tuple[Stretch, Info, np.ndarray]]:
    """A list is checked whole before the model runs, which also tells how long that will take."""
    backend, documents, length = operation.backend, documents_of(texts), operation.options.length
    usual = min(USUAL_LENGTH, backend.max_length)
    length = whole_number(
        usual if length is None else length, "length", SHORTEST_LENGTH, backend.max_length
    )
    total = done = 0
    if isinstance(documents, Sequence):
        total = sum(len(each.ids) for each in stretches_of(documents, backend, length))
    stretches, to_run = itertools.tee(stretches_of(documents, backend, length))
    results = Prompts(operation, (each.ids for each in to_run)).stream(0)
    with backend.reporter.bar_if_slow("Searching the texts") as report:
        for (info, activity), stretch in zip(results, stretches, strict=True):
            yield stretch, info, activity
            done += len(stretch.ids)
            if report is not None and total:
                report(done / total)


def _contexts(ids: np.ndarray, backend: Backend) -> np.ndarray:
    rows = ids.reshape(-1, ids.shape[-1])
    texts = [backend.vocabulary.decode(row[row >= 0].tolist()) for row in rows]
    return np.array(texts, dtype=object).reshape(ids.shape[:-1])


def _warn_of_first_tokens(positions: np.ndarray, tokens: int, texts: int) -> None:
    """Where they lead far more often than their number explains."""
    leading = positions[:, : min(texts, positions.shape[1])]
    if 2 * (leading == 0).sum() > leading.size and tokens > 4 * texts:
        warn(
            "Most of the top places are a text's first token, which is extreme in most models, "
            "whatever it is. To leave those out, give --skip 1 (skip=1)."
        )
