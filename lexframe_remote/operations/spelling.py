"""Warn where a token is used as typed, though the model expects it with another space."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from ..context import warn
from ..resolving.prompts import Resolved
from ..text.targets import Tracked
from ..text.tokens import Vocabulary

FAR_LIKELIER = 20
# Each costs a forward pass, and a few are enough to show the habit.
MOST_PROMPTS_ASKED = 8


class SpellingCheck(TypedDict):
    """The arguments of ``spelling_odds``: a text, and each typed token with its twin."""

    ids: list[int]
    pairs: list[list[int]]


def spelling_checks(
    uses: Iterable[tuple[Resolved, int, Sequence[Tracked | None]]],
) -> list[SpellingCheck]:
    """For tokens that are used at a position of a prompt."""
    checks: list[SpellingCheck] = []
    for prompt, position, used in uses:
        tokens = [token for token in used if isinstance(token, str)]
        pairs = [
            [prompt.vocabulary.id_of(token), twin]
            for token in tokens
            if (twin := _twin(token, prompt, position)) is not None
        ]
        named = {typed for typed, _ in pairs} | {
            prompt.vocabulary.single(token) for token in tokens
        }
        if pairs := [pair for pair in pairs if pair[1] not in named]:
            checks.append({"ids": prompt.ids[: position + 1], "pairs": pairs})
        if len(checks) == MOST_PROMPTS_ASKED:
            break
    return checks


def without_spelling(
    answers: list[Any], checks: list[SpellingCheck], vocabulary: Vocabulary
) -> list[Any]:
    """Warn of what the checks found. Their answers come after the operation's own."""
    count = len(answers) - len(checks)
    found = {
        f"{vocabulary.text(other)!r} than {vocabulary.text(typed)!r}": None
        for check, answer in zip(checks, answers[count:], strict=True)
        for (typed, other), log_odds in zip(check["pairs"], answer["log_odds"], strict=True)
        if log_odds > math.log(FAR_LIKELIER)
    }
    if found:
        warn(
            f"Tokens are read as typed, but the model is over {FAR_LIKELIER} times likelier to say "
            f"{', and '.join(found)}. Check the leading space."
        )
    return answers[:count]


def _twin(token: str, prompt: Resolved, position: int) -> int | None:
    if not token.removeprefix(" ")[:1].isalnum():
        return None
    if not token.startswith(" "):
        return prompt.vocabulary.single(f" {token}")
    is_usual = position < len(prompt.prompt) - 1 or prompt.needs_space(token[1:])
    return None if is_usual else prompt.vocabulary.single(token[1:])
