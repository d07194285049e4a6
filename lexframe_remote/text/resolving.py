"""The one way from a caller's prompt to an operation, so that none can ignore its options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, warn
from ..support.selection import plain, resolve_indices
from .answers import Answer, needs_space
from .edits import Edit, listed_edits
from .prompts import Continuation, Prompt, TextSide, Tokenized, content_of, is_chat, tokenize
from .tokens import Vocabulary

# What a ``Prompt`` may override. Its other fields are used when it is tokenized.
OVERRIDES = {"positions": "positions", "track": "tracked tokens", "edits": "edits"}


@dataclass(frozen=True)
class Spelt:
    """A token as the caller named it. ``first_of`` is the whole answer, if that has more tokens."""

    name: str | int
    id: int
    first_of: str | None = None
    got_space: bool = False


@dataclass(frozen=True)
class Resolved:
    """A prompt with the options that hold for it. ``selection`` is ``positions`` as given."""

    prompt: Tokenized
    vocabulary: Vocabulary
    selection: Any
    positions: list[int]
    track: list[Any]
    edits: list[Edit]
    generation: Continuation | None
    opens_reply: bool

    @property
    def ids(self) -> list[int]:
        return list(self.prompt.ids.tolist())

    @property
    def position(self) -> int:
        if len(self.positions) != 1:
            raise InputError(
                f"This call works at one position, and {len(self.positions)} are given. Give one."
            )
        return self.positions[0]

    def needs_space(self, word: str) -> bool:
        """Whether running text would have a space between the prompt and the word."""
        is_at_start = self.opens_reply or self.vocabulary.is_control(self.prompt.ids[-1])
        return not is_at_start and needs_space(self.prompt.text, word)

    def spell(self, token: Any) -> Spelt:
        if not isinstance(token, Answer):
            return Spelt(plain(token), self.vocabulary.id_of(token))
        got_space = not token.as_typed and self.needs_space(token.text)
        text = " " * got_space + token.text
        first, *others = self.vocabulary.continuation(text, after=self.prompt.text)
        if others and self.vocabulary.text(first).isspace():
            warn("The first token of some answers is a bare space, which says little about them.")
        return Spelt(text, first, text if others else None, got_space)


def resolve(prompt: Any, subject: TextSide, *, is_text: bool = False, **taken: Any) -> Resolved:
    """``taken`` holds the call's value of each option that the operation can honour.

    ``is_text`` marks a corpus, whose next token nobody reads.
    """
    with naming_origin(prompt):
        tokenized, content = tokenize(prompt, subject), content_of(prompt)
        generation = content if isinstance(content, Continuation) else None
        for name, what in OVERRIDES.items():
            given = plain(getattr(prompt, name)) if isinstance(prompt, Prompt) else None
            is_carried = name == "edits" and generation is not None and generation.edits
            if name not in taken and (given not in (None, [], ()) or is_carried):
                raise InputError(
                    f"This prompt carries {what}, and this call takes none. Give its text alone."
                )
            if given is not None:
                taken[name] = given
        if isinstance(content, str) and content.endswith(" ") and not is_text:
            warn(
                "A prompt ends in a space. It is read as typed, but most tokens carry their own "
                "leading space, so this changes the prediction."
            )
        selection = taken.get("positions", -1)
        if isinstance(selection, str) and selection == "generated":
            if generation is None:
                raise InputError(
                    'positions="generated" reads a Generation. Pass the result of generate.'
                )
            selection = range(len(generation.prompt) - 1, len(tokenized) - 1)
        return Resolved(
            prompt=tokenized,
            vocabulary=subject.vocabulary,
            selection=selection,
            positions=resolve_indices(selection, len(tokenized), "position"),
            track=listed_tokens(taken.get("track")),
            edits=listed_edits(taken.get("edits")),
            generation=generation,
            opens_reply=is_chat(content) and content[-1]["role"] != "assistant",
        )


def resolve_source(source: Any, subject: TextSide, chosen: Any) -> tuple[Resolved, Any]:
    """A source prompt, and the positions chosen in it, by itself or by the call, or None."""
    resolved = resolve(source, subject, positions=-1)
    has_own = isinstance(source, Prompt) and source.positions is not None
    return resolved, resolved.selection if has_own else chosen


@contextmanager
def naming_origin(prompt: Any, unnamed: str | None = None) -> Iterator[None]:
    """Errors say which prompt they are about."""
    try:
        yield
    except InputError as error:
        origin = getattr(prompt, "origin", None) or unnamed
        if origin is None or str(error).startswith(f"{origin}: "):
            raise
        raise InputError(f"{origin}: {error}") from None


def listed_prompts(prompts: Any) -> Iterable[Any]:
    is_single = isinstance(prompts, str | Prompt | Mapping | Continuation)
    if is_single or not isinstance(prompts, Iterable):
        raise InputError("This takes several prompts. Put a single one in a list.")
    return prompts


def listed_tokens(tokens: Any) -> list[Any]:
    tokens = plain(tokens)
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        return [] if tokens is None else [tokens]
    listed = [plain(token) for token in tokens]
    for token in listed:
        if not isinstance(token, str | int | Answer):
            raise InputError(f"{token!r} is no token. Give a flat list of token texts or ids.")
    return listed
