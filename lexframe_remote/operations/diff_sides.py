"""One model's side of a diff, which runs where that model is."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from ..backends.base import Task, task
from ..engine.programs.diffing import patch_in, read_whole
from ..fitting.settings import resolve_settings
from ..methods import Anchors
from ..resolving.prompts import Resolved
from ..results.base import Info
from ..text.prompts import PromptLike
from .batching import Item, Piece, arguments_of, batches_of, needs_of, prepare, size_of
from .operation import Checked, Operation, facts_of_edits
from .plan import Outcome, Plan, as_asked
from .studied import require_no_edges, require_no_function

if TYPE_CHECKING:
    from ..engine.programs.diffing import DiffSide


@dataclass(frozen=True)
class SideOptions:
    """A side that ``lends`` also gives its states at every position."""

    method: str
    layers: list[int]
    carrier: PromptLike | None
    anchors: Anchors
    lends: bool = False


@dataclass(frozen=True)
class Side:
    """Of one prompt, at the layers as they were asked for. See ``engine/programs/diffing``."""

    info: Info
    is_defined: torch.Tensor  # [layer]: whether the method reads it
    readings: list[torch.Tensor]
    states: torch.Tensor
    output: torch.Tensor
    noise: torch.Tensor
    every_state: torch.Tensor | None  # at the sorted, distinct layers
    patched_kl: torch.Tensor | None


@dataclass(frozen=True)
class ToReadSide(Checked):
    """``lent`` is the other model's side, whose states are to be patched in."""

    item: Item
    lent: Side | None


class ReadSide(Operation[SideOptions, PromptLike, ToReadSide, "DiffSide", Side]):
    kind = "diff_side"

    def check_options(self, options: SideOptions) -> None:
        methods = [options.method]
        self.settings = resolve_settings(self.backend, methods, options.carrier, options.anchors)
        self.layers = sorted(set(options.layers))

    def prepared(self, prompt: Resolved) -> Item:
        item = prepare(prompt, self.backend, self.sources)
        require_no_edges(item.edits, "a diff")
        require_no_function(item.edits, "a diff", "hook the model itself")
        return item

    def plan(self, entries: list[ToReadSide]) -> Plan[DiffSide]:
        options, items = self.options, [entry.item for entry in entries]
        batches = batches_of(items, self.backend)
        tasks = [
            task(
                read_whole,
                **arguments_of(batch, items),
                layers=self.layers,
                method=options.method,
                gives_every_state=options.lends,
            ).sized(*size_of(batch))
            for batch in batches
        ]
        if entries[0].lent is not None:
            tasks += [self._patching(batch, entries) for batch in batches]
        through = {"through_edits": True}
        facts = {
            "method": options.method,
            "layers": options.layers,
            "defined": self.supplier.defined_layers(options.method, options.layers),
            "batches": [[piece.item for piece in batch] for batch in batches],
            "counts": [len(item.positions) for item in items],
            "prompts": [
                facts_of_edits(item.edits) | (through if item.edits.descriptions else {})
                for item in items
            ],
        }
        return Plan(tasks, facts, self.settings, self.layers, needs_of(items))

    @staticmethod
    def assemble(outcome: Outcome[DiffSide]) -> list[Side]:
        facts, order = outcome.facts, as_asked(outcome.facts["layers"]).tolist()
        patchings = outcome.answers[len(facts["batches"]) :]
        sides = {}
        for number, (batch, answer) in enumerate(
            zip(facts["batches"], outcome.answers, strict=False)
        ):
            first = 0
            for sequence, index in enumerate(batch):
                rows = slice(first, first := first + facts["counts"][index])
                sides[index] = Side(
                    info=outcome.info(facts["prompts"][index]),
                    is_defined=torch.tensor(facts["defined"]),
                    readings=[answer["readings"][layer, rows] for layer in order],
                    states=answer["states"][order, rows],
                    output=answer["output"][rows],
                    noise=answer["noise"][rows],
                    every_state=answer.get("every_state", {}).get(sequence),
                    patched_kl=patchings[number]["patched_kl"][order, rows] if patchings else None,
                )
        return [sides[index] for index in range(len(sides))]

    def _patching(self, batch: list[Piece], entries: list[ToReadSide]) -> Task[DiffSide]:
        lent = [side for piece in batch if (side := entries[piece.item].lent)]
        tokens, rows = size_of(batch)
        return task(
            patch_in,
            **arguments_of(batch, [entry.item for entry in entries]),
            layers=self.layers,
            other_states=[side.every_state for side in lent if side.every_state is not None],
            other_outputs=[side.output.clone() for side in lent],  # a view would travel whole
        ).sized(tokens, rows, tokens * len(self.layers))
