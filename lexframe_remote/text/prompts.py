"""Prompts as callers give them, and as token ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..errors import InputError
from ..support.records import Frozen, JsonObject, jsonable, storable
from ..support.selection import list_iterators, listed, plain
from .tokens import MOST_CHARACTERS, Vocabulary


@storable
@dataclass(frozen=True, eq=False)
class Prompt:
    """A prompt with options that override the call's. A call refuses one that it cannot honour.

    Args:
        text: A string, token ids or chat messages.
        track, positions, source, target, edits: As in the calls.
        columns: Any data of your own, which is carried into the result.
        origin: What errors call it, such as a file's line.
        template_options: Variables of the chat template, such as ``enable_thinking``.
    """

    text: Any
    _: KW_ONLY
    track: Sequence[Any] | None = None
    positions: Any = None
    source: Any = None
    target: Any = None
    edits: Sequence[Any] | None = None
    columns: Mapping[str, Any] | None = None
    origin: str | None = None
    template_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        list_iterators(self, "track", "positions", "target", "edits")


@storable
@dataclass(frozen=True, eq=False)
class Tokenized(Frozen):
    """A prompt as the model sees it.

    Its last ``appended`` tokens were not typed: both answers of a contrast start with them.
    """

    text: str
    ids: np.ndarray | Any
    tokens: np.ndarray
    columns: Mapping[str, Any] = field(default_factory=dict)

    appended: int = 0

    def __len__(self) -> int:
        return len(self.ids)

    def to_json(self) -> JsonObject:
        parts = {"text": self.text, "ids": self.ids, "tokens": self.tokens, "columns": self.columns}
        return jsonable(parts | ({"appended": self.appended} if self.appended else {}))

    def appended_ids(self) -> list[int]:
        return list(self.ids[len(self) - self.appended :].tolist())


class Continuation:
    """What a generation is as a prompt: its own prompt, what followed, and the edits in force."""

    prompt: Tokenized
    text: str
    ids: np.ndarray
    edits: tuple[Any, ...]


class Array(Protocol):
    """A NumPy array or a tensor."""

    def tolist(self) -> Any: ...


Message: TypeAlias = Mapping[str, Any]
# What a caller may give as a prompt: text, token ids, a chat, or one of our own.
PromptLike: TypeAlias = (
    str | Sequence[int] | Array | Sequence[Message] | Prompt | Tokenized | Continuation
)


class TextSide(Protocol):
    """What reading text needs of a model."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def max_length(self) -> int: ...


def tokenize(prompt: PromptLike, model: TextSide) -> Tokenized:
    vocabulary, max_length = model.vocabulary, model.max_length
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(prompt)
    if prompt.template_options and not is_chat(prompt.text):
        raise InputError("Template options need a chat. Give messages, or add --chat.")
    text, ids = _text_and_ids(prompt.text, vocabulary, prompt.template_options or {})
    if not ids or text == "":
        raise InputError("The prompt is empty. Give at least one token.")
    if len(ids) > max_length:
        raise InputError(
            f"The prompt has {len(ids)} tokens, and the model takes {max_length} at most. "
            "Shorten it."
        )
    ids = [vocabulary.checked_id(token) for token in ids]
    text = vocabulary.decode(ids) if text is None else text
    return Tokenized(text, ids, vocabulary.texts(ids), dict(prompt.columns or {}))


def extended(prompt: Tokenized, ids: list[int], model: TextSide) -> Tokenized:
    """The prompt, followed by what two answers share."""
    if not ids:
        return prompt
    whole = tokenize(prompt.ids.tolist() + ids, model)
    text = prompt.text + "".join(model.vocabulary.texts(ids))
    return Tokenized(text, whole.ids, whole.tokens, prompt.columns, len(ids))


def content_of(prompt: PromptLike | None) -> Any:
    """A prompt without the options around it."""
    return prompt.text if isinstance(prompt, Prompt) else prompt


def is_chat(content: Any) -> bool:
    is_list = isinstance(content, list | tuple) and bool(content)
    return is_list and all(isinstance(item, Mapping) for item in content)


def _text_and_ids(
    prompt: PromptLike, vocabulary: Vocabulary, template_options: Mapping[str, Any]
) -> tuple[str | None, list[Any]]:
    if isinstance(prompt, str):
        return prompt, vocabulary.require_known(vocabulary.encode(prompt))
    if isinstance(prompt, Tokenized):
        return prompt.text, prompt.ids.tolist()
    if isinstance(prompt, Continuation):
        return prompt.prompt.text + prompt.text, prompt.prompt.ids.tolist() + prompt.ids.tolist()
    items = plain(prompt)
    if not isinstance(items, list | tuple | range):
        raise InputError(
            f"A prompt cannot be {type(prompt).__name__}. Give text, token ids or chat messages."
        )
    if is_chat(items):
        text = vocabulary.render_chat(list(items), template_options)  # type: ignore[arg-type]
        return text, vocabulary.require_known(vocabulary.encode(text, special=False))
    items = [plain(item) for item in listed(items, "tokens", MOST_CHARACTERS)]
    if len(items) == 1 and isinstance(items[0], list):  # a tokenizer's batch of one
        items = items[0]
    if any(isinstance(item, str | list) for item in items):
        raise InputError("This is a list of prompts. Give one, or use read_many or compare_many.")
    return None, items
