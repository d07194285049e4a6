"""The one way from a caller's prompt to an operation, so that none can ignore its options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, warn
from ..support.selection import plain, resolve_indices
from .answers import Answer, needs_space
from .edits import Contrast, Edit, listed_edits
from .places import locate
from .prompts import Continuation, Prompt, TextSide, Tokenized, content_of, is_chat, tokenize
from .token_sets import AnyOf, Word
from .tokens import Vocabulary

# What a ``Prompt`` may override. Its other fields are used when it is tokenized.
OVERRIDES = {
    "positions": "positions",
    "track": "tracked tokens",
    "edits": "edits",
    "source": "a source",
    "target": "a target",
}


@dataclass(frozen=True)
class Spelt:
    """A token or a set, as the caller named it. ``first_of`` is the whole answer, if that has more
    tokens. ``got_space`` is None for what is no answer.
    """

    name: str | int
    ids: tuple[int, ...]
    first_of: str | None = None
    got_space: bool | None = None


@dataclass(frozen=True)
class Resolved:
    """A prompt with the options that hold for it. ``selection`` is ``positions`` as given."""

    prompt: Tokenized
    vocabulary: Vocabulary
    selection: Any
    positions: list[int]
    track: list[Any]
    edits: list[Edit]
    source: Any
    target: list[Any]  # none, one, or the two of a contrast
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

    def spell(self, token: Any, is_whole: bool = False) -> Spelt:
        """``is_whole`` says that the caller will use an answer's other tokens too."""
        if isinstance(token, Word):
            if not (ids := token.ids(self.vocabulary)):
                raise InputError(
                    f"No spelling of {token.text!r} is one token. Follow its first token as an "
                    "Answer (without --any-spelling), or score it whole."
                )
            return Spelt(repr(token), tuple(ids))
        if isinstance(token, AnyOf):
            members = [self.spell(member) for member in token.tokens]
            ids = list(dict.fromkeys(each for member in members for each in member.ids))
            wholes = "|".join(member.first_of for member in members if member.first_of)
            spaces = [member.got_space for member in members if member.got_space is not None]
            return Spelt(repr(token), tuple(ids), wholes or None, any(spaces) if spaces else None)
        if not isinstance(token, Answer):
            return Spelt(plain(token), (self.vocabulary.id_of(token),))
        got_space = not token.as_typed and self.needs_space(token.text)
        text = " " * got_space + token.text
        first, *others = self.vocabulary.continuation(text, after=self.prompt.text)
        if others and not is_whole and self.vocabulary.text(first).isspace():
            warn("The first token of some answers is a bare space, which says little about them.")
        return Spelt(text, (first,), text if others else None, got_space)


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
            positions=resolve_indices(
                locate(selection, tokenized, subject.vocabulary), len(tokenized), "position"
            ),
            track=listed_tokens(taken.get("track")),
            edits=listed_edits(taken.get("edits")),
            source=taken.get("source"),
            target=_sides_of(taken.get("target")),
            generation=generation,
            opens_reply=is_chat(content) and content[-1]["role"] != "assistant",
        )


def _sides_of(target: Any) -> list[Any]:
    if isinstance(target, Contrast):
        return [target.token, target.against]
    return [] if target is None else [target]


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
        if not isinstance(token, str | int | Answer | Word | AnyOf):
            raise InputError(f"{token!r} is no token. Give a flat list of token texts or ids.")
    return listed
