"""Two answers that start alike are contrasted at the first token in which they differ."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..context import warn
from ..edits.base import positions_named
from ..errors import InputError
from ..text.answers import Answer
from ..text.positions import common_start, counts_from_the_end
from ..text.prompts import TextSide
from ..text.targets import AnyOf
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


def answers_in(side: Any) -> list[Answer]:
    """A side's answers, if it is one or a set of nothing else."""
    if not isinstance(side, AnyOf):
        return [side] if isinstance(side, Answer) else []
    members = list(map(answers_in, side.tokens))
    return [answer for each in members for answer in each] if all(members) else []


def _shared_start(prompt: Resolved, one: Any, other: Any) -> list[int]:
    sides = [[prompt.answer_ids(each)[1] for each in answers_in(side)] for side in (one, other)]
    if all(sides):
        every = [*sides[0], *sides[1]]
        common = min(common_start(every[0], ids) for ids in every)
        if 0 < common < min(map(len, every)):
            firsts = [{ids[common] for ids in side} for side in sides]
            if not firsts[0] & firsts[1]:
                return every[0][:common]
    left, right = prompt.spell(one), prompt.spell(other)
    overlap = set(left.ids) & set(right.ids)
    if set(left.ids) != set(right.ids) and not (overlap and (left.first_of or right.first_of)):
        return []
    raise InputError(
        f"{_name_of(prompt, one)} and {_name_of(prompt, other)} have no token that tells them "
        "apart. Give two that differ, or compare whole answers with score."
    )


def _name_of(prompt: Resolved, side: Any) -> str:
    if isinstance(side, AnyOf):
        return " or ".join(_name_of(prompt, member) for member in side.tokens)
    return repr(prompt.spell(side).name)


def _rest_of(prompt: Resolved, side: Answer | AnyOf, skipped: int) -> TokenSet:
    rests = [prompt.answer_ids(answer)[1][skipped:] for answer in answers_in(side)]
    wholes = "|".join(prompt.vocabulary.decode(rest) for rest in rests if rest[1:])
    firsts = tuple(dict.fromkeys(rest[0] for rest in rests))
    return replace(prompt.spell(side), ids=firsts, first_of=wholes or None)
