"""Which of the page's modules shows a result with no server, and how much of the result it gets."""

from __future__ import annotations

from functools import singledispatch
from typing import NamedTuple

from ..results.circuits import Attention
from ..results.edges import Circuit
from ..results.interventions import Generations, Patching
from ..results.readings import Comparison, Reading
from ..support.records import JsonObject
from ..support.storage import digest
from ..text.prompts import Tokenized
from .page_data import Part, about_of, grid_data, page_data, patching_data
from .text import appended_note, edit_lines, prompt_line, provenance

# Each takes about ten bytes, with its share of the tokens' names.
MOST_NUMBERS = 200_000
MOST_TOP_TOKENS, MOST_TRACKED = 10, 8
MOST_REPLY_TOKENS = 50_000
TEXT_WIDTH, TITLE_WIDTH = 600, 60


class Explorer(NamedTuple):
    """``module`` is in ``web/saved``, and draws the ``data``."""

    module: str
    title: str
    data: JsonObject
    left_out: tuple[str, ...] = ()


@singledispatch
def explorer_of(result: object) -> Explorer | None:
    return None


def of_readings(
    comparisons: list[Comparison],
    before: Comparison | None = None,
    view: JsonObject | None = None,
    part: Part | None = None,
) -> Explorer:
    prompts = [
        {
            "text": _text_of(each.first.prompt),
            "grids": [grid_data(reading, part) for reading in each.values()],
            "before": [grid_data(reading, part) for reading in (before or {}).values()],
        }
        for each in comparisons
    ]
    title = prompt_line(comparisons[0].first.prompt.text, TITLE_WIDTH)
    return Explorer("readings", title, {"prompts": prompts, "view": view or {}})


@explorer_of.register
def _readings(result: Reading | Comparison) -> Explorer:
    comparison = result.as_comparison()
    layers, positions, top_k = comparison.first.ids.shape
    tracked = len(comparison.first.tracked_ids)
    shown_k, shown_tracked = min(top_k, MOST_TOP_TOKENS), min(tracked, MOST_TRACKED)
    a_position = len(comparison) * (layers + 1) * 2 * (shown_k + shown_tracked + 1)
    part = Part(min(positions, max(1, MOST_NUMBERS // a_position)), shown_k, shown_tracked)
    return of_readings([comparison], part=part)._replace(
        left_out=_left_out(
            ("last", part.positions, positions, "positions"),
            ("first", shown_k, top_k, "top tokens"),
            ("first", shown_tracked, tracked, "tracked tokens"),
        )
    )


@explorer_of.register
def _attention(result: Attention) -> Explorer:
    data = page_data(result)
    return _of_prompt("attention", result, data)._replace(
        left_out=_left_out(
            ("last", len(result.prompt) - data["firstQuery"], len(result.prompt), "queries"),
            ("first", len(data["blocks"]), len(result.layers), "blocks"),
        )
    )


@explorer_of.register
def _patching(result: Patching) -> Explorer:
    heads = 0 if result.head_effects is None else result.head_effects.shape[-1]
    count = len(result.positions)
    shown = min(count, max(1, MOST_NUMBERS // (len(result.layers) * (2 + heads))))
    return _of_prompt("patching", result, patching_data(result, shown))._replace(
        left_out=_left_out(("last", shown, count, "positions"))
    )


@explorer_of.register
def _circuit(result: Circuit) -> Explorer:
    data = page_data(result) | {"text": _text_of(result.example), "about": about_of(result.info)}
    return Explorer("circuit", f"A circuit of {result.info.model}", data)


@explorer_of.register
def _replies(result: Generations) -> Explorer:
    prompts: dict[tuple[int, ...], JsonObject] = {}
    room, count = MOST_REPLY_TOKENS, 0
    for reply in result:
        if (key := tuple(reply.prompt.ids.tolist())) not in prompts:
            room -= TEXT_WIDTH // 10
        edits = _told_apart(" ".join(edit_lines(reply.info)))
        if (room := room - len(reply.ids) - len(edits) // 10 - 10) < 0 and count:
            break
        own = prompts.setdefault(key, {"text": _text_of(reply.prompt), "replies": []})
        drawn = {"sample": reply.sample, "seed": str(reply.seed), "temperature": reply.temperature}
        own["replies"].append(
            page_data(reply) | drawn | {"edits": edits, "model": reply.info.model}
        )
        count += 1
    data = {"prompts": list(prompts.values()), "about": provenance(result[0].info)}
    return Explorer("replies", "Replies", data, _left_out(("first", count, len(result), "replies")))


def _told_apart(edits: str) -> str:
    """Replies are grouped by this text, so one that is cut short ends in a digest of the whole."""
    if len(edits) <= TEXT_WIDTH:
        return edits
    return f"{edits[:TEXT_WIDTH]}… (set {digest(edits)[:6]})"


def _of_prompt(module: str, result: Attention | Patching, data: JsonObject) -> Explorer:
    heading = {"text": _text_of(result.prompt), "about": about_of(result.info)}
    return Explorer(module, prompt_line(result.prompt.text, TITLE_WIDTH), data | heading)


def _text_of(prompt: Tokenized) -> str:
    return "\n".join([prompt_line(prompt.text, TEXT_WIDTH), *appended_note(prompt)])


def _left_out(*axes: tuple[str, int, int, str]) -> tuple[str, ...]:
    """Of each axis: which end is shown, how many, of how many, and their name."""
    parts = [
        f"the {end} {shown:,} of {count:,} {name}"
        for end, shown, count, name in axes
        if shown < count
    ]
    note = f"To stay small, this view has only {', and '.join(parts)}. The result has all."
    return (note,) if parts else ()
