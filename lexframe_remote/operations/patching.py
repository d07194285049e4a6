"""The effect on a target of a source's state or write, put in each place in turn."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from ..backends.base import Task
from ..engine.programs.patching import patch
from ..errors import InputError
from ..fitting.supply import Fitted
from ..results.interventions import Patching
from ..support.selection import PATCH_PARTS, one_of, resolve_layers
from ..text import places
from ..text.resolving import resolve, resolve_source
from .batching import by_length
from .editing import needs_for
from .many import Many, fixed
from .plan import Outcome, Plan, as_asked
from .spelling import doubts_about
from .targets import Pair, absent_heads, as_one_batch, target_of


class Patcher(Many[Pair]):
    kind = "patch_many"
    window_numbers: ClassVar = {"local": 4000, "remote": 200_000}  # each pair costs a run

    def __init__(
        self,
        fitted: Fitted,
        *,
        source: Any = None,
        target: Any = None,
        part: str = "state",
        layers: Any = None,
        positions: Any = "all",
        source_positions: Any = None,
        heads: bool = False,
    ) -> None:
        super().__init__(fitted)
        self.part, self.heads = one_of(part, PATCH_PARTS, "part"), bool(heads)
        self.layers = resolve_layers(layers, self.subject.depth)
        self.taken = {"positions": fixed(positions), "target": target, "source": source}
        self.source_positions = fixed(source_positions)
        self.variants = 1 + self.heads * self.subject.architecture["heads"]

    def entry(self, prompt: Any) -> Pair:
        resolved = resolve(prompt, self.subject, **self.taken)
        if resolved.source is None:
            raise InputError(
                "Patching takes from a source prompt. Give --source (source=), or a column of them."
            )
        source, chosen = resolve_source(resolved.source, self.subject, self.source_positions)
        there, how = places.pair(
            resolved.prompt, resolved.selection, source.prompt, chosen, self.subject.vocabulary
        )
        numbers = 2 * len(self.layers) * self.variants * len(there)
        return Pair(
            resolved, list(map(resolved.spell, resolved.target)), numbers, source, there, how
        )

    def plan(self, kind: str, entries: list[Pair]) -> Plan[Any]:
        sources = [entry.source.ids for entry in entries if entry.source]
        # Both prompts' states, writes and heads, and each variant's new state.
        costs = [
            4 * (len(entry.resolved.prompt) + len(ids))
            + self.variants * len(entry.source_positions)
            for entry, ids in zip(entries, sources, strict=True)
        ]
        batches, tasks = (
            by_length([entry.resolved.ids for entry in entries], costs, self.subject),
            [],
        )
        for batch in batches:
            pairs = [_paired(entries[index]) for index in batch]
            arguments = {
                "sequences": [entries[index].resolved.ids for index in batch],
                "sources": [sources[index] for index in batch],
                "positions": [here for here, _ in pairs],
                "source_positions": [there for _, there in pairs],
                "layers": sorted(set(self.layers)),
                "part": self.part,
                "heads": self.heads,
                "targets": [entries[index].sets() for index in batch],
            }
            tasks.append(Task(patch, arguments, len(batch) * costs[batch[-1]]))
        context = {
            "batches": batches,
            "prompts": [entry.context() | {"fields": self._fields(entry)} for entry in entries],
            "layers": self.layers,
            "absent_heads": absent_heads(self.subject, self.layers)[:, None],
            "method": "native",
        }
        doubts = doubts_about(
            (e.resolved, len(e.resolved.prompt) - 1, e.resolved.target) for e in entries
        )
        return Plan(
            kind, tasks, context, needs=needs_for(self.part != "state", self.heads), doubts=doubts
        )

    def _fields(self, entry: Pair) -> dict[str, Any]:
        return {
            "prompt": entry.resolved.prompt,
            "source_prompt": entry.source and entry.source.prompt,
            "part": self.part,
            "positions": entry.resolved.positions,
            "source_positions": entry.source_positions,
            "alignment": entry.alignment,
        }


def assemble_patchings(outcome: Outcome) -> list[Patching]:
    as_one_batch(outcome)
    context, found = outcome.context, {}
    for batch, answer in zip(context["batches"], outcome.results, strict=True):
        first = 0
        for row, index in enumerate(batch):
            entry = context["prompts"][index]
            is_paired = np.array(entry["fields"]["source_positions"]) != places.UNPAIRED
            columns, first = slice(first, first + is_paired.sum()), first + is_paired.sum()
            cells: dict[str, Any] = {}
            for name in ("effects", "kl"):
                measured = outcome.numbers(answer[name][..., columns])[as_asked(context["layers"])]
                cells[name], cells[f"head_{name}"] = _cells(
                    measured, is_paired, entry["fields"]["part"], context
                )
            found[index] = Patching(
                info=outcome.info(),
                target=target_of(outcome, answer["targets"][row], entry.get("first_of", ())),
                base=float(answer["base"][row]),
                source=float(answer["source"][row]),
                layers=context["layers"],
                top_id=answer["top"][row],
                **entry["fields"],
                **cells,
            )
    return [found[index] for index in range(len(found))]


def _cells(
    measured: np.ndarray, is_paired: np.ndarray, part: str, context: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray | None]:
    """[layer, variant, paired position] -> the part's [layer, position], and the heads'."""
    cells = np.full((*measured.shape[:2], len(is_paired)), np.nan, np.float32)
    cells[..., is_paired] = measured
    cells[np.array(context["layers"]) == 0, 1 if part == "state" else 0 :] = np.nan  # no writes
    if cells.shape[1] == 1:
        return cells[:, 0], None
    return cells[:, 0], np.where(context["absent_heads"], np.nan, cells[:, 1:].transpose(0, 2, 1))


def _paired(entry: Pair) -> tuple[list[int], list[int]]:
    pairs = zip(entry.resolved.positions, entry.source_positions, strict=True)
    here, there = zip(*(pair for pair in pairs if pair[1] != places.UNPAIRED), strict=True)
    return list(here), list(there)
