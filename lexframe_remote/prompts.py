"""Prompts as callers give them, and as token ids."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from .errors import InputError, warn
from .results.base import Tokenized
from .results.interventions import Generation
from .selection import Indices, plain, resolve_index
from .tokens import Token, Vocabulary


@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt with options that override the call's.

    ``columns`` are carried into the result, and errors name ``origin``, such as a file's line.
    """

    text: Any
    _: KW_ONLY
    track: Sequence[Token] | None = None
    positions: Indices | None = None
    edits: Sequence[Any] | None = None
    columns: Mapping[str, Any] | None = None
    origin: str | None = None


def tokenize(prompt: Any, vocabulary: Vocabulary, max_length: int) -> Tokenized:
    columns: dict[str, Any] = {}
    if isinstance(prompt, Prompt):
        prompt, columns = prompt.text, dict(prompt.columns or {})
    text, ids = _text_and_ids(prompt, vocabulary)
    if not ids or text == "":
        raise InputError("The prompt is empty. Give at least one token.")
    if len(ids) > max_length:
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the model takes {max_length} at most. "
            "Shorten it."
        )
    ids = [vocabulary.checked_id(token) for token in ids]
    text = vocabulary.decode(ids) if text is None else text
    return Tokenized(text, ids, vocabulary.texts(ids), columns)


def content_of(prompt: Any) -> Any:
    """A prompt without the options around it."""
    return prompt.text if isinstance(prompt, Prompt) else prompt


def warn_of_trailing_space(prompt: Any) -> None:
    text = content_of(prompt)
    if isinstance(text, str) and text.endswith(" "):
        warn(
            "A prompt ends in a space. It is read as typed, but most tokens carry their own "
            "leading space, so this changes the prediction."
        )


def find(prompt: Tokenized, text: str, occurrence: int | None, vocabulary: Vocabulary) -> list[int]:
    whole, spans = vocabulary.spans(prompt.text, prompt.ids.tolist())
    wanted: Any = text if isinstance(whole, str) else text.encode()
    matches = [match.span() for match in re.finditer(re.escape(wanted), whole)] if text else []
    if not matches:
        raise InputError(f"{text!r} is not in the prompt. Check its spelling and letter case.")
    if occurrence is not None:
        matches = [matches[resolve_index(occurrence, len(matches), "occurrence")]]
    return [
        position
        for position, (start, end) in enumerate(spans)
        if any(start < match_end and match_start < end for match_start, match_end in matches)
    ]


def _text_and_ids(prompt: Any, vocabulary: Vocabulary) -> tuple[str | None, list[Any]]:
    if isinstance(prompt, str):
        return prompt, vocabulary.encode(prompt)
    if isinstance(prompt, Tokenized):
        return prompt.text, prompt.ids.tolist()
    if isinstance(prompt, Generation):
        return prompt.prompt.text + prompt.text, prompt.prompt.ids.tolist() + prompt.ids.tolist()
    items = plain(prompt)
    if not isinstance(items, list | tuple | range):
        raise InputError(
            f"A prompt cannot be {type(prompt).__name__}. Give text, token ids or chat messages."
        )
    if items and all(isinstance(item, Mapping) for item in items):
        text = vocabulary.render_chat(list(items))  # type: ignore[arg-type]
        return text, vocabulary.encode(text, special=False)
    items = [plain(item) for item in items]
    if len(items) == 1 and isinstance(items[0], list):  # a tokenizer's batch of one
        items = items[0]
    if any(isinstance(item, str | list) for item in items):
        raise InputError("This is a list of prompts. Give one, or use read_many or compare_many.")
    return None, items
