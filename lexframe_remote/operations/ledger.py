"""The steps of an answer, by layer and by the position that attention read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Task
from ..engine.programs.ledger import MIDPOINTS, ledger
from ..errors import warn
from ..fitting.supply import Fitted
from ..results.ledger import Ledger
from ..text.resolving import resolve
from .batching import by_length
from .many import Entry, Many
from .plan import Outcome, Plan
from .spelling import doubts_about
from .targets import absent_heads, target_of

# Of the largest step, or in nats: a split that misses its step by more gets a warning.
LARGE_ERROR = 0.1


class Bookkeeper(Many[Entry]):
    kind = "ledger_many"

    def __init__(
        self, fitted: Fitted, *, target: Any = None, position: Any = -1, heads: bool = False
    ) -> None:
        super().__init__(fitted)
        self.taken, self.heads = {"positions": position, "target": target}, bool(heads)

    def entry(self, prompt: Any) -> Entry:
        resolved = resolve(prompt, self.subject, **self.taken)
        columns = (resolved.position + 1) * (1 + self.heads * self.subject.architecture["heads"])
        return Entry(
            resolved, list(map(resolved.spell, resolved.target)), self.subject.depth * columns
        )

    def plan(self, kind: str, entries: list[Entry]) -> Plan[Any]:
        subject, layers = self.subject, list(range(1, self.subject.depth + 1))
        sequences = [entry.resolved.ids[: entry.resolved.position + 1] for entry in entries]
        # The states, writes and what was read, and the midpoints' way up from every layer.
        costs = [5 * len(ids) + len(MIDPOINTS) * subject.depth // 2 for ids in sequences]
        batches, tasks = by_length(sequences, costs, subject), []
        for batch in batches:
            arguments = {
                "sequences": [sequences[index] for index in batch],
                "targets": [entries[index].sets() for index in batch],
                "heads": self.heads,
            }
            tasks.append(Task(ledger, arguments, len(batch) * costs[batch[-1]]))
        context = {
            "batches": batches,
            "prompts": [
                each.context()
                | {"prompt": each.resolved.prompt, "position": each.resolved.position}
                for each in entries
            ],
            "method": "order0",
            "absent_heads": absent_heads(subject, layers) if self.heads else None,
        }
        doubts = doubts_about((e.resolved, e.resolved.position, e.resolved.target) for e in entries)
        needs: Any = ["heads"] * self.heads
        return Plan(kind, tasks, context, ["order0"], [0], needs, doubts)


def assemble_ledgers(outcome: Outcome) -> list[Ledger]:
    context, found = outcome.context, {}
    for batch, answer in zip(context["batches"], outcome.results, strict=True):
        ends = np.cumsum([context["prompts"][index]["position"] + 1 for index in batch])
        by_prompt = np.split(outcome.numbers(answer["sources"]), ends[:-1], axis=-1)
        for row, (index, sources) in enumerate(zip(batch, by_prompt, strict=True)):
            found[index] = _ledger(outcome, context["prompts"][index], answer, row, sources)
    ledgers = [found[index] for index in range(len(found))]
    if not outcome.results[0]["has_slopes"]:
        warn(
            "The steps are unsplit: here the model's own layers give no gradients, and differences "
            "are too coarse in this precision. For sources, run it on your own machine."
        )
    if any((book.error > LARGE_ERROR * max(1, np.abs(book.steps).max())).any() for book in ledgers):
        warn("Some layer's sources miss its step by over a tenth. Check the ledger's error.")
    return ledgers


def _ledger(
    outcome: Outcome, entry: dict[str, Any], answer: dict[str, Any], row: int, by_head: np.ndarray
) -> Ledger:
    log_probability = outcome.numbers(answer["log_probability"][:, row])
    steps, layers = np.diff(log_probability), np.arange(1, len(log_probability))
    unsplit = np.array([layer in answer["unsplit"][row] for layer in layers])
    by_head = np.where(unsplit[:, None, None], np.nan, by_head)
    sinks = np.where(unsplit, np.nan, outcome.numbers(answer["sinks"][:, row]))
    absent = outcome.context["absent_heads"]
    return Ledger(
        info=outcome.info(),
        prompt=entry["prompt"],
        position=entry["position"],
        target=target_of(outcome, answer["targets"][row], entry["first_of"]),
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
    )
