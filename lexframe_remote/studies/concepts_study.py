"""How many of the words that a prompt implies, and does not say, each method finds."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..frame import LexFrame
from ..methods import resolve_methods
from ..results.bootstrap import bootstrap
from ..results.study import Study
from ..support.records import JsonObject
from ..support.selection import READ_AT, Indices, one_of, resolve_layers, whole_number
from ..support.storage import digest
from ..text.prompts import Prompt
from ..text.targets import Word
from ..text.tokens import Vocabulary
from .concept_items import ConceptItem, concept_sets

DEFAULT_METHODS = ("logit", "carrier", "broadcast")
# As shares of the depth: 4, 7, .. 28 of 30.
DEFAULT_LAYERS = np.linspace(4, 28, 9) / 30
STATISTICS = ("recall", "control")
Spellings = dict[tuple[str, ...], list[int]]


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
    of every other item of the set. A word with no one-token spelling is a miss. Sets weigh alike.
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
    listed = [item for each in sets.values() for item in each]
    prompts = [Prompt(item.ids) for item in listed]
    most = min(k, len(frame.tokenizer))
    compared = frame.stream(
        "compare", prompts, methods=chosen, layers=read, top_k=most, carrier=carrier
    )
    tops: dict[str, list[Any]] = {method: [] for method in chosen}
    for comparison in compared:
        for method, reading in comparison.items():
            tops[method].append(np.where(np.isnan(reading.kl), -1, reading.ids[:, 0]))

    ends = np.cumsum([len(each) for each in sets.values()])[:-1]
    whole: dict[str, Any] = {}
    by_set: dict[str, Any] = {name: {} for name in sets}
    for method, found in tops.items():
        by_sets = zip(sets.values(), np.split(np.array(found), ends), strict=True)
        parts = [_shares(each, top, spelt) for each, top in by_sets]
        whole[method] = _intervals(parts, resamples, seed)
        for name, part in zip(sets, parts, strict=True):
            by_set[name][method] = _intervals([part], resamples, seed)
    settings = {
        "text": "bundled" if items is None else "given",
        "text_fingerprint": digest([[item.ids, item.words] for item in listed]),
        "items": len(listed),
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


def _spellings(frame: LexFrame, sets: dict[str, list[ConceptItem]]) -> Spellings:
    """Of the words that have one of one token."""
    vocabulary = Vocabulary(frame.tokenizer, len(frame.tokenizer))
    words = {word for items in sets.values() for item in items for word in item.words}
    found = {word: [each for text in word for each in Word(text).ids(vocabulary)] for word in words}
    return {word: ids for word, ids in found.items() if ids}


def _shares(items: list[ConceptItem], tops: np.ndarray, spelt: Spellings) -> np.ndarray:
    """Top ids [item, layer, k] -> [item, own words or the others', each layer and then any]."""
    weights: dict[Any, float] = defaultdict(float)
    spells = defaultdict(set)
    for item in items:
        for word in item.words:
            weights[word] += 1 / len(item.words)
            for token in spelt.get(word, ()):
                spells[token].add(word)

    def of(item: ConceptItem, ids: np.ndarray) -> list[float]:
        if (ids < 0).all():  # a layer that the lens lacks
            return [np.nan, np.nan]
        found = {word for token in ids.flat for word in spells.get(token, ())}
        own = sum(word in found for word in item.words) / len(item.words)
        others = max(0.0, math.fsum(weights[word] for word in found) - own)
        return [own, others / (len(items) - 1) if len(items) > 1 else np.nan]

    rows = [[of(item, ids) for ids in (*top, top)] for item, top in zip(items, tops, strict=True)]
    return np.array(rows).swapaxes(1, 2)


def _intervals(sets: list[np.ndarray], resamples: int, seed: int) -> JsonObject:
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


def _counts(items: list[ConceptItem], spelt: Spellings) -> JsonObject:
    words = [word for item in items for word in item.words]
    return {
        "items": len(items),
        "words": len(words),
        "without_a_token": sum(word not in spelt for word in words),
        "read_at": dict(Counter(item.read_at for item in items)),
    }
