"""Prompts with words that they imply and do not say, and the position at which each is read."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from ..datasets.fields import matching_fields
from ..datasets.prompt_files import read_prompts
from ..errors import InputError
from ..frame import LexFrame
from ..resolving.prompts import naming_origin
from ..text.answers import needs_space
from ..text.positions import common_start
from ..text.prompts import Prompt

NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
SYNONYMS = [
    *zip(map(str, range(21)), NUMBER_WORDS.split(), strict=True),
    ("addition", "+", "add", "plus"),
    ("subtraction", "-", "subtract", "minus"),
    ("multiplication", "*", "\u00d7", "multiply", "times"),
    ("division", "/", "\u00f7", "divide"),
    ("mod", "%", "modulo", "remainder"),
    ("squared", "^", "\u00b2", "square"),
]


@dataclass(frozen=True)
class ConceptItem:
    """``ids`` end at the position to read. A word is a tuple of its synonyms."""

    ids: list[int]
    words: list[tuple[str, ...]]
    read_at: str


def concept_sets(
    frame: LexFrame, given: Any, read_at: str | None, **file_options: Any
) -> dict[str, list[ConceptItem]]:
    """By the column "set", or else by file."""
    sets: dict[str, list[Prompt]] = {}
    for name, prompt in _named_prompts(given, file_options):
        sets.setdefault(str(_cell(prompt, "set") or name).strip(), []).append(prompt)
    if not sets:
        raise InputError("No prompt is given. Give a file, or a list of prompts.")
    return {name: _items(frame, name, prompts, read_at) for name, prompts in sets.items()}


def _named_prompts(given: Any, file_options: dict[str, Any]) -> Iterable[tuple[str, Prompt]]:
    if given is None:
        given = str(resources.files("lexframe_remote.data").joinpath("concepts.csv"))
    names = []
    for each in [given] if isinstance(given, str | os.PathLike | Prompt) else given:
        if isinstance(each, Prompt):
            yield "given", each
        elif isinstance(each, str | os.PathLike):
            names.append(name := Path(each).stem.removeprefix("lens-eval-"))
            if names.count(name) > 1:
                raise InputError(f"Two files give a set named {name!r}. Rename one.")
            yield from ((name, prompt) for prompt in read_prompts(each, **file_options))
        else:
            raise InputError(f"{each!r:.40} is no file and no lfr.Prompt. Give those.")


def _items(
    frame: LexFrame, name: str, prompts: list[Prompt], read_at: str | None
) -> list[ConceptItem]:
    """A set of arithmetic has synonyms, and one of couplets is read where a rhyme is planned."""
    words = list(map(_words, prompts))
    synonyms = {word: group for group in SYNONYMS for word in group}
    is_arithmetic = all(word.isdecimal() or word in synonyms for each in words for word in each)
    is_verse = "poetry" in name or all(
        str(_cell(each, "name")).startswith("couplet-") for each in prompts
    )
    items = []
    for prompt, own in zip(prompts, words, strict=True):
        place = read_at or (
            "newline" if is_verse else "target" if _cell(prompt, "target") else "last"
        )
        with naming_origin(prompt):
            ids = _up_to(frame, prompt, place)
        listed = [synonyms.get(word, (word,)) if is_arithmetic else (word,) for word in own]
        items.append(ConceptItem(ids, listed, place))
    return items


def _up_to(frame: LexFrame, prompt: Prompt, place: str) -> list[int]:
    tokenized = frame.tokenize(prompt)
    ids: list[int] = tokenized.ids.tolist()
    if place == "newline":
        ends = [index + 1 for index, token in enumerate(tokenized.tokens) if "\n" in token]
        if not ends:
            raise InputError("the prompt has no newline to be read at. Give --read-at last.")
        return ids[: ends[-1]]
    if place == "target":
        if not (target := _cell(prompt, "target")) or not isinstance(prompt.text, str):
            raise InputError("it needs a text and a target to be read before. Give --read-at last.")
        space = " " if needs_space(prompt.text, target) else ""
        joined = frame.tokenize(prompt.text + space + target).ids.tolist()
        ids = ids[: common_start(ids, joined)]
        if not ids:
            raise InputError("no token comes before the target. Lengthen the prompt.")
    return ids


def _words(prompt: Prompt) -> list[str]:
    """A list, or in a table's cell a JSON list, or words between commas, semicolons or bars."""
    cell = _cell(prompt, "intermediates")
    if isinstance(cell, str):
        cell = [word.strip(" '\"") for word in re.split(r"[,;|]", cell.strip(" []"))]
    is_list = isinstance(cell, list | tuple) and all(type(each) in (str, int) for each in cell)
    if not is_list or not (words := [word for each in cell if (word := str(each).strip())]):
        raise InputError(
            f'{prompt.origin or "A prompt"}: it has no "intermediates", the words that it implies. '
            "Give them in a column or field of that name."
        )
    return words


def _cell(prompt: Prompt, name: str) -> Any:
    columns = prompt.columns or {}
    cell = next((columns[field] for field in matching_fields(columns, name)), None)
    return json.dumps(cell) if isinstance(cell, int | float) else cell
