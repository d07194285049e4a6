"""From results to their summary: which may share a mean, and what each mean is called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..context import warn
from ..datasets.fields import cell_of
from ..edits.description import Description
from ..errors import InputError
from ..support.selection import whole_number
from .base import Info, Label, Measured
from .bootstrap import Statistic, ratio_of, statistic_of
from .frequent import Tally
from .interventions import Effects
from .noise import noise_of_mean, warn_if_mostly_noise
from .summary import FROM_THE_END, VARYING, Summary

RAGGED = (
    "The prompts differ in length, so their first tokens fall in different columns. A query's "
    "means are over the prompts that have it, and a key before a prompt's start has weight 0."
)
NO_BASELINE = "The share has no baseline: its 0 is no difference, not a model without the circuit."


def summarise(
    results: Iterable[Any],
    *,
    by: str | None = None,
    only_correct: bool = False,
    resamples: int = 1000,
    seed: int = 0,
) -> Summary:
    """Means with intervals over the results of many prompts, or over a stream of them.

    ``by`` names a column of the prompts, whose groups are also summarised. ``only_correct`` keeps
    the prompts whose answer is the unedited model's top token, or wins its contrast there.
    Results under different edits share no mean, so they need a group each.
    """
    if isinstance(results, Measured) or not isinstance(results, Iterable):
        raise InputError("A summary is of several results. Give a list of them.")
    summariser = Summariser(by, only_correct, resamples, seed)
    for result in results:
        summariser.add(result)
    return summariser.summary()


@dataclass
class Cohort:
    """The results that share a mean: a few small arrays of each, by method, and their labels."""

    first: dict[str, Measured]
    seen: int = 0
    kept: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    kept_before: list[dict[str, dict[str, Any]]] = field(default_factory=list)
    noises: list[float] = field(default_factory=list)
    fewest_tokens: int | None = None  # along an axis of tokens, where the results have one
    experiments: dict[object, Info] = field(default_factory=dict)
    edits_vary: bool = False
    captions: dict[str, None] = field(default_factory=dict)
    # From the last position back: the ways to call it on which all prompts agree so far.
    positions: list[list[Label | None]] = field(default_factory=list)
    tokens: list[str | None] = field(default_factory=list)  # likewise: those that all have there
    tracked: list[str] = field(default_factory=list)
    roles: list[set[str]] = field(default_factory=list)
    tallies: dict[str, Tally] = field(default_factory=dict)

    @property
    def lead(self) -> Measured:
        return next(iter(self.first.values()))

    def see(self, result: Measured) -> None:
        info = result.info
        self.seen += 1
        self.experiments.setdefault(
            info.experiment or tuple(edit.general for edit in info.edits), info
        )
        self.edits_vary |= info.edits != self.lead.info.edits

    def note_labels(self, result: Measured) -> None:
        self.captions[result.caption] = None
        for index, ways in enumerate(reversed(result.position_labels())):
            if index == len(self.positions):
                self.positions.append(list(ways))
            agreed = zip(self.positions[index], ways, strict=True)
            self.positions[index] = [ours if ours == theirs else None for ours, theirs in agreed]
        if tokens := result.axis_tokens():
            self.fewest_tokens = min(len(tokens), self.fewest_tokens or len(tokens))
        for index, text in enumerate(reversed(tokens)):
            if index == len(self.tokens):
                self.tokens.append(text)
            elif self.tokens[index] != text:
                self.tokens[index] = None
        for index, (token, role) in enumerate(result.tracked_labels()):
            if index == len(self.tracked):
                self.tracked.append(token)
                self.roles.append(set())
            elif self.tracked[index] != token:
                self.tracked[index] = VARYING
            self.roles[index].add(role)
        if len(self.roles) > 1 and any(len(roles) > 1 for roles in self.roles):
            raise InputError(
                "These readings differ in their targets and contrasts, so their tracked tokens do "
                "not line up. Summarise each sort apart."
            )

    def has_ragged_tokens(self) -> bool:
        return self.fewest_tokens not in (None, len(self.tokens))

    def shared_tokens(self) -> tuple[str | None, ...]:
        """At each position, the token that every prompt has there."""
        shared = self.tokens[: self.fewest_tokens]
        return (None,) * (len(self.tokens) - len(shared)) + tuple(reversed(shared))

    def position_labels(self) -> tuple[Label, ...]:
        """Where no one name is true of all prompts, the label says so."""
        count, labels = len(self.positions), []
        if self.has_ragged_tokens():  # an index from the start is then true of the longest alone
            return tuple(range(-count, 0))
        for number, ways in enumerate(reversed(self.positions), start=1):
            own = "each prompt's own" if count == 1 else f"each prompt's own ({number})"
            labels.append(next((way for way in ways if way is not None), own))
        return tuple(labels)


class Summariser:
    def __init__(
        self, by: str | None, only_correct: bool, resamples: int = 1000, seed: int = 0
    ) -> None:
        self.by, self.only_correct = by, only_correct
        self.resamples = whole_number(resamples, "resamples", 100)
        self.seed = whole_number(seed, "seed", 0)
        self.whole: Cohort | None = None
        self.groups: dict[str, Cohort] = {}

    def add(self, result: Any, before: Any = None) -> None:
        """``before`` is the same prompt's result without the edits."""
        parts = _by_method(result)
        lead = next(iter(parts.values()))
        self.whole = self.whole or Cohort(parts)
        if _settings(parts) != _settings(self.whole.first):
            raise InputError(
                "These results differ in kind, model, method or layers, in their variants or "
                "receivers, in through_edits, or in the names along an axis. Summarise each sort "
                "apart."
            )
        groups = [self.whole]
        if self.by is not None:
            groups.append(self.groups.setdefault(self._name_of_group(lead), Cohort(parts)))
        for group in groups:
            group.see(lead)
        _require_one_experiment(groups[-1])
        if self.only_correct and not lead.is_correct():
            return
        measures, measures_before = _measures(parts), before and _measures(_by_method(before))
        for group in groups:
            group.note_labels(lead)
            group.kept.append(measures)
            group.noises += [lead.noise] if isinstance(lead, Effects) else []
            for name, tokens in lead.listed_tokens().items():
                group.tallies.setdefault(name, Tally(len(tokens))).add(tokens)
            if measures_before:
                group.kept_before.append(measures_before)

    def summary(self) -> Summary:
        if self.whole is None:
            raise InputError("No result is given, so there is nothing to summarise. Give some.")
        if not self.whole.kept:
            raise InputError(
                f"The model gets none of these prompts right (0 of {self.whole.seen:,}), so there "
                "is nothing to summarise. Give other prompts."
            )
        for name, count in Counter(name.casefold() for name in self.groups).items():
            if count > 1:
                warn(f"The group {name!r} comes in {count} letter cases, which are kept apart.")
        groups = {name: self._of_group(group) for name, group in self.groups.items()}
        summary = replace(self._of_group(self.whole), by=self.by, groups=groups)
        _warn_of(summary, self.whole.lead)
        return summary

    def _name_of_group(self, result: Measured) -> str:
        return str(cell_of(result.prompt.columns, str(self.by), "A prompt")).strip()

    def _of_group(self, group: Cohort) -> Summary:
        if not group.kept:
            group.note_labels(group.lead)
        edits = group.lead.info.edits
        if len(group.experiments) > 1:
            return self._of(group, [], (Description("each group's own"),), has_means=False)
        edits = tuple(edit.generalised() for edit in edits) if group.edits_vary else edits
        before = self._of(group, group.kept_before, ()) if group.kept_before else None
        return replace(self._of(group, group.kept, edits), before=before)

    def _of(
        self,
        group: Cohort,
        kept: list[dict[str, dict[str, Any]]],
        edits: tuple[Description, ...],
        has_means: bool = True,
    ) -> Summary:
        methods = {}
        for method, first in group.first.items():
            statistics = {}
            examples = first.measures()
            for each in kept:  # only some prompts may have a contrast
                examples |= each[method]
            for name, example in examples.items() if has_means else ():
                axes, absent = first.MEASURES[name].axes, np.full(np.shape(example), np.nan)
                arrays = [each[method].get(name, absent) for each in kept] or [absent]
                how = (axes, self.resamples, self.seed)
                if axes[-2:] == ("query", "key") and kept:
                    statistics[name] = _by_query(arrays, *how)
                elif over := first.MEASURES[name].over:
                    divisors = np.array([each[method][over] for each in kept])
                    statistics[name] = ratio_of(_stacked(arrays, axes)[: len(kept)], divisors, *how)
                else:
                    statistics[name] = statistic_of(_stacked(arrays, axes)[: len(kept)], *how)
            notes = [RAGGED] if group.has_ragged_tokens() else []
            notes += [NO_BASELINE] if "share" in statistics else []
            methods[method] = Summary(
                info=replace(first.info, edits=edits),
                kind=type(first).__name__,
                count=len(group.kept),
                seen=group.seen,
                layers=first.layers,
                statistics=statistics,
                caption=_joined([*group.captions, *notes]),
                tracked=tuple(group.tracked),
                part=getattr(first, "part", None),
                positions=group.position_labels(),
                contrasts=tuple(i - 1 for i, roles in enumerate(group.roles) if "against" in roles),
                only_correct=self.only_correct,
                labels=first.labels(),
                tokens=group.shared_tokens(),
                noise=noise_of_mean(group.noises),
                metric=first.metric,
                models=getattr(first, "models", ()),
                other_info=getattr(first, "other_info", None),
                frequent={name: each.frequent() for name, each in group.tallies.items() if kept},
            )
        if "" in methods:
            return methods[""]
        last = list(methods.values())[-1]
        return replace(
            last, info=replace(last.info, method=",".join(methods)), statistics={}, methods=methods
        )


def _by_method(result: Any) -> dict[str, Measured]:
    parts = dict(result) if isinstance(result, dict) else {"": result}
    if not parts or not all(isinstance(part, Measured) for part in parts.values()):
        raise InputError(
            f"A {type(result).__name__} has no summary. Give readings, attributions, "
            "patchings, ledgers, scores, sweeps, paths, attention or diffs."
        )
    return parts


def _settings(parts: dict[str, Measured]) -> list[Any]:
    return [(method, part.setting()) for method, part in parts.items()]


def _measures(parts: dict[str, Measured]) -> dict[str, dict[str, Any]]:
    return {method: part.measures() for method, part in parts.items()}


def _joined(captions: Iterable[str]) -> str:
    """Each sentence once."""
    sentences = (each for caption in captions for each in caption.rstrip(".").split(". ") if each)
    return " ".join(f"{sentence}." for sentence in dict.fromkeys(sentences))


def _require_one_experiment(group: Cohort) -> None:
    if len(group.experiments) > 1:
        one, other = ("; ".join(info.edits) or "no edit" for info in group.experiments.values())
        raise InputError(
            f"These results are under different edits, so they share no mean: {one}, and {other}. "
            "Summarise each apart, or tell them apart by a column (by=, --group-by)."
        )


def _warn_of(summary: Summary, example: Measured) -> None:
    if getattr(example, "neurons", ()):
        warn(
            "Each prompt has its own strongest neurons, so a summary leaves them out. For their "
            "means, sweep an Ablate of each."
        )
    if isinstance(example, Effects):
        means = (
            (
                example.pooled({name: each.mean for name, each in part.statistics.items()}),
                part.noise,
            )
            for _, part in summary.leaves()
        )
        warn_if_mostly_noise(means, summary.info.dtype, "mean effects")


def _by_query(
    arrays: list[np.ndarray], axes: tuple[str, ...], resamples: int, seed: int
) -> Statistic:
    """Of attention weights [..., query, key], a query at a time, so that none is padded whole."""
    longest, by_query = max(each.shape[-1] for each in arrays), []
    for back in range(longest, 0, -1):
        rows = [each[..., -back, :] for each in arrays if each.shape[-1] >= back]
        values = _stacked(rows, (*axes[:-2], "key"))
        has_weights = ~np.isnan(values[..., -1:])
        values = np.where(has_weights & np.isnan(values), 0, values)
        by_query.append(statistic_of(values, axes, resamples, seed))
    parts = ("mean", "low", "high", "count")
    mean, low, high, count = (np.stack([getattr(q, part) for q in by_query], -2) for part in parts)
    return Statistic(mean, low, high, count, axes)


def _stacked(arrays: list[Any], axes: tuple[str, ...]) -> np.ndarray:
    """[prompt, ...], with NaN before a prompt's first position and after its last tracked token."""
    shape = np.max([np.shape(array) for array in arrays], axis=0).astype(int)
    values = np.full((len(arrays), *shape), np.nan, np.float32)
    for index, array in enumerate(arrays):
        sizes = zip(axes, np.shape(array), shape, strict=True)
        places = (
            slice(most - size, None) if axis in FROM_THE_END else slice(size)
            for axis, size, most in sizes
        )
        where: Any = (index, *places)
        values[where] = array
    return values
