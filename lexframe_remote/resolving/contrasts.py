"""Two answers that start alike are contrasted at the first token in which they differ."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..context import warn
from ..edits import positions_named
from ..errors import InputError
from ..text.answers import Answer
from ..text.positions import common_start, counts_from_the_end
from ..text.prompts import TextSide
from .prompts import Resolved, TokenSet


def at_first_difference(
    prompt: Resolved, backend: TextSide, reads_at_end: bool = False
) -> Resolved:
    """The prompt goes on with the tokens that the answers share.

    ``reads_at_end`` says that the target is read at the last position, whichever are selected.
    """
    sides = prompt.target + prompt.track
    starts = [_shared_start(prompt, *sides[first : first + 2]) for first in prompt.contrasts]
    if not any(starts):
        return prompt
    shared = max(starts, key=len)
    cause = f"Both answers start with {prompt.vocabulary.decode(shared)!r}"
    if any(start != shared for start in starts):
        raise InputError(f"{cause}, and those of another contrast do not. Read each on its own.")
    longer = prompt.with_appended(shared, backend)
    placed = [prompt.selection, *(each for edit in prompt.edits for each in positions_named(edit))]
    if any(map(counts_from_the_end, placed)):
        raise InputError(
            f"{cause}, which would move the positions that count from the end. Name them by their "
            "text, or count from the start."
        )
    if not reads_at_end and max(longer.positions) != len(longer.prompt) - 1:
        raise InputError(
            f"{cause}, so they differ only past the prompt's end. Work at -1, or use score."
        )
    warn(
        "Where both answers of a contrast start with the same tokens, those are added to the "
        "prompt, and the answers are contrasted at the first token that differs."
    )
    for first in prompt.contrasts:
        sides[first : first + 2] = [
            _rest_of(prompt, side, len(shared)) for side in sides[first : first + 2]
        ]
    return replace(longer, target=sides[: len(prompt.target)], track=sides[len(prompt.target) :])


def _shared_start(prompt: Resolved, one: Any, other: Any) -> list[int]:
    if isinstance(one, Answer) and isinstance(other, Answer):
        (first, ours, _), (second, theirs, _) = prompt.answer_ids(one), prompt.answer_ids(other)
        if (common := common_start(ours, theirs)) < min(len(ours), len(theirs)):
            return ours[:common]
        names: tuple[str | int, ...] = (first, second)
    else:
        left, right = prompt.spell(one), prompt.spell(other)
        overlap = set(left.ids) & set(right.ids)
        if set(left.ids) != set(right.ids) and not (overlap and (left.first_of or right.first_of)):
            return []
        names = (left.name, right.name)
    raise InputError(
        f"{names[0]!r} and {names[1]!r} have no token that tells them apart. Give two that differ, "
        "or compare whole answers with score."
    )


def _rest_of(prompt: Resolved, answer: Answer, skipped: int) -> TokenSet:
    text, ids, got_space = prompt.answer_ids(answer)
    rest = ids[skipped:]
    return TokenSet(
        text, (rest[0],), prompt.vocabulary.decode(rest) if rest[1:] else None, got_space
    )
