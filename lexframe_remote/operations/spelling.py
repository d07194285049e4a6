"""Warn where a token is used as typed, though the model expects it with another space."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ..errors import warn
from ..text.resolving import Resolved
from ..text.tokens import Vocabulary

FAR_LIKELIER = 20
# Each costs a forward pass, and a few are enough to show the habit.
MOST_PROMPTS_ASKED = 8

Doubt = dict[str, Any]


def doubts_about(uses: Iterable[tuple[Resolved, int, Iterable[Any]]]) -> list[Doubt]:
    """The arguments of ``spelling_odds``, for tokens that are used at a position of a prompt."""
    doubts: list[Doubt] = []
    for prompt, position, tokens in uses:
        pairs = [
            [prompt.vocabulary.id_of(token), twin]
            for token in tokens
            if (twin := _twin(token, prompt, position)) is not None
        ]
        named = {typed for typed, _ in pairs} | {
            prompt.vocabulary.single(token) for token in tokens if isinstance(token, str)
        }
        if pairs := [pair for pair in pairs if pair[1] not in named]:
            doubts.append({"ids": prompt.ids[: position + 1], "pairs": pairs})
        if len(doubts) == MOST_PROMPTS_ASKED:
            break
    return doubts


def warn_of_likelier_twins(
    doubts: list[Doubt], results: list[dict[str, Any]], vocabulary: Vocabulary
) -> None:
    found = {
        f"{vocabulary.text(other)!r} than {vocabulary.text(typed)!r}": None
        for doubt, result in zip(doubts, results, strict=True)
        for (typed, other), log_odds in zip(doubt["pairs"], result["log_odds"], strict=True)
        if log_odds > math.log(FAR_LIKELIER)
    }
    if found:
        warn(
            f"Tokens are read as typed, but the model is over {FAR_LIKELIER} times likelier to say "
            f"{', and '.join(found)}. Check the leading space."
        )


def _twin(token: Any, prompt: Resolved, position: int) -> int | None:
    if not isinstance(token, str) or not token.removeprefix(" ")[:1].isalnum():
        return None
    if not token.startswith(" "):
        return prompt.vocabulary.single(f" {token}")
    is_usual = position < len(prompt.prompt) - 1 or prompt.needs_space(token[1:])
    return None if is_usual else prompt.vocabulary.single(token[1:])
