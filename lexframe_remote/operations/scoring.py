"""The log-probability of a whole answer, each token read after the true ones before it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..fitting.supply import Fitted
from ..results.score import Score
from ..support.methods import resolve_method
from ..support.selection import plain
from ..text.answers import Answer
from ..text.resolving import Resolved, Spelt, resolve
from .batching import Item, prepare, rows_by_item
from .plan import Outcome
from .reading import ReadEntry, Reader, joined_readings
from .spelling import doubts_about


class Scorer(Reader):
    def __init__(
        self,
        fitted: Fitted,
        *,
        answer: Any = None,
        order: Any = None,
        method: str | None = None,
        layers: Any = None,
        edits: Any = (),
        **settings: Any,
    ) -> None:
        super().__init__(
            fitted,
            methods=[resolve_method(method, order)],
            kind="score_many",
            layers=layers,
            top_k=1,
            edits=edits,
            **settings,
        )
        self.answer = answer

    def entry(self, prompt: Any) -> ReadEntry:
        resolved = resolve(prompt, self.subject, target=self.answer, edits=self.edits)
        if len(resolved.target) != 1:
            raise InputError(
                "A score is of one answer. Give it as the answer, or as a prompt's target."
            )
        tokens = _tokens_of(resolved, resolved.target[0])
        whole = self.subject.tokenize(resolved.ids + [token.ids[0] for token in tokens])
        positions = list(range(len(resolved.prompt) - 1, len(whole) - 1))
        before = prepare(resolved, self.subject, reach=len(whole))
        item = Item(whole, positions, before.edits, before.generated_from)
        watched = [[list(token.ids)] for token in tokens]
        return ReadEntry(resolved, tokens, len(self.layers) * len(tokens), item, watched)

    def context_of(self, entry: ReadEntry) -> dict[str, Any]:
        sets = [list(token.ids) for token in entry.tokens]
        return {
            "prompt": entry.resolved.prompt,
            "edits": entry.item.edits.descriptions,
            "sets": sets,
        }

    def doubts(self, entries: list[ReadEntry]) -> list[dict[str, Any]]:
        return doubts_about(
            (e.resolved, len(e.resolved.prompt) - 1, _first_texts(e)) for e in entries
        )


def assemble_scores(outcome: Outcome) -> list[Score]:
    ((method, arrays),) = joined_readings(outcome).items()
    output = {
        name: torch.cat([answer["output"][name] for answer in outcome.results]).numpy()
        for name in ("ids", "log_next")
    }
    scores = []
    for entry, rows in zip(
        outcome.context["prompts"], rows_by_item(outcome.context["owners"]), strict=True
    ):
        by_token = arrays["log_next"][:, rows]
        scores.append(
            Score(
                info=outcome.info(method, edits=entry["edits"]),
                prompt=entry["prompt"],
                ids=np.array([members[0] for members in entry["sets"]]),
                tokens=np.array(
                    [outcome.vocabulary.name_of(each) for each in entry["sets"]], object
                ),
                layers=outcome.context["layers"],
                log_probability=by_token.sum(1),
                token_log_probability=by_token,
                output_log_probability=float(output["log_next"][rows].sum()),
                is_greedy=all(
                    top in members
                    for top, members in zip(output["ids"][rows, 0], entry["sets"], strict=True)
                ),
            )
        )
    return scores


def _tokens_of(prompt: Resolved, answer: Any) -> list[Spelt]:
    if not isinstance(answer := plain(answer), str | Answer):
        listed = answer if isinstance(answer, list | tuple) and answer else [answer]
        tokens = list(map(prompt.spell, listed))
        if longer := next((token.first_of for token in tokens if token.first_of), None):
            raise InputError(
                f"{longer!r} has several tokens, so no set or list can hold it. Score it alone."
            )
        return tokens
    spelt = prompt.spell(
        answer if isinstance(answer, Answer) else Answer(answer, as_typed=True), is_whole=True
    )
    first, *others = prompt.vocabulary.continuation(str(spelt.name), after=prompt.prompt.text)
    return [Spelt(first, (first,), got_space=spelt.got_space), *map(prompt.spell, others)]


def _first_texts(entry: ReadEntry) -> list[str]:
    """The first token of an answer that was given as exact text."""
    is_exact = isinstance(entry.resolved.target[0], str)
    return [entry.resolved.vocabulary.text(entry.tokens[0].ids[0])] * is_exact
