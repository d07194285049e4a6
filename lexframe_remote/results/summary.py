"""Means over prompts, with 95% percentile bootstrap intervals."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..support.records import Frozen, jsonable, storable
from ..support.selection import WRITE_PARTS, whole_number
from .base import Info, Measured, Plottable
from .interventions import head_name

NUMBERS_AT_ONCE = 4 * 10**6
# The name of a tracked token that differs between prompts.
VARYING = "the answer"
# Along which axes each measure runs. Any other is a single number.
AXES: dict[str, Any] = {
    "Attribution": {"effects": ("layer", "part"), "head_effects": ("layer", "head")},
    "Patching": dict.fromkeys(("effects", "kl"), ("layer", "position"))
    | dict.fromkeys(("head_effects", "head_kl"), ("layer", "position", "head")),
    "Reading": {"kl": ("layer", "position"), "first_layer": ("position", "tracked")}
    | dict.fromkeys(("tracked_probability", "tracked_rank"), ("layer", "position", "tracked")),
    "Ledger": {
        "steps": ("layer",),
        "sources": ("layer", "position"),
        "head_sources": ("layer", "head", "position"),
    },
    "Score": {"log_probability": ("layer",)},
}


@storable
@dataclass(frozen=True, eq=False)
class Statistic(Frozen):
    """``count`` is how many prompts define each cell. One prompt gives no interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    count: np.ndarray
    axes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return dict(jsonable(vars(self)))


@storable
@dataclass(frozen=True, eq=False)
class Summary(Plottable):
    """``summary[name]`` is the ``Statistic`` of the results' field of that name, in its shape.

    Of comparisons, ``summary[method]`` is that method's summary. Where prompts differ in how many
    positions they have, those are lined up from the last. ``count`` of the ``seen`` were used.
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
    part: str | None = None  # of a patching
    by: str | None = None
    groups: dict[str, Summary] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        known = {**self.statistics, **self.methods}
        if name not in known:
            raise InputError(f"This summary has no {name!r}. Choose from {', '.join(known)}.")
        return known[name]

    @property
    def blocks(self) -> np.ndarray:
        return self.layers - 1

    def leaves(self) -> Iterator[tuple[str | None, Summary]]:
        """The summary of each method, for all prompts and then for each group."""
        for group, summary in [(None, self), *self.groups.items()]:
            yield from ((group, each) for each in summary.methods.values() or [summary])

    def rows(self) -> Iterator[dict[str, Any]]:
        for group, summary in self.leaves():
            for name, statistic in summary.statistics.items():
                for index in np.ndindex(statistic.mean.shape):
                    about = {"group": group, "method": summary.info.method, "statistic": name}
                    values = {
                        key: getattr(statistic, key)[index].item()
                        for key in ("mean", "low", "high", "count")
                    }
                    yield about | summary._place(statistic, index) | values

    def to_json(self) -> dict[str, Any]:
        about = {
            "kind": self.kind,
            "part": self.part,
            "count": self.count,
            "seen": self.seen,
            "method": self.info.method,
        }
        axes = {
            "layers": self.layers,
            "blocks": self.blocks,
            "tracked": self.tracked,
            "caption": self.caption,
        }
        groups = {"by": self.by, "groups": self.groups} if self.groups else {}
        return self.info.to_json() | dict(
            jsonable(about | axes | self.statistics | self.methods | groups)
        )

    def _place(self, statistic: Statistic, index: tuple[int, ...]) -> dict[str, Any]:
        at = dict(zip(statistic.axes, index, strict=True))
        layer = int(self.layers[at["layer"]]) if "layer" in at else None
        has_positions = "position" in at
        return {
            "layer": layer,
            "block": None if layer is None else layer - 1,
            "part": WRITE_PARTS[at["part"]] if "part" in at else None,
            "head": at.get("head"),
            "name": head_name(layer or 0, at["head"]) if "head" in at else None,
            "position": at["position"] - statistic.mean.shape[statistic.axes.index("position")]
            if has_positions
            else None,
            "tracked": self.tracked[at["tracked"]] if "tracked" in at else None,
        }


def summarise(
    results: Iterable[Any],
    *,
    by: str | None = None,
    only_correct: bool = False,
    resamples: int = 1000,
    seed: int = 0,
) -> Summary:
    """Of readings, comparisons, attributions, patchings, ledgers or scores, or a stream of them.

    ``by`` names a column of the prompts, whose groups are also summarised. ``only_correct`` keeps
    the prompts whose tracked token or target is the model's top one, or wins its contrast.
    """
    if isinstance(results, Measured) or not isinstance(results, Iterable):
        raise InputError("A summary is of several results. Give a list of them.")
    summariser = Summariser(by, only_correct, resamples, seed)
    for result in results:
        summariser.add(result)
    return summariser.summary()


class Summariser:
    """Keeps a few small arrays of each result, and the first result whole."""

    def __init__(
        self, by: str | None, only_correct: bool, resamples: int = 1000, seed: int = 0
    ) -> None:
        self.by, self.only_correct = by, only_correct
        self.resamples, self.seed = (
            whole_number(resamples, "resamples", 100),
            whole_number(seed, "seed", 0),
        )
        self.first: dict[str, Any] = {}
        self.seen: dict[str | None, int] = {}
        self.kept: list[tuple[str | None, dict[str, dict[str, Any]]]] = []
        self.names: list[set[str]] = []

    def add(self, result: Any) -> None:
        parts = dict(result) if isinstance(result, dict) else {"": result}
        lead = next(iter(parts.values()), None)
        if not all(isinstance(part, Measured) for part in parts.values()) or lead is None:
            raise InputError(
                f"A {type(result).__name__} has no summary. Give readings, attributions, "
                "patchings, ledgers or scores."
            )
        self.first = self.first or parts
        if [(name, part.setting()) for name, part in parts.items()] != [
            (name, part.setting()) for name, part in self.first.items()
        ]:
            raise InputError(
                "These results differ in kind, model, method or layers. Summarise each sort apart."
            )
        group = self._group_of(lead)
        self.seen[group] = self.seen.get(group, 0) + 1
        if self.only_correct and not lead.is_correct():
            return
        self.kept.append((group, {name: part.measures() for name, part in parts.items()}))
        for column, token in enumerate(getattr(lead, "tracked_tokens", ())):
            self.names += [set()] * (column == len(self.names))
            if len(self.names[column]) < 2:
                self.names[column].add(token)

    def summary(self) -> Summary:
        if not self.kept:
            cause = (
                "The model gets none of these prompts right" if self.seen else "No result is given"
            )
            raise InputError(f"{cause}, so there is nothing to summarise. Give other prompts.")
        whole = self._of([measures for _, measures in self.kept], sum(self.seen.values()))
        groups: dict[str, list[Any]] = {}
        for group, measures in self.kept if self.by is not None else ():
            groups.setdefault(str(group), []).append(measures)
        return replace(
            whole,
            by=self.by,
            groups={name: self._of(kept, self.seen[name]) for name, kept in groups.items()},
        )

    def _group_of(self, result: Any) -> str | None:
        columns: Any = result.prompt.columns
        if self.by is not None and self.by not in columns:
            raise InputError(
                f"A prompt has no column {self.by!r}; it has {', '.join(columns) or 'none'}. "
                "Name one of those."
            )
        return None if self.by is None else str(columns[self.by]).strip()

    def _of(self, kept: list[dict[str, dict[str, Any]]], seen: int) -> Summary:
        tracked = tuple(min(names) if len(names) == 1 else VARYING for names in self.names)
        methods = {}
        for method, first in self.first.items():
            kind = type(first).__name__
            statistics = {
                name: self._statistic(
                    [measures[method][name] for measures in kept], AXES[kind].get(name, ())
                )
                for name in kept[0][method]
            }
            caption = getattr(first, "caption", "")
            methods[method] = Summary(
                first.info,
                kind,
                len(kept),
                seen,
                first.layers,
                statistics,
                caption,
                tracked,
                part=getattr(first, "part", None),
            )
        if "" in methods:
            return methods[""]
        last = list(methods.values())[-1]
        return replace(
            last, info=replace(last.info, method=",".join(methods)), statistics={}, methods=methods
        )

    def _statistic(self, arrays: list[Any], axes: tuple[str, ...]) -> Statistic:
        from scipy import stats

        values = _stacked(arrays, axes)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of cells that no prompt defines, or that never vary
            mean, count = np.nanmean(values, axis=0, dtype=float), (~np.isnan(values)).sum(0)
            low = high = np.full_like(mean, np.nan)
            if len(values) > 1 and mean.size:
                drawn = stats.bootstrap(
                    (values,),
                    np.nanmean,
                    n_resamples=self.resamples,
                    batch=max(1, NUMBERS_AT_ONCE // values.size),
                    method="percentile",
                    rng=np.random.default_rng(self.seed),
                ).bootstrap_distribution
                # A resample may miss every prompt that defines a cell.
                low, high = np.where(
                    count > 1, np.nanpercentile(drawn, [2.5, 97.5], axis=-1), np.nan
                )
        return Statistic(mean, low, high, count, axes)


def _stacked(arrays: list[Any], axes: tuple[str, ...]) -> np.ndarray:
    """[prompt, ...], with NaN before a prompt's first position and after its last tracked token."""
    shape = np.max([np.shape(array) for array in arrays], axis=0).astype(int)
    values = np.full((len(arrays), *shape), np.nan, np.float32)
    for index, array in enumerate(arrays):
        sizes = zip(axes, np.shape(array), shape, strict=True)
        places = (
            slice(most - size, None) if axis == "position" else slice(size)
            for axis, size, most in sizes
        )
        where: Any = (index, *places)
        values[where] = array
    return values
