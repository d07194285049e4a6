"""The effect of each write on a target."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Task
from ..engine.programs.attribution import attribute
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..fitting.supply import Fitted
from ..results.interventions import Attribution
from ..support.methods import require_transport, resolve_method
from ..support.selection import WRITE_PARTS
from ..text import places
from ..text.resolving import resolve, resolve_source
from .batching import by_length
from .editing import needs_for
from .many import Many
from .plan import Outcome, Plan
from .spelling import doubts_about
from .targets import Pair, absent_heads, as_one_batch, target_of


class Attributor(Many[Pair]):
    kind = "attribute_many"

    def __init__(
        self,
        fitted: Fitted,
        *,
        target: Any = None,
        order: Any = None,
        method: str | None = None,
        position: Any = -1,
        linear: bool = False,
        heads: bool = False,
        source: Any = None,
        source_position: Any = None,
        anchors: Any = None,
    ) -> None:
        super().__init__(fitted)
        self.method = require_transport(
            resolve_method(method, order, attributes=True), "attribution"
        )
        self.settings = resolve_settings(self.subject, [self.method], anchors=anchors)
        self.linear, self.heads = bool(linear), bool(heads)
        self.taken = {"positions": position, "target": target, "source": source}
        self.source_position = source_position
        self.parts = len(WRITE_PARTS) + self.heads * self.subject.architecture["heads"]

    def entry(self, prompt: Any) -> Pair:
        resolved = resolve(prompt, self.subject, **self.taken)
        tokens, numbers = (
            list(map(resolved.spell, resolved.target)),
            self.subject.depth * self.parts,
        )
        here = [resolved.position]
        if resolved.source is None:
            if self.source_position is not None:
                raise InputError("A source position needs a source prompt. Give source= too.")
            return Pair(resolved, tokens, numbers, None, here, None)
        source, chosen = resolve_source(resolved.source, self.subject, self.source_position)
        there, how = places.pair(
            resolved.prompt, resolved.selection, source.prompt, chosen, self.subject.vocabulary
        )
        return Pair(resolved, tokens, numbers, source, there, how)

    def plan(self, kind: str, entries: list[Pair]) -> Plan[Any]:
        subject, layers = self.subject, list(range(1, self.subject.depth + 1))
        sequences = [entry.resolved.ids[: entry.resolved.position + 1] for entry in entries]
        sources: list[Any] = [
            entry.source and entry.source.ids[: entry.source_positions[0] + 1] for entry in entries
        ]
        # It keeps the states, two writes and the heads, and three arrays of moved states.
        costs = [
            4 * max(len(ids), len(other or ())) + 3 * self.parts
            for ids, other in zip(sequences, sources, strict=True)
        ]
        is_linear = self.linear and self.method != "direct"
        kinds = [index if is_linear else other is None for index, other in enumerate(sources)]
        batches, tasks = by_length(sequences, costs, subject, kinds), []
        for batch in batches:
            arguments = {
                "sequences": [sequences[index] for index in batch],
                "targets": [entries[index].sets() for index in batch],
                "sources": sources[batch[0]] and [sources[index] for index in batch],
                "method": self.method,
                "linear": is_linear,
                "heads": self.heads,
            }
            tasks.append(
                Task(
                    attribute,
                    arguments,
                    len(batch) * costs[batch[-1]],
                    len(batch) * (1 + self.parts),
                )
            )
        context = {
            "batches": batches,
            "prompts": [entry.context() | {"fields": self._fields(entry)} for entry in entries],
            "method": self.method,
            "absent_heads": absent_heads(subject, layers),
            "defined": self.fitted.defined_layers(self.method, layers),
        }
        needs = needs_for(True, self.heads)
        if self.method == "direct" or is_linear:
            needs.append("derivatives" if is_linear else "direct")
        doubts = doubts_about((e.resolved, e.resolved.position, e.resolved.target) for e in entries)
        return Plan(
            kind, tasks, context, [self.method], layers, needs, doubts, settings=self.settings
        )

    def _fields(self, entry: Pair) -> dict[str, Any]:
        return {
            "prompt": entry.resolved.prompt,
            "source": entry.source and entry.source.prompt,
            "position": entry.resolved.position,
            "linear": self.linear,
            "source_position": entry.source and entry.source_positions[0],
            "alignment": entry.alignment,
        }


def assemble_attributions(outcome: Outcome) -> list[Attribution]:
    as_one_batch(outcome)
    context, parts, found = outcome.context, len(WRITE_PARTS), {}
    for batch, answer in zip(context["batches"], outcome.results, strict=True):
        for row, index in enumerate(batch):
            effects, entry = outcome.numbers(answer["effects"][row]), context["prompts"][index]
            effects[~np.array(context["defined"])] = np.nan
            has_heads = effects.shape[1] > parts
            found[index] = Attribution(
                info=outcome.info(),
                target=target_of(outcome, answer["targets"][row], entry.get("first_of", ())),
                base=float(answer["base"][row]),
                layers=np.arange(1, len(effects) + 1),
                effects=effects[:, :parts],
                head_effects=np.where(context["absent_heads"], np.nan, effects[:, parts:])
                if has_heads
                else None,
                embedding=float(answer["embedding"][row]) if "embedding" in answer else None,
                bias=float(answer["bias"][row]) if "bias" in answer else None,
                top_id=answer["top"][row],
                **entry["fields"],
            )
    return [found[index] for index in range(len(found))]
