"""Summaries and scores as tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ...results.bootstrap import Statistic
from ...results.score import Score
from ...results.summary import VARYING, Summary
from ...support.components import head_name
from ..registry import Room, tables
from ..text import (
    CARRIER_NOTE,
    NOISE_MARK,
    block_label,
    edit_lines,
    has_probabilities,
    heading,
    inert,
    method_title,
    model_lines,
    noise_mark,
    noise_notes,
    number,
    position_title,
    provenance,
    visible,
)
from .circuits import pattern_sheets
from .diffs import frequent_sheet
from .sheet import Cell, Sheet, full_scale, pages
from .studies import interval_text

INTERVAL_COLUMN = 23
STRONGEST_HEADS = 12
CURVE_AXES = (("layer",), ("layer", "part"), ("layer", "position"))


class Curve(NamedTuple):
    """A statistic by layer. ``at`` is the index that follows the layer."""

    name: str
    statistic: Statistic
    at: tuple[int, ...]
    when: str = ""  # before or after the edits

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.name, self.when]))


def score_title(score: Score) -> str:
    answer = f"Log-probability of {visible(''.join(score.tokens))}"
    if score.against_tokens is None:
        return answer
    return f"{answer} less that of {visible(''.join(score.against_tokens))}"


@tables.register
def score_sheets(score: Score, room: Room) -> Iterator[Sheet]:
    own = f"the model's own is {score.output_log_probability:.2f}"
    title = f"{score_title(score)}, {method_title(score.info.method)}; {own}"
    yield Sheet([*heading(score.prompt, score.info), title])
    tokens, by_token = list(map(visible, score.tokens)), score.token_log_probability
    shades, whole = np.exp(score.log_probability), "whole"
    if score.against_tokens is not None and score.against_token_log_probability is not None:
        tokens += [f"against\n{visible(token)}" for token in score.against_tokens]
        by_token = np.hstack([by_token, score.against_token_log_probability])
        shades, whole = score.log_probability / full_scale(score.log_probability), "difference"
    for page in pages(len(tokens), (room.width - 17) // 10):
        rows = [
            [
                Cell(str(layer)),
                Cell(number(score.log_probability[i]), shades[i]),
                *(Cell(number(by_token[i, j])) for j in page),
            ]
            for i, layer in enumerate(score.layers)
        ]
        yield Sheet([], ["layer", whole, *(tokens[j] for j in page)], rows)


@tables.register
def summary_sheets(summary: Summary, room: Room) -> Iterator[Sheet]:
    above = [f"Means and 95% intervals over {counted(summary)}", *about_models(summary)]
    yield Sheet([*above, *edit_lines(summary.info)])
    for group, part in summary.leaves():
        title = title_of(part)
        if group is not None:
            title = inert(f"{title}, {summary.by} {group}: {counted(part)}")
        if not part.count:
            yield Sheet([title])
            continue
        own_edits = edit_lines(part.info) if part.info.edits != summary.info.edits else []
        yield Sheet(
            [
                title,
                *own_edits,
                *shown_positions(part),
                *_single_numbers(part),
                *noise_notes(part.noise, part.info, f"{NOISE_MARK} marks mean"),
            ]
        )
        yield from _by_layer(part, room.width)
        if named := named_measures(part):
            yield from _by_name(part, named, room.width)
        if "weights" in part.statistics:
            shown = list(map(str, part.labels.get("shown", ())))
            yield from pattern_sheets(part["weights"].mean, part.layers, shown, token_labels(part))
        if "head_effects" in part.statistics:
            yield _strongest_heads(part)
        if part.frequent:
            yield frequent_sheet(part.frequent, part.layers, room.width)
    notes = [summary.caption] if summary.caption else []
    if not summary.models and not all(has_probabilities(p.info) for _, p in summary.leaves()):
        notes.append(CARRIER_NOTE)
    if notes:
        yield Sheet([], below=notes)


def about_models(summary: Summary) -> list[str]:
    if summary.other_info is None:
        return [provenance(summary.info)]
    return model_lines(summary.models, (summary.info, summary.other_info))


def title_of(summary: Summary) -> str:
    method = method_title(summary.info.method) if summary.info.method else summary.kind.lower()
    return summary.of.TITLE.format(method=method, part=summary.part)


def shown_measures(summary: Summary, axes: Callable[[tuple[str, ...]], bool]) -> dict[str, str]:
    """The titles of those whose axes pass a test."""
    titles = summary.of.titles(summary.statistics, summary.metric)
    return {name: title for name, title in titles.items() if axes(summary[name].axes)}


def named_measures(summary: Summary) -> dict[str, str]:
    """The measures along one axis of the results' own, such as a sweep's variants."""
    return shown_measures(summary, lambda axes: len(axes) == 1 and axes[0] in summary.labels)


def token_labels(summary: Summary) -> list[str]:
    """Each position, with the token that all prompts have there, or with how many have one."""
    counts = summary["weights"].count.max((0, 1, 3))
    return [
        f"({count} of {summary.count}) {at}"
        if 0 < count < summary.count
        else f"{'(varies)' if token is None else visible(token)} {at}"
        for token, at, count in zip(summary.tokens, summary.positions, counts, strict=True)
    ]


def counted(summary: Summary) -> str:
    if summary.count == summary.seen and not summary.only_correct:
        return "1 prompt" if summary.count == 1 else f"{summary.count:,} prompts"
    model = "the unedited model" if summary.info.edits else "the model"
    return f"the {summary.count:,} of {summary.seen:,} prompts that {model} gets right"


def shown_positions(summary: Summary) -> list[str]:
    """Where a table has one position, and it is not simply the last, a line that names it."""
    labels = summary.positions
    if summary.kind not in ("Reading", "Attribution") or labels in ((), (-1,)):
        return []
    others = ", the last position read" if len(labels) > 1 else ""
    return [f"Shown: {position_title(labels[-1])}{others}."]


def curves(summary: Summary) -> dict[str, list[Curve]]:
    """By panel. Under edits, each comes before them and after."""
    after = _curves(summary)
    if summary.before is None:
        return after
    return {
        panel: [
            each
            for plain, edited in zip(before, after[panel], strict=True)
            for each in (plain._replace(when="before"), edited._replace(when="after"))
        ]
        for panel, before in _curves(summary.before).items()
    }


def _curves(summary: Summary) -> dict[str, list[Curve]]:
    """A measure by layer is one curve, or one for each part or position. Others are maps."""
    if summary.kind == "Reading":
        return _reading_curves(summary)
    panels = {}
    for name, title in shown_measures(summary, CURVE_AXES.__contains__).items():
        statistic = summary[name]
        if statistic.axes == ("layer",):
            panels[title] = [Curve("", statistic, ())]
        elif name not in summary.of.MAPS:
            labels = summary.labels_along(statistic.axes[1], statistic.mean.shape[1])
            names = map(position_title if "position" in statistic.axes else str, labels)
            panels[title] = [Curve(each, statistic, (i,)) for i, each in enumerate(names)]
    return panels


def _reading_curves(summary: Summary) -> dict[str, list[Curve]]:
    tokens = [_tracked_name(summary, column) for column in range(len(summary.tracked))]
    contrasts = [f"{tokens[first]} over {tokens[first + 1]}" for first in summary.contrasts]
    panels = {"probability": ("tracked_probability", tokens), "rank": ("tracked_rank", tokens)}
    if contrasts:
        panels["logit difference"] = ("difference", contrasts)
        panels["share above zero"] = ("above_zero", contrasts)
    if not has_probabilities(summary.info):
        panels = {"rank": panels["rank"]}
    elif not tokens:
        return {"KL (nats)": [Curve("", summary["kl"], (-1,))]}
    return {
        panel: [Curve(name, summary[measure], (-1, i)) for i, name in enumerate(names)]
        for panel, (measure, names) in panels.items()
        if names
    }


def _tracked_name(summary: Summary, column: int) -> str:
    token = summary.tracked[column]
    shown = token if token == VARYING else visible(token)
    return shown + summary.tracked_name(column).removeprefix(token)


def _interval(statistic: Statistic, index: tuple[int, ...]) -> str:
    return interval_text(
        {key: float(getattr(statistic, key)[index]) for key in ("mean", "low", "high")}
    )


def _mean_cell(summary: Summary, statistic: Statistic, index: tuple[int, ...]) -> str:
    """An interval, marked where it is of an effect under the noise."""
    effects = (each for name, each in summary.statistics.items() if name.endswith("effects"))
    noise = summary.noise if any(each is statistic for each in effects) else 0.0
    return _interval(statistic, index) + noise_mark(statistic.mean[index], noise)


def _single_numbers(summary: Summary) -> list[str]:
    def before_and_after(describe: Callable[[Summary], str]) -> str:
        if summary.before is None:
            return describe(summary)
        return f"{describe(summary.before)} before; {describe(summary)} after"

    def arrival(part: Summary, column: int) -> str:
        layers = part["first_layer"]
        return (
            f"{_interval(layers, (-1, column))}, in {layers.count[-1, column]:,} of {part.count:,}"
        )

    def single(part: Summary, name: str) -> str:
        return _interval(part[name], ())

    lines = [
        f"{title}: {before_and_after(partial(single, name=name))}"
        for name, title in shown_measures(summary, lambda axes: not axes).items()
    ]
    for column in range(len(summary.tracked)):
        layers = before_and_after(partial(arrival, column=column))
        lines.append(f"First layer with {_tracked_name(summary, column)} on top: {layers}")
    return lines


def _by_layer(summary: Summary, width: int) -> Iterator[Sheet]:
    columns = []
    for panel, lines in curves(summary).items():
        for curve in lines:
            title = curve.name or panel.partition(" (")[0]
            title = (
                f"{panel} of {curve.name}" if curve.name and summary.kind == "Reading" else title
            )
            columns.append(
                (", ".join(filter(None, [title, curve.when])), curve.statistic, curve.at)
            )
    places: dict[str, Callable[[int], str]] = {"layer": str}
    if summary.of.IS_BY_BLOCK:
        places["block"] = block_label
    for page in pages(len(columns), (width - 11) // INTERVAL_COLUMN):
        shown = [columns[j] for j in page]
        rows = [
            [
                *(Cell(label(layer)) for label in places.values()),
                *(Cell(_mean_cell(summary, statistic, (i, *at))) for _, statistic, at in shown),
            ]
            for i, layer in enumerate(summary.layers)
        ]
        yield Sheet([], [*places, *(label for label, _, _ in shown)], rows)


def _by_name(summary: Summary, titles: dict[str, str], width: int) -> Iterator[Sheet]:
    (axis,) = summary[next(iter(titles))].axes
    labels = [inert(str(label)) for label in summary.labels[axis]]
    for page in pages(len(titles), (width - max(map(len, [axis, *labels]))) // INTERVAL_COLUMN):
        shown = [list(titles)[j] for j in page]
        rows = [
            [Cell(label), *(Cell(_mean_cell(summary, summary[name], (i,))) for name in shown)]
            for i, label in enumerate(labels)
        ]
        yield Sheet([], [axis, *(titles[name] for name in shown)], rows, left=(0,))


def _strongest_heads(summary: Summary) -> Sheet:
    heads = summary["head_effects"]
    order = np.argsort(-np.abs(heads.mean), axis=None)[
        : min(STRONGEST_HEADS, np.isfinite(heads.mean).sum())
    ]
    has_positions, rows = heads.mean.ndim == 3 and heads.mean.shape[1] > 1, []
    for index in zip(*np.unravel_index(order, heads.mean.shape), strict=True):
        layer = summary.layers[index[0]]
        labels = [
            layer,
            *([inert(str(summary.positions[index[1]]))] if has_positions else []),
            head_name(layer, index[-1]),
        ]
        shade = heads.mean[index] / full_scale(heads.mean)
        rows.append(
            [
                *(Cell(str(label)) for label in labels),
                Cell(_mean_cell(summary, heads, index), shade),
            ]
        )
    title = "The strongest heads, named block.head as in papers"
    places = ["layer", "position"] if has_positions else ["layer"]
    return Sheet([title], [*places, "head", "effect"], rows)
