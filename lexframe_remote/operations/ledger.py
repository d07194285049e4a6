"""The steps of an answer, by layer and by the position that attention read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import task
from ..context import warn
from ..edits.base import Edit
from ..engine.programs.ledger import MIDPOINTS, ledger
from ..fitting.settings import resolve_settings
from ..resolving.contrasts import at_first_difference
from ..resolving.edits import sent_edits
from ..resolving.prompts import resolve
from ..results.ledger import Ledger
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.targets import TargetLike
from .batching import by_length
from .operation import Operation
from .plan import Facts, Outcome, Plan, numbers
from .studied import NO_EDITS, Studied, needs_of_edits, require_no_function, studied_edits
from .targets import absent_heads, spelling_of_targets, target_of, verdict_of

if TYPE_CHECKING:
    from ..engine.programs.ledger import Book

# Of the largest step, or in nats: a split that misses its step by more gets a warning.
LARGE_ERROR = 0.1


@dataclass(frozen=True, kw_only=True)
class LedgerOptions:
    """Which layers raised a target's order-0 log-probability, and from where. Gives a ``Ledger``.

    A layer is left unsplit if an edit sets one head's write there, or ablates sources unseen by its
    MLP.

    Args:
        heads: Also split by head.
    """

    target: TargetLike | None = None
    position: int | At = -1
    heads: bool = False
    edits: Sequence[Edit] = ()


class MakeLedger(Operation[LedgerOptions, PromptLike, Studied, "Book", Ledger]):
    kind, title = "ledger", "Tracing"

    def check(self, given: PromptLike) -> Studied:
        options, backend = self.options, self.backend
        resolved = resolve(
            given, backend, positions=options.position, target=options.target, edits=options.edits
        )
        resolved = at_first_difference(resolved, backend)
        parts = 1 + (backend.architecture["heads"] if options.heads else 0)
        count = backend.depth * parts * (resolved.position + 1)
        edits = studied_edits(resolved, backend, self.sources)
        require_no_function(edits, "a ledger", "use read or sweep")
        return Studied(resolved, resolved.targets(), count, edits, NO_EDITS)

    def plan(self, entries: list[Studied]) -> Plan[Book]:
        backend, heads = self.backend, bool(self.options.heads)
        sequences = [entry.resolved.ids[: entry.resolved.position + 1] for entry in entries]
        # The states, writes and what was read, and the midpoints' way up from every layer.
        costs = [5 * len(ids) + len(MIDPOINTS) * backend.depth // 2 for ids in sequences]
        batches = by_length(sequences, costs, backend)
        tasks = [
            task(
                ledger,
                sequences=[sequences[index] for index in batch],
                sets=[entries[index].sets() for index in batch],
                heads=heads,
                edits=sent_edits(entries[index].edits for index in batch),
            ).sized(len(batch) * costs[batch[-1]])
            for batch in batches
        ]
        layers = list(range(1, backend.depth + 1))
        facts = {
            "batches": batches,
            "prompts": [
                each.facts() | {"prompt": each.resolved.prompt, "position": each.resolved.position}
                for each in entries
            ],
            "method": "order0",
            "absent_heads": absent_heads(backend, layers) if heads else None,
        }
        settings = resolve_settings(backend, ["order0"])
        needs = needs_of_edits(entries)
        if heads:
            needs.append("heads")
        return Plan(tasks, facts, settings, [0], needs, spelling_of_targets(entries))

    @staticmethod
    def assemble(outcome: Outcome[Book]) -> list[Ledger]:
        sources: dict[int, np.ndarray] = {}
        for batch, answer in zip(outcome.facts["batches"], outcome.answers, strict=True):
            ends = np.cumsum([outcome.facts["prompts"][index]["position"] + 1 for index in batch])
            by_prompt = np.split(numbers(answer["sources"]), ends[:-1], axis=-1)
            sources |= dict(zip(batch, by_prompt, strict=True))
        ledgers = [
            _ledger(outcome, *each, sources[i]) for i, each in enumerate(outcome.by_prompt())
        ]
        _warn_of_poor_splits(ledgers, outcome.answers[0]["has_slopes"])
        return ledgers


def _warn_of_poor_splits(ledgers: list[Ledger], has_slopes: bool) -> None:
    if not has_slopes:
        warn(
            "The steps are unsplit: here the model has no true backward pass, and differences are "
            "too coarse. For sources, load it in float32, or on a server use a trusted key."
        )
    if any((book.error > LARGE_ERROR * max(1, np.abs(book.steps).max())).any() for book in ledgers):
        warn("Some layer's sources miss its step by over a tenth. Check the ledger's error.")


def _ledger(
    outcome: Outcome[Book], entry: Facts, answer: Book, row: int, by_head: np.ndarray
) -> Ledger:
    log_probability = numbers(answer["log_probability"][:, row])
    steps, layers = np.diff(log_probability), np.arange(1, len(log_probability))
    unsplit = np.array([layer in answer["unsplit"][row] for layer in layers])
    by_head = np.where(unsplit[:, None, None], np.nan, by_head)
    sinks = np.where(unsplit, np.nan, numbers(answer["sinks"][:, row]))
    absent = outcome.facts["absent_heads"]
    return Ledger(
        info=outcome.info(entry, derivatives=answer["derivatives"]),
        prompt=entry["prompt"],
        position=entry["position"],
        target=target_of(outcome.vocabulary, answer["targets"][row], entry["first_of"]),
        base=float(log_probability[-1]),
        layers=layers,
        log_probability=log_probability,
        steps=steps,
        sources=by_head.sum(1),
        head_sources=None if absent is None else np.where(absent[..., None], np.nan, by_head),
        sinks=sinks,
        error=np.abs(by_head.sum((1, 2)) + sinks - steps),
        unsplit=unsplit,
        top_id=answer["top"][row],
        correct=verdict_of(answer, row),
    )
