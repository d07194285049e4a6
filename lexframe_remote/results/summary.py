"""Means over prompts, with 95% percentile bootstrap intervals."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..support.components import head_name
from ..support.records import STORABLE, JsonObject, jsonable, storable
from ..support.selection import WRITE_PARTS
from .base import Info, Label, Measured, Plottable, Row
from .bootstrap import Statistic
from .frequent import FrequentTokens
from .interventions import Effects, strongest_heads
from .noise import known_noise

# The name of a tracked token that differs between prompts.
VARYING = "the answer"
# Axes of positions, along which prompts of different lengths are lined up from the last.
FROM_THE_END = ("position", "query", "key")


@storable
@dataclass(frozen=True, eq=False)
class Summary(Plottable):
    """Means over prompts. ``summary["effects"]`` has that field's ``mean``, in its shape.

    It also has the 95% interval from ``low`` to ``high``, and each cell's ``count``. Of
    comparisons, ``summary[method]`` is that method's summary.

    Attributes:
        count, seen, only_correct: How many prompts were used, of how many, and by which rule.
        kind, part, layers, tracked, contrasts, caption, metric: Those of its results.
        statistics, methods: What ``summary[name]`` looks up.
        positions: Lined up from the last, each with a name that is true of every prompt.
        labels: Along the results' own axes, such as a sweep's variants.
        tokens: Of attention: at each position, the token that all prompts have.
        by, groups: The column, and each group's summary. Where groups differ in their edits, only
            they have means.
        models, other_info: Of diffs: the two models' names, and how the other was run.
        frequent: Of diffs: for "rising" and "falling", the ``tokens`` [layer, k] that are most
            often among the top k, and the ``share`` of all positions at which each is.
        before: The summary of the same prompts without their edits.
    """

    info: Info
    kind: str
    count: int
    seen: int
    layers: np.ndarray
    statistics: dict[str, Statistic]
    caption: str = ""
    tracked: tuple[str, ...] = ()
    methods: dict[str, Summary] = field(default_factory=dict)
    part: str | None = None
    by: str | None = None
    groups: dict[str, Summary] = field(default_factory=dict)
    positions: tuple[Label, ...] = ()
    contrasts: tuple[int, ...] = ()
    only_correct: bool = False
    before: Summary | None = None
    labels: dict[str, tuple[Label, ...]] = field(default_factory=dict)
    tokens: tuple[str | None, ...] = ()
    noise: float = math.nan
    metric: str | None = None
    models: tuple[str, ...] = ()
    other_info: Info | None = None
    frequent: dict[str, FrequentTokens] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_effects:
            object.__setattr__(self, "noise", known_noise(self.noise, self.info.dtype))
        for statistic in () if self.positions else self.statistics.values():
            if "position" in statistic.axes:  # format version 2 kept no names
                count = statistic.mean.shape[statistic.axes.index("position")]
                object.__setattr__(self, "positions", tuple(range(-count, 0)))

    def __getitem__(self, name: str) -> Any:
        known = {**self.statistics, **self.methods}
        if not known:
            raise InputError(
                "The groups differ in their edits, so only they have means. See groups."
            )
        if name not in known:
            raise InputError(f"This summary has no {name!r}. Choose from {', '.join(known)}.")
        return known[name]

    @property
    def blocks(self) -> np.ndarray:
        return self.layers - 1

    @property
    def of(self) -> type[Measured]:
        """The class of its results."""
        kind: type[Measured] = STORABLE[self.kind]
        return kind

    @property
    def has_effects(self) -> bool:
        return issubclass(self.of, Effects)

    def strongest_heads(self, count: int = 10) -> dict[str, float]:
        """The heads whose mean effect is largest in magnitude, by name."""
        return strongest_heads(self["head_effects"].mean, self.layers, count)

    def labels_along(self, axis: str, count: int) -> list[Label]:
        if axis in FROM_THE_END:
            return list(self.positions[-count:])
        if axis == "tracked":
            return [self.tracked_name(column) for column in range(count)]
        if axis == "contrast":
            name = self.tracked_name
            return [f"{name(first)} over {name(first + 1)}" for first in self.contrasts]
        known = {"layer": self.layers.tolist(), "part": WRITE_PARTS, **self.labels}
        return list(known.get(axis, range(count)))

    def leaves(self) -> Iterator[tuple[str | None, Summary]]:
        """The summary of each method, for all prompts and then for each group."""
        for group, summary in [(None, self), *self.groups.items()]:
            before = summary.before.methods if summary.before else {}
            leaves = [
                replace(each, before=before.get(name)) for name, each in summary.methods.items()
            ]
            yield from ((group, each) for each in leaves or [summary] if each.statistics)

    def tracked_name(self, column: int) -> str:
        """A tracked token's name, with a number if another would have the same."""
        token = self.tracked[column]
        return f"{token} {column + 1}" if self.tracked.count(token) > 1 else token

    def rows(self) -> Iterator[Row]:
        for group, summary in self.leaves():
            for name, statistic in summary.statistics.items():
                about = {"group": group, "method": summary.info.method, "statistic": name}
                sizes = zip(statistic.axes, statistic.mean.shape, strict=True)
                labels = {axis: summary.labels_along(axis, count) for axis, count in sizes}
                for index in np.ndindex(statistic.mean.shape):
                    at = {axis: labels[axis][i] for axis, i in zip(labels, index, strict=True)}
                    values = _cells(statistic, index, ("mean", "low", "high", "count"))
                    values |= {"seen": summary.seen, "edits": "; ".join(summary.info.edits)}
                    if self.before or any(each.before for each in self.groups.values()):
                        plain = summary.before[name] if summary.before else statistic
                        cells = _cells(plain, index, ("mean", "low", "high"))
                        values |= {f"before_{key}": value for key, value in cells.items()}
                    values |= {"noise": summary.noise} if self.has_effects else {}
                    values |= {"metric": self.metric} if self.metric else {}
                    yield about | summary._place(at) | values | self._about_models()
            yield from summary._frequent_rows(group)

    def to_json(self) -> JsonObject:
        about = {
            "kind": self.kind,
            "part": self.part,
            "count": self.count,
            "seen": self.seen,
            "method": self.info.method,
            "layers": self.layers,
            "blocks": self.blocks,
            "positions": self.positions,
            "tracked": self.tracked,
            "caption": self.caption,
            "metric": self.metric,
        }
        groups = {"by": self.by, "groups": self.groups} if self.groups else {}
        before = {"before": self.before} if self.before else {}
        labels = {"labels": self.labels} if self.labels else {}
        noise = {"noise": self.noise} if self.has_effects else {}
        of_diffs = ("models", "other_info", "frequent") if self.models else ()
        pair = {name: getattr(self, name) for name in of_diffs}
        parts = about | noise | labels | pair | self.statistics | self.methods | groups | before
        return self.info.to_json() | dict(jsonable(parts))

    def _frequent_rows(self, group: str | None) -> Iterator[Row]:
        """A token's share is a mean too, which has no interval."""
        for name, found in self.frequent.items():
            tokens, share = found.tokens, found.share
            for layer, rank in zip(*np.nonzero(share), strict=True):
                about = {"group": group, "method": self.info.method, "statistic": f"{name}_share"}
                values = {"mean": float(share[layer, rank]), "low": None, "high": None}
                counts = {"count": self.count, "seen": self.seen}
                edits = {"edits": "; ".join(self.info.edits)}
                place = self._place({"layer": int(self.layers[layer])})
                token = self._about_models() | {"token": tokens[layer, rank]}
                yield about | place | values | counts | edits | token

    def _about_models(self) -> Row:
        if not self.models:
            return {}
        return {"model": self.models[0], "other": self.models[1], "token": None}

    def _place(self, at: dict[str, Label]) -> Row:
        """Every summary has the same first columns, and then one for each other axis."""
        layer, head = at.get("layer"), at.get("head")
        place = {
            "layer": layer,
            "block": None if layer is None else int(layer) - 1,
            "part": at.get("part"),
            "head": head,
            "name": None if head is None else head_name(int(layer or 0), int(head)),
            "position": at.get("position"),
            "tracked": at.get("tracked", at.get("contrast")),
        }
        axes = [axis for measure in self.of.MEASURES.values() for axis in measure.axes]
        return place | {axis: at.get(axis) for axis in axes if axis not in (*place, "contrast")}


def _cells(statistic: Statistic, index: tuple[int, ...], keys: tuple[str, ...]) -> JsonObject:
    return {key: getattr(statistic, key)[index].item() for key in keys}
