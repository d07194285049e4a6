"""The one way from a caller's prompt to an operation, so that none can ignore its options."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..context import warn
from ..edits.base import Edit, lacks_source, listed_edits, with_source
from ..errors import InputError
from ..support.selection import listed, plain, resolve_indices
from ..text.answers import Answer, needs_space, trimmed
from ..text.positions import Positions, locate, names_of
from ..text.prompts import (
    Continuation,
    Prompt,
    PromptLike,
    TextSide,
    Tokenized,
    content_of,
    extended,
    is_chat,
    tokenize,
)
from ..text.targets import AnyOf, Contrast, Word
from ..text.tokens import Vocabulary

Given = TypeVar("Given")

# Each is ranked among all tokens, at every state.
MOST_TRACKED = 10_000
# What a ``Prompt`` may override. Its other fields are used when it is tokenized.
OVERRIDES = {
    "positions": "positions",
    "track": "tracked tokens",
    "edits": "edits",
    "source": "a source",
    "target": "a target",
}


@dataclass(frozen=True)
class TokenSet:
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
    selection: Positions
    positions: list[int]
    track: list[Any]
    edits: list[Edit]
    source: Any
    target: list[Any]  # none, one, or the two of a contrast
    generation: Continuation | None
    opens_reply: bool
    contrasts: list[int]  # where in ``target + track`` each contrast's two sides begin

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

    def targets(self) -> list[TokenSet]:
        return list(map(self.spell, self.target))

    def position_names(self) -> list[int | str | None]:
        return names_of(self.selection, self.prompt, self.vocabulary)

    def needs_space(self, word: str) -> bool:
        """Whether running text would have a space between the prompt and the word."""
        is_at_start = self.opens_reply or self.vocabulary.is_control(self.prompt.ids[-1])
        return not is_at_start and needs_space(self.prompt.text, word)

    def with_appended(self, ids: list[int], backend: TextSide) -> Resolved:
        """As if the caller had typed these tokens too."""
        if not ids:
            return self
        prompt = extended(self.prompt, ids, backend)
        located = locate(self.selection, prompt, self.vocabulary)
        positions = resolve_indices(located, len(prompt), "position")
        return replace(self, prompt=prompt, positions=positions, opens_reply=False)

    def answer_ids(self, answer: Answer) -> tuple[str, list[int], bool]:
        """An answer's text as it follows the prompt, its tokens, and whether it got a space."""
        text = answer.text if answer.as_typed else trimmed(answer.text)
        if not text:
            raise InputError("An answer is blank. Fill it in, or take it as typed.")
        got_space = not answer.as_typed and self.needs_space(text)
        text = f" {text}" if got_space else text
        return text, self.vocabulary.continuation(text, after=self.prompt.text), got_space

    def spell(self, token: Any) -> TokenSet:
        """An answer stands for its first token."""
        if isinstance(token, TokenSet):
            return token
        if isinstance(token, Word):
            if not (ids := token.ids(self.vocabulary)):
                raise InputError(
                    f"No spelling of {token.text!r} is one token. Follow its first token as an "
                    "Answer (without --any-spelling), or score it whole."
                )
            return TokenSet(repr(token), tuple(ids))
        if isinstance(token, AnyOf):
            members = [self.spell(member) for member in token.tokens]
            ids = list(dict.fromkeys(each for member in members for each in member.ids))
            wholes = "|".join(member.first_of for member in members if member.first_of)
            spaces = [member.got_space for member in members if member.got_space is not None]
            return TokenSet(
                repr(token), tuple(ids), wholes or None, any(spaces) if spaces else None
            )
        if not isinstance(token, Answer):
            return TokenSet(plain(token), (self.vocabulary.id_of(token),))
        text, (first, *others), got_space = self.answer_ids(token)
        if others and self.vocabulary.text(first).isspace():
            warn("The first token of some answers is a bare space, which says little about them.")
        return TokenSet(text, (first,), text if others else None, got_space)


def resolve(
    prompt: PromptLike, backend: TextSide, *, is_text: bool = False, **taken: Any
) -> Resolved:
    """``taken`` holds the call's value of each option that the operation can honour.

    ``is_text`` marks a corpus, whose next token nobody reads.
    """
    with naming_origin(prompt):
        tokenized, content = tokenize(prompt, backend), content_of(prompt)
        generation = content if isinstance(content, Continuation) else None
        own_edits = prompt.edits if isinstance(prompt, Prompt) else None
        edits = listed_edits(taken.get("edits") if own_edits is None else own_edits)
        if any(map(lacks_source, edits)):
            taken.setdefault("source", None)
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
        selection = list(selection) if isinstance(selection, Iterator) else selection
        sides, contrasts = _sides_of(taken.get("target"), taken.get("track"))
        return Resolved(
            prompt=tokenized,
            vocabulary=backend.vocabulary,
            selection=selection,
            positions=resolve_indices(
                locate(selection, tokenized, backend.vocabulary), len(tokenized), "position"
            ),
            track=sides[1],
            edits=with_source(edits, taken.get("source")),
            source=taken.get("source"),
            target=sides[0],
            contrasts=contrasts,
            generation=generation,
            opens_reply=is_chat(content) and content[-1]["role"] != "assistant",
        )


def _sides_of(target: Any, track: Any) -> tuple[tuple[list[Any], list[Any]], list[int]]:
    """The target's tokens and the tracked ones, with each contrast as its two sides."""
    targets = [] if target is None else [target]
    sides: list[Any] = []
    contrasts = []
    for token in targets + listed_tokens(track, allows_contrasts=True):
        if isinstance(token, Contrast):
            contrasts.append(len(sides))
        sides += [token.token, token.against] if isinstance(token, Contrast) else [token]
    of_target = 2 if isinstance(target, Contrast) else len(targets)
    return (sides[:of_target], sides[of_target:]), contrasts


def resolve_source(
    source: Any, backend: TextSide, chosen: Any, appended: Sequence[int] = (), **taken: Any
) -> tuple[Resolved, Any]:
    """A source prompt, and the positions chosen in it, by itself or by the call, or None."""
    resolved = resolve(source, backend, positions=-1, **taken).with_appended(
        list(appended), backend
    )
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


def listed_prompts(prompts: Iterable[Given]) -> Iterable[Given]:
    is_single = isinstance(prompts, str | Prompt | Mapping | Continuation)
    if is_single or not isinstance(prompts, Iterable):
        raise InputError("This takes several prompts. Put a single one in a list.")
    return prompts


def listed_tokens(tokens: Any, allows_contrasts: bool = False) -> list[Any]:
    tokens = plain(tokens)
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        return [] if tokens is None else [tokens]
    found = [plain(token) for token in listed(tokens, "tokens to follow", MOST_TRACKED)]
    for token in found:
        is_contrast = allows_contrasts and isinstance(token, Contrast)
        if not is_contrast and not isinstance(token, str | int | Answer | Word | AnyOf):
            raise InputError(f"{token!r} is no token. Give a flat list of token texts or ids.")
    return found
