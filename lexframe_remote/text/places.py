"""Positions by name, and which position of a source stands for which of a prompt."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from typing import Any

from ..errors import InputError
from ..support.records import storable
from ..support.selection import parse_indices, plain, resolve_index, resolve_indices
from .prompts import Tokenized
from .tokens import Vocabulary

UNPAIRED = -1


@storable
@dataclass(frozen=True)
class At:
    """A position by its text: the last token that spells it, another, or with None all of them.

    Whole words are preferred. Text that stands twice needs an ``occurrence``, counted from 0.
    """

    text: str
    _: KW_ONLY
    token: int | None = -1
    occurrence: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text:
            raise InputError(
                f"A position is named by text, not {self.text!r}. Give some of the prompt."
            )


def find(prompt: Tokenized, text: str, occurrence: int | None, vocabulary: Vocabulary) -> list[int]:
    found = _occurrences(prompt, text, vocabulary, prefers_words=False)
    if occurrence is not None:
        return found[resolve_index(occurrence, len(found), "occurrence")]
    return sorted({position for positions in found for position in positions})


def has_names(selection: Any) -> bool:
    return any(isinstance(item, At) for item in _items(selection))


def locate(selection: Any, prompt: Tokenized, vocabulary: Vocabulary) -> Any:
    """The same selection, with numbers in place of names."""
    if not has_names(selection):
        return selection
    located = []
    for item in _items(selection):
        if not isinstance(item, At):
            located.append(item)
            continue
        found = _occurrences(prompt, item.text, vocabulary, prefers_words=True)
        if len(found) > 1 and item.occurrence is None:
            raise InputError(
                f"{item.text!r} stands {len(found)} times in the prompt. Name more of the text "
                "around it, or give an occurrence."
            )
        tokens = found[resolve_index(item.occurrence or 0, len(found), "occurrence")]
        located += (
            tokens
            if item.token is None
            else [tokens[resolve_index(item.token, len(tokens), "token")]]
        )
    return located


def pair(
    prompt: Tokenized, selection: Any, source: Tokenized, chosen: Any, vocabulary: Vocabulary
) -> tuple[list[int], str]:
    """The source's position for each selected one, or ``UNPAIRED``, and how they were paired."""
    here = resolve_indices(locate(selection, prompt, vocabulary), len(prompt), "position")
    if chosen is not None:
        how = "named positions" if has_names(chosen) else "given positions"
        return in_source(locate(chosen, source, vocabulary), len(here), len(source)), how
    if has_names(selection):
        with suppress(InputError):  # the source may have another subject in that place
            return in_source(
                locate(selection, source, vocabulary), len(here), len(source)
            ), "named positions"
    if len(prompt) == len(source):
        return here, "same positions"
    if not has_names(selection) and not depends_on_length(selection):
        return in_source(selection, len(here), len(source)), "same positions"

    ours, theirs = prompt.ids.tolist(), source.ids.tolist()
    end = common_start(ours[::-1], theirs[::-1])
    start = common_start(ours[: len(ours) - end], theirs[: len(theirs) - end])
    shift = len(theirs) - len(ours)
    # The last token of a named subject stands for the last token of the other.
    from_end = len(ours) - end - (has_names(selection) and start < len(theirs) - end)
    paired = [t if t < start else t + shift if t >= from_end else UNPAIRED for t in here]
    if not end or set(paired) == {UNPAIRED}:
        raise unpaired(len(ours), len(theirs))
    return paired, "common start and end"


def in_source(chosen: Any, count: int, length: int) -> list[int]:
    found = resolve_indices(chosen, length, "source position")
    if len(found) not in (1, count):
        raise InputError(
            f"{len(found)} source positions cannot fill {count} positions. Give as many, or one."
        )
    return found * (count // len(found))


def unpaired(prompt_length: int, source_length: int) -> InputError:
    return InputError(
        f"The prompt has {prompt_length} tokens and the source {source_length}, and these "
        "positions do not pair up. Give the positions in both, by number or by name."
    )


def depends_on_length(selection: Any) -> bool:
    """A range with one end counted from the start and the other from the end."""
    items = (
        parse_indices(selection, "position") if isinstance(selection, str) else _items(selection)
    )
    ranges = [item for item in items if isinstance(item, slice)]
    return any(((each.start or 0) < 0) != (each.stop is None or each.stop < 0) for each in ranges)


def common_start(one: list[int], other: list[int]) -> int:
    return sum(takewhile(bool, map(operator.eq, one, other)))


def _items(selection: Any) -> Iterable[Any]:
    selection = plain(selection)
    return selection if isinstance(selection, list | tuple) else [selection]


def _occurrences(
    prompt: Tokenized, text: str, vocabulary: Vocabulary, prefers_words: bool
) -> list[list[int]]:
    whole, spans = vocabulary.spans(prompt.text, prompt.ids.tolist())
    matches: list[tuple[int, int]] = []
    for pattern in [rf"(?<!\w){re.escape(text)}(?!\w)"] * prefers_words + [re.escape(text)]:
        wanted: Any = pattern if isinstance(whole, str) else pattern.encode()
        matches = matches or [match.span() for match in re.finditer(wanted, whole) if text]
    if not matches:
        raise InputError(f"{text!r} is not in the prompt. Check its spelling and letter case.")
    return [
        [position for position, (start, end) in enumerate(spans) if start < stop and begin < end]
        for begin, stop in matches
    ]
