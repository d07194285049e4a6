"""Several tokens that count as one: probabilities add, and the best rank counts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import InputError
from ..support.records import storable
from ..support.selection import list_iterators, listed, plain
from .answers import Answer
from .tokens import Token, Vocabulary


@storable
@dataclass(frozen=True)
class Word:
    """An ``AnyOf`` of a word's spellings that are one token, by letter case and leading space."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A word is text, not {self.text!r}. Give at least one letter.")

    def ids(self, vocabulary: Vocabulary) -> list[int]:
        word = self.text.strip()
        cases = (word, word.lower(), word.capitalize(), word.upper())
        spellings = dict.fromkeys(space + case for case in cases for space in (" ", ""))
        found = (vocabulary.single(spelling) for spelling in spellings)
        return list(
            dict.fromkeys(token for token in found if token is not None and token < vocabulary.size)
        )


@storable
@dataclass(frozen=True)
class AnyOf:
    """Any of these tokens, words or answers.

    Their probabilities add, the best rank counts, and the coefficient is the logsumexp of theirs.
    Direct attribution weighs them by their share at the output, and counts the rest under ``bias``.
    """

    tokens: Iterable[Any]

    def __post_init__(self) -> None:
        given = plain(self.tokens)
        members = (
            ()
            if isinstance(given, str) or not isinstance(given, Iterable)
            else tuple(map(plain, listed(given, "tokens in a set")))
        )
        if not members:
            raise InputError(
                f"A set is a list of one or more tokens, not {self.tokens!r}. Give one."
            )
        object.__setattr__(self, "tokens", members)


Tracked: TypeAlias = Token | Answer | Word | AnyOf


@storable
@dataclass(frozen=True)
class Contrast:
    """A logit difference as a target: the logit of ``token`` minus that of ``against``.

    Where two answers start with the same tokens, those are added to the prompt, and the first
    tokens that differ are contrasted.
    """

    token: Tracked | Sequence[Tracked]
    against: Tracked | Sequence[Tracked]

    def __post_init__(self) -> None:
        list_iterators(self, "token", "against")


TargetLike: TypeAlias = Tracked | Contrast
