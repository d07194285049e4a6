"""The one bootstrap: 95% percentile intervals, for summaries and for studies, in bounded memory."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.records import Frozen, JsonObject, jsonable, storable

NUMBERS_AT_ONCE = 4 * 10**6


@storable
@dataclass(frozen=True, eq=False)
class Statistic(Frozen):
    """``count`` is how many prompts define each cell. One prompt gives no interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    count: np.ndarray
    axes: tuple[str, ...]

    def to_json(self) -> JsonObject:
        return dict(jsonable(vars(self)))


def statistic_of(values: np.ndarray, axes: tuple[str, ...], resamples: int, seed: int) -> Statistic:
    """Of ``values`` [prompt, ...], in which NaN marks a cell that a prompt does not define."""
    cells = values.reshape(len(values), int(np.prod(values.shape[1:])))
    count = (~np.isnan(cells)).sum(0)
    mean, low, high = np.full((3, cells.shape[1]), np.nan)
    step = max(1, NUMBERS_AT_ONCE // max(resamples, len(cells)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of cells that no prompt defines
        for at in (slice(first, first + step) for first in range(0, cells.shape[1], step)):
            mean[at] = np.nanmean(cells[:, at], axis=0, dtype=float)
            if len(cells) > 1:
                bounds = _percentiles(_resampled_means(cells[:, at], resamples, seed))
                low[at], high[at] = np.where(count[at] > 1, bounds, np.nan)
    mean, low, high, count = (each.reshape(values.shape[1:]) for each in (mean, low, high, count))
    return Statistic(mean, low, high, count, axes)


def ratio_of(
    values: np.ndarray, divisors: np.ndarray, axes: tuple[str, ...], resamples: int, seed: int
) -> Statistic:
    """The mean of ``values`` [prompt, cell] over that of ``divisors`` [prompt],
    resampled in pairs.
    """
    cells, unknown = np.c_[values, divisors], np.full(values.shape[1], np.nan)
    low = high = unknown
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        mean = cells.mean(0, dtype=float)
        if len(cells) > 1:
            means = _resampled_means(cells, resamples, seed)
            # A ratio has no bounds where its divisor's sign is in doubt.
            if np.prod(_percentiles(means[:, -1:])) > 0:
                low, high = _percentiles(means[:, :-1] / means[:, -1:])
        return Statistic(mean[:-1] / mean[-1], low, high, np.full(len(unknown), len(cells)), axes)


@contextmanager
def undefined_is_quiet() -> Iterator[None]:
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def bootstrap(
    statistic: Callable[[np.ndarray], Any], count: int | list[int], resamples: int, seed: int
) -> JsonObject:
    """Any ``statistic(indices)`` on all sequences, with its interval.

    With several counts, the indices are those within each group, one group after another.
    """
    counts, random = np.atleast_1d(count), np.random.default_rng(seed)
    draws = np.hstack([np.vstack(list(_draws(random, each, resamples))) for each in counts])
    with undefined_is_quiet():
        mean = np.asarray(statistic(np.hstack(list(map(np.arange, counts)))), dtype=float)
        bounds = np.full((2, mean.size), np.nan)
        if counts.max() > 1:
            bounds = _percentiles(np.array([np.ravel(statistic(draw)) for draw in draws], float))
    low, high = bounds.reshape(2, *mean.shape).tolist()
    return {"mean": mean.tolist(), "low": low, "high": high}


def _draws(random: np.random.Generator, count: int, resamples: int) -> Iterator[np.ndarray]:
    """Indices [some resamples, count]. They are those of ``scipy.stats.bootstrap`` with that seed.

    SciPy's own takes no cell that only some prompts define, and holds every resample's values.
    """
    step = max(1, NUMBERS_AT_ONCE // max(count, 1))
    for first in range(0, resamples, step):
        yield random.integers(max(count, 1), size=(min(step, resamples - first), count))


def _resampled_means(cells: np.ndarray, resamples: int, seed: int) -> np.ndarray:
    """[resample, cell]"""
    prompts = len(cells)
    is_defined, filled = (~np.isnan(cells)).astype(float), np.nan_to_num(cells).astype(float)
    means = []
    for drawn in _draws(np.random.default_rng(seed), prompts, resamples):
        times = np.array([np.bincount(each, minlength=prompts) for each in drawn], float)
        means.append(times @ filled / (times @ is_defined))
    return np.concatenate(means)


def _percentiles(means: np.ndarray) -> np.ndarray:
    """[2, cell], over the resamples that drew a prompt which defines the cell."""
    ordered, defined = np.sort(means, axis=0), (~np.isnan(means)).sum(0)
    places = np.array([[0.025], [0.975]]) * np.maximum(defined - 1, 0)
    below, above = (
        np.take_along_axis(ordered, cut(places).astype(int), 0) for cut in (np.floor, np.ceil)
    )
    return below + (above - below) * (places % 1)
