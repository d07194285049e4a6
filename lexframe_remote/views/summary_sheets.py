"""Summaries and scores as tables."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..results.interventions import head_name
from ..results.score import Score
from ..results.summary import VARYING, Statistic, Summary
from ..support.selection import WRITE_PARTS
from .sheet import Cell, Sheet, full_scale, pages
from .study_sheets import interval_text
from .text import (
    block_label,
    edit_line,
    inert,
    method_title,
    number,
    prompt_line,
    provenance,
    visible,
)

INTERVAL_COLUMN = 23
STRONGEST_HEADS = 12


def score_sheets(score: Score, width: int) -> Iterator[Sheet]:
    answer = visible("".join(score.tokens))
    own = f"the model's own is {score.output_log_probability:.2f}"
    title = f"Log-probability of {answer}, {method_title(score.info.method)}; {own}"
    edits = [f"with {edit_line(edit)}" for edit in score.info.edits]
    yield Sheet([prompt_line(score.prompt.text), provenance(score.info), *edits, title])
    for page in pages(len(score.ids), (width - 16) // 10):
        rows = [
            [
                Cell(str(layer)),
                Cell(number(whole), np.exp(whole)),
                *(Cell(number(by_token[j])) for j in page),
            ]
            for layer, whole, by_token in zip(
                score.layers, score.log_probability, score.token_log_probability, strict=True
            )
        ]
        yield Sheet([], ["layer", "whole", *(visible(score.tokens[j]) for j in page)], rows)


def summary_sheets(summary: Summary, width: int) -> Iterator[Sheet]:
    yield Sheet([f"Means and 95% intervals over {counted(summary)}", provenance(summary.info)])
    for group, part in summary.leaves():
        title = title_of(part)
        if group is not None:
            title = inert(f"{title}, {summary.by} {group}: {counted(part)}")
        yield Sheet([title, *_single_numbers(part)])
        yield from _by_layer(part, width)
        if "head_effects" in part.statistics:
            yield _strongest_heads(part)
    if summary.caption:
        yield Sheet([], below=[summary.caption])


def title_of(summary: Summary) -> str:
    if summary.kind == "Patching":
        return f"patching the {summary.part}"
    if summary.kind == "Ledger":
        return "the ledger"
    return method_title(summary.info.method) + " attribution" * (summary.kind == "Attribution")


def counted(summary: Summary) -> str:
    if summary.count == summary.seen:
        return f"{summary.count:,} prompt" + "s" * (summary.count != 1)
    return f"the {summary.count:,} of {summary.seen:,} prompts that the model gets right"


def curves(summary: Summary) -> dict[str, dict[str, tuple[Statistic, tuple[int, ...]]]]:
    """By panel and label: a statistic, and the index after its layer."""
    found = summary.statistics
    if summary.kind == "Attribution":
        return {
            "effect (logits)": {
                part: (found["effects"], (i,)) for i, part in enumerate(WRITE_PARTS)
            }
        }
    if summary.kind == "Patching":
        count = found["effects"].mean.shape[1]
        return {
            "change (logits)": {
                f"position {j}" if count > 1 else "change": (found["effects"], (j,))
                for j in range(-count, 0)
            }
        }
    if summary.kind == "Ledger":
        return {"step (nats)": {"step": (found["steps"], ())}}
    if summary.kind == "Score":
        return {"log-probability": {"log-probability": (found["log_probability"], ())}}
    if not (columns := range(found["tracked_rank"].mean.shape[2])):
        return {"KL (nats)": {"KL": (found["kl"], (-1,))}}
    return {
        name: {
            f"{name} of {_tracked_name(summary, i)}": (found[f"tracked_{name}"], (-1, i))
            for i in columns
        }
        for name in ("probability", "rank")
    }


def _tracked_name(summary: Summary, column: int) -> str:
    token = summary.tracked[column]
    name = token if token == VARYING else visible(token)
    return f"{name} {column + 1}" if summary.tracked.count(token) > 1 else name


def _interval(statistic: Statistic, index: tuple[int, ...]) -> str:
    return interval_text(
        {key: float(getattr(statistic, key)[index]) for key in ("mean", "low", "high")}
    )


def _single_numbers(summary: Summary) -> list[str]:
    names = {
        "base": "The target",
        "source": "In the source",
        "output_log_probability": "The model's own",
    }
    lines = [
        f"{title}: {_interval(summary[name], ())}"
        for name, title in names.items()
        if name in summary.statistics
    ]
    if summary.kind == "Reading":
        arrival = summary["first_layer"]
        lines += [
            f"First layer with {_tracked_name(summary, i)} on top: "
            f"{_interval(arrival, (-1, i))}, in {arrival.count[-1, i]:,} of {counted(summary)}"
            for i in range(arrival.mean.shape[1])
        ]
        lines += ["At the last position read."] * (arrival.mean.shape[0] > 1)
    return lines


def _by_layer(summary: Summary, width: int) -> Iterator[Sheet]:
    columns = [
        (label, *curve) for panel in curves(summary).values() for label, curve in panel.items()
    ]
    has_blocks = summary.kind in ("Attribution", "Patching", "Ledger")
    for page in pages(len(columns), (width - 11) // INTERVAL_COLUMN):
        shown = [columns[j] for j in page]
        rows = [
            [
                Cell(str(layer)),
                *[Cell(block_label(layer))] * has_blocks,
                *(Cell(_interval(statistic, (i, *at))) for _, statistic, at in shown),
            ]
            for i, layer in enumerate(summary.layers)
        ]
        yield Sheet([], ["layer", *["block"] * has_blocks, *(label for label, _, _ in shown)], rows)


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
            *[index[1] - heads.mean.shape[1]] * has_positions,
            head_name(layer, index[-1]),
        ]
        shade = heads.mean[index] / full_scale(heads.mean)
        rows.append([*(Cell(str(label)) for label in labels), Cell(_interval(heads, index), shade)])
    title = "The strongest heads, named block.head as in papers"
    return Sheet([title], ["layer", *["position"] * has_positions, "head", "effect"], rows)
