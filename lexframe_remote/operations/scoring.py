"""The log-probability of a whole answer, each token read after the true ones before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..edits.base import Edit
from ..errors import InputError
from ..methods import Anchors, Order
from ..resolving.contrasts import answers_in
from ..resolving.prompts import Resolved, TokenSet, resolve
from ..results.score import Score
from ..support.selection import Indices, plain
from ..text.answers import Answer
from ..text.prompts import Prompt, PromptLike, content_of
from ..text.targets import TargetLike, Tracked
from .batching import Item, rows_by_item
from .plan import Facts, Outcome
from .reading import ReadOptions, ReadsLayers, ToRead, joined_outputs, joined_readings
from .spelling import SpellingCheck, spelling_checks

if TYPE_CHECKING:
    from ..engine.programs.reading import Readings


@dataclass(frozen=True)
class ScoreOptions:
    """The log-probability of a whole answer at each layer. Gives a ``Score``.

    Args:
        answer: Text or tokens, by default the prompt's target. A ``Contrast`` gives the difference
            of two. With None for a prompt they are whole texts, as in minimal pairs.
    """

    answer: TargetLike | Sequence[Tracked] | None = None
    _: KW_ONLY
    order: Order = None
    method: str | None = None
    layers: Indices | None = None
    edits: Sequence[Edit] = ()
    carrier: PromptLike | None = None
    anchors: Anchors = None
    through_edits: bool = False


class ScoreAnswer(ReadsLayers[ScoreOptions, PromptLike | None, Score]):
    kind, title = "score", "Scoring"

    def check_options(self, options: ScoreOptions) -> None:
        shared = {name: value for name, value in vars(options).items() if name != "answer"}
        self.choose(ReadOptions(top_k=1, **shared))

    @staticmethod
    def assemble(outcome: Outcome[Readings]) -> list[Score]:
        return _scores(outcome)

    def check(self, prompt: PromptLike | None) -> ToRead:
        is_sentence = content_of(prompt) is None
        if prompt is None or is_sentence:
            start = [self._start_of_text()]
            prompt = replace(prompt, text=start) if isinstance(prompt, Prompt) else start
        resolved = resolve(
            prompt, self.backend, target=self.options.answer, edits=self.options.edits
        )
        resolved = replace(resolved, opens_reply=True) if is_sentence else resolved
        if not resolved.target:
            raise InputError("A score is of an answer. Give one, or a prompt with a target.")
        answers = [_tokens_of(resolved, side) for side in resolved.target]
        following = [[list(token.ids) for token in tokens] for tokens in answers]
        if following[1:] == following[:1]:
            raise InputError("Both answers of the contrast are the same. Give two that differ.")
        # The same edits act on both, so they may reach as far as the longer.
        edited = self.prepared(resolved, max(map(len, answers)))
        items = []
        for tokens in answers:
            whole = self.backend.tokenize(resolved.ids + [token.ids[0] for token in tokens])
            positions = list(range(len(resolved.prompt) - 1, len(whole) - 1))
            items.append(Item(whole, positions, edited.edits, edited.generated_from))
        every_token = [token for tokens in answers for token in tokens]
        numbers = len(self.layers) * len(every_token)
        return ToRead(resolved, every_token, numbers, items, following, [])

    def facts_of(self, entry: ToRead) -> Facts:
        return {
            **self.facts_of_item(entry.items[0]),
            "prompt": entry.resolved.prompt,
            "sets": entry.following[0],
            "against": entry.following[1] if entry.following[1:] else None,
        }

    def spelling_of(self, entries: list[ToRead]) -> list[SpellingCheck]:
        return spelling_checks(
            (e.resolved, len(e.resolved.prompt) - 1, _first_texts(e))
            for e in entries
            if not e.resolved.opens_reply or len(e.resolved.prompt) > 1
        )

    def _start_of_text(self) -> int:
        """What a whole sentence follows, as in the usual harnesses for minimal pairs."""
        tokenizer = self.backend.vocabulary.tokenizer
        for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
            if token is not None:
                return int(token)
        raise InputError("This tokenizer has no token that starts a text. Give a prompt.")


def _scores(outcome: Outcome[Readings]) -> list[Score]:
    ((method, arrays),) = joined_readings(outcome).items()
    output, rows_of_items = joined_outputs(outcome), iter(rows_by_item(outcome.facts["owners"]))

    def names(sets: list[list[int]]) -> np.ndarray:
        return np.array([outcome.vocabulary.name_of(members) for members in sets], object)

    def are_on_top(tops: np.ndarray, sets: list[list[int]]) -> bool:
        return all(top in members for top, members in zip(tops, sets, strict=True))

    scores = []
    for entry in outcome.facts["prompts"]:
        sets, against = entry["sets"], entry.get("against")
        rows = next(rows_of_items)
        against_rows = next(rows_of_items) if against else []

        def difference(
            by_row: np.ndarray, rows: list[int] = rows, others: list[int] = against_rows
        ) -> np.ndarray:
            return by_row[..., rows].sum(-1) - by_row[..., others].sum(-1)

        correct = None
        if "unedited_top" in output and against:
            correct = bool(difference(output["unedited_log_next"]) > 0)
        elif "unedited_top" in output:
            correct = are_on_top(output["unedited_top"][rows], sets)
        scores.append(
            Score(
                info=outcome.info(entry, method),
                prompt=entry["prompt"],
                ids=np.array([members[0] for members in sets]),
                tokens=names(sets),
                layers=outcome.facts["layers"],
                log_probability=difference(arrays["log_next"]),
                token_log_probability=arrays["log_next"][:, rows],
                output_log_probability=float(difference(output["log_next"])),
                is_greedy=are_on_top(output["greedy"][rows], sets),
                against_tokens=names(against) if against else None,
                against_token_log_probability=arrays["log_next"][:, against_rows]
                if against
                else None,
                correct=correct,
            )
        )
    return scores


def _tokens_of(prompt: Resolved, answer: Tracked | Sequence[Tracked]) -> list[TokenSet]:
    if len(alone := answers_in(answer)) == 1:  # a set of one
        answer = alone[0]
    if not isinstance(answer := plain(answer), str | Answer):
        listed = answer if isinstance(answer, list | tuple) and answer else [answer]
        tokens = list(map(prompt.spell, listed))
        if longer := next((token.first_of for token in tokens if token.first_of), None):
            raise InputError(
                f"{longer!r} has several tokens, so no set or list can hold it. Score it alone."
            )
        return tokens
    whole = answer if isinstance(answer, Answer) else Answer(answer, as_typed=True)
    _, (first, *others), got_space = prompt.answer_ids(whole)
    return [TokenSet(first, (first,), got_space=got_space), *map(prompt.spell, others)]


def _first_texts(entry: ToRead) -> list[str]:
    """The first token of an answer that was given as exact text."""
    is_exact = isinstance(entry.resolved.target[0], str)
    return [entry.resolved.vocabulary.text(entry.tokens[0].ids[0])] if is_exact else []
