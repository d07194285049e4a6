"""How many of the words that a prompt implies, and does not say, each method finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..frame import LexFrame
from ..results.study import Study
from ..support.methods import resolve_methods
from ..support.selection import READ_AT, Indices, one_of, resolve_layers, whole_number
from ..support.storage import digest
from ..text.prompts import Prompt
from ..text.token_sets import AnyOf, Word
from ..text.tokens import Vocabulary
from .concept_items import ConceptItem, concept_sets
from .statistics import bootstrap

DEFAULT_METHODS = ("logit", "carrier", "broadcast")
# As shares of the depth: 4, 7, .. 28 of 30.
DEFAULT_LAYERS = np.linspace(4, 28, 9) / 30
STATISTICS = ("recall", "control")


def concepts(
    frame: LexFrame,
    items: Any = None,
    *,
    methods: Sequence[str] | None = None,
    layers: Indices | None = None,
    k: int = 10,
    read_at: str | None = None,
    carrier: Any = None,
    column: str | None = None,
    encoding: str | None = None,
    seed: int = 0,
    resamples: int = 1000,
) -> Study:
    """Recall at k: the share of an item's words whose best rank over the layers is at most k.

    ``items`` are files, or prompts whose columns hold "intermediates". The control scores the words
    of the item half a set away. A word with no one-token spelling is a miss. Sets weigh alike.
    """
    chosen = resolve_methods(methods or DEFAULT_METHODS)
    usual = (DEFAULT_LAYERS * frame.depth).round().clip(1, max(1, frame.depth - 1)).astype(int)
    read = sorted(set(resolve_layers(usual if layers is None else layers, frame.depth)))
    k, seed, resamples = (
        whole_number(k, "k"),
        whole_number(seed, "seed", 0),
        whole_number(resamples, "resamples", 300),
    )
    place = read_at and one_of(read_at, READ_AT, "position")
    sets = concept_sets(frame, items, place, column=column, encoding=encoding)
    spelt = _spellings(frame, sets)
    pairs = [
        (item, each[(i + len(each) // 2) % len(each)])
        for each in sets.values()
        for i, item in enumerate(each)
    ]
    prompts = [
        Prompt(item.ids, track=[spelt[word] for word in item.words + other.words if word in spelt])
        for item, other in pairs
    ]
    compared = frame.stream(
        "compare", prompts, methods=chosen, layers=read, top_k=1, carrier=carrier
    )
    shares: dict[str, list[Any]] = {method: [] for method in chosen}
    for (item, other), comparison in zip(pairs, compared, strict=True):
        for method, reading in comparison.items():
            own, control = (_found(reading, each, spelt, k) for each in (item, other))
            shares[method].append([own, control if other is not item else control * np.nan])

    ends = np.cumsum([len(each) for each in sets.values()])[:-1]
    whole: dict[str, Any] = {}
    by_set: dict[str, Any] = {name: {} for name in sets}
    for method, found in shares.items():
        parts = np.split(np.array(found), ends)
        whole[method] = _intervals(parts, resamples, seed)
        for name, part in zip(sets, parts, strict=True):
            by_set[name][method] = _intervals([part], resamples, seed)
    settings = {
        "text": "bundled" if items is None else "given",
        "text_fingerprint": digest([[item.ids, item.words] for item, _ in pairs]),
        "items": len(pairs),
        "k": k,
        "layers": read,
        "methods": chosen,
        "of_methods": {method: reading.info.of_method() for method, reading in comparison.items()},
        "lenses": {method: reading.info.lens_fingerprint for method, reading in comparison.items()},
        "seed": seed,
        "resamples": resamples,
    }
    details = {
        "sets": by_set,
        "counts": {name: _counts(each, spelt) for name, each in sets.items()},
    }
    return Study(comparison.info, "concepts", settings, read, whole, details)


def _spellings(frame: LexFrame, sets: dict[str, list[ConceptItem]]) -> dict[tuple[str, ...], AnyOf]:
    """Of the words that have one of one token."""
    vocabulary = Vocabulary(frame.tokenizer, len(frame.tokenizer))
    words = {word for items in sets.values() for item in items for word in item.words}
    found = {word: [each for text in word for each in Word(text).ids(vocabulary)] for word in words}
    return {word: AnyOf(ids) for word, ids in found.items() if ids}


def _found(reading: Any, item: ConceptItem, spelt: dict[Any, AnyOf], k: int) -> np.ndarray:
    """The share of the item's words that are found at each layer, and then at any."""
    missed = np.full(len(reading.layers), np.inf)
    hits = (
        np.array(
            [reading.rank(spelt[word])[:, 0] if word in spelt else missed for word in item.words]
        )
        <= k
    )
    return np.append(np.where(np.isnan(reading.kl[:, 0]), np.nan, hits.mean(0)), hits.any(1).mean())


def _intervals(sets: list[np.ndarray], resamples: int, seed: int) -> dict[str, Any]:
    """Of each set's [item, statistic, layer and any]. Items are drawn within their sets."""
    sizes = [len(each) for each in sets]

    def mean(drawn: np.ndarray) -> np.ndarray:
        parts = zip(sets, np.split(drawn, np.cumsum(sizes)[:-1]), strict=True)
        return np.nanmean([each[some].mean(0) for each, some in parts], axis=0)

    found = bootstrap(mean, sizes, resamples, seed)
    return {
        name: {key: values[i][-1] for key, values in found.items()}
        | {"by_layer": {key: values[i][:-1] for key, values in found.items()}}
        for i, name in enumerate(STATISTICS)
    }


def _counts(items: list[ConceptItem], spelt: dict[Any, AnyOf]) -> dict[str, Any]:
    words = [word for item in items for word in item.words]
    return {
        "items": len(items),
        "words": len(words),
        "without_a_token": sum(word not in spelt for word in words),
        "read_at": dict(Counter(item.read_at for item in items)),
    }
