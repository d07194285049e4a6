"""Positions by name, and which position of a source stands for which of a prompt."""

from __future__ import annotations

import operator
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from typing import Any, TypeAlias

from ..errors import InputError
from ..support.records import storable
from ..support.selection import (
    Indices,
    is_integer,
    parse_indices,
    plain,
    resolve_index,
    resolve_indices,
)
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


Positions: TypeAlias = Indices | At | Sequence[int | At]


def find(prompt: Tokenized, text: str, occurrence: int | None, vocabulary: Vocabulary) -> list[int]:
    found = _occurrences(prompt, text, vocabulary, prefers_words=False)
    if occurrence is not None:
        return found[resolve_index(occurrence, len(found), "occurrence")]
    return sorted({position for positions in found for position in positions})


def has_names(selection: Positions | None) -> bool:
    return any(isinstance(item, At) for item in _items(selection))


def is_single(selection: Positions) -> bool:
    """Whether it names one position in any prompt, as a number does, and no list or range."""
    if isinstance(selection, At):
        return selection.token is not None
    if isinstance(selection, str):
        return re.fullmatch(r"\s*[-+]?[0-9]+\s*", selection) is not None
    return is_integer(plain(selection))


def names_of(
    selection: Positions, prompt: Tokenized, vocabulary: Vocabulary
) -> list[int | str | None]:
    """What the caller called each selected position. An open range names none."""
    items = plain(parse_indices(selection, "position") if isinstance(selection, str) else selection)
    names: list[int | str | None] = []
    for item in items if isinstance(items, Iterable) else [items]:
        found = resolve_indices(locate(item, prompt, vocabulary), len(prompt), "position")
        if isinstance(item, At):
            is_whole = item.token is None and len(found) > 1
            names += (
                [f"{item.text}[{i}]" for i in range(-len(found), 0)] if is_whole else [item.text]
            )
        elif isinstance(item, slice):
            names += found if item.stop is not None and item.stop >= 0 else [None] * len(found)
        else:
            names.append(int(item))
    return names


def counts_from_the_end(selection: Positions) -> bool:
    """Whether any position but the last is named by its distance from the end."""
    if isinstance(selection, str) and selection == "generated":
        return False
    starts = [item.start if isinstance(item, slice) else item for item in parsed(selection)]
    return any(isinstance(start, int) and start < -1 for start in starts)


def locate(selection: Positions, prompt: Tokenized, vocabulary: Vocabulary) -> Positions:
    """A selection of positions, with numbers in place of names."""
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
    prompt: Tokenized,
    selection: Positions,
    source: Tokenized,
    chosen: Positions | None,
    vocabulary: Vocabulary,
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
    from_end = len(ours) - end
    if has_names(selection) and start < len(theirs) - end:
        from_end -= 1
    paired = [t if t < start else t + shift if t >= from_end else UNPAIRED for t in here]
    if not end or set(paired) == {UNPAIRED}:
        raise unpaired(len(ours), len(theirs))
    return paired, "common start and end"


def in_source(chosen: Positions, count: int, length: int) -> list[int]:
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


def depends_on_length(selection: Positions) -> bool:
    """A range with one end counted from the start and the other from the end."""
    ranges = [item for item in parsed(selection) if isinstance(item, slice)]
    return any(((each.start or 0) < 0) != (each.stop is None or each.stop < 0) for each in ranges)


def common_start(one: list[int], other: list[int]) -> int:
    return len(list(takewhile(bool, map(operator.eq, one, other))))


def parsed(selection: Positions) -> Iterable[Any]:
    """Its numbers, ranges and names."""
    return parse_indices(selection, "position") if isinstance(selection, str) else _items(selection)


def _items(selection: Positions | None) -> Iterable[Any]:
    selection = plain(selection)
    return selection if isinstance(selection, list | tuple) else [selection]


def _occurrences(
    prompt: Tokenized, text: str, vocabulary: Vocabulary, prefers_words: bool
) -> list[list[int]]:
    whole, spans = vocabulary.spans(prompt.text, prompt.ids.tolist())
    matches = _matches(whole, text, prefers_words) or _matches(whole, text, whole_words=False)
    if not matches:
        raise InputError(f"{text!r} is not in the prompt. Check its spelling and letter case.")
    return [
        [position for position, (start, end) in enumerate(spans) if start < stop and begin < end]
        for begin, stop in matches
    ]


def _matches(whole: str, text: str, whole_words: bool) -> list[tuple[int, int]]:
    """Spans of characters. Composed and decomposed letters are alike, and none is cut in two."""
    letters = [unicodedata.normalize("NFD", character) for character in whole]
    owners = [index for index, letter in enumerate(letters) for _ in letter]
    whole, text = "".join(letters), unicodedata.normalize("NFD", text)

    def is_boundary(at: int) -> bool:
        if at in (0, len(whole)):
            return True
        is_inside_letter = owners[at - 1] == owners[at] or unicodedata.combining(whole[at])
        is_inside_word = _is_in_word(whole[at - 1]) and _is_in_word(whole[at])
        return not is_inside_letter and not (whole_words and is_inside_word)

    matches, start = [], whole.find(text) if text else -1
    while start >= 0:
        stop = start + len(text)
        is_match = is_boundary(start) and is_boundary(stop)
        if is_match:
            matches.append((owners[start], owners[stop - 1] + 1))
        start = whole.find(text, stop if is_match else start + 1)
    return matches


def _is_in_word(character: str) -> bool:
    return character == "_" or unicodedata.category(character)[0] in "LMN"
