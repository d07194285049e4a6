"""Check edits against a prompt, and put them in the form and the order that the engine takes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from ..backends.base import Backend
from ..context import current
from ..edits import Edit, describe_edit
from ..engine.passes.edits import for_sequence
from ..engine.passes.steps import EditStep, Source
from ..engine.types import EditFunction, Feature
from ..support.storage import digest
from .conflicts import refuse_conflicts
from .spans import Extent
from .steps import steps_of

# What may differ between the prompts of one experiment.
PLACES = ("positions", "onward", "source", "read_at", "last")


@dataclass(frozen=True)
class CompiledEdits:
    steps: list[EditStep]
    functions: list[EditFunction]
    descriptions: tuple[str, ...]

    def needs(self) -> list[Feature]:
        parts = {step["place"]["part"] for step in self.steps}
        by_head = (
            step["place"]["head"] is not None or step["kind"] == "unread" for step in self.steps
        )
        needs = needs_for(bool(parts & {"attention", "mlp"}), any(by_head) or "heads" in parts)
        return [*needs, "neurons"] if "neurons" in parts else needs

    def experiment(self) -> str | None:
        """The same for edits that differ only in spelling, positions and sources."""
        steps = []
        for step in self.steps:
            source = _source_of(step)
            value = "no source" if source is None else "a mean" if source["key"] else "a patch"
            if source and source["pooled"] and max(map(len, source["positions"])) > 1:
                value += " over tokens"
            varying = (*PLACES, "value", "units") if "name" in step else PLACES
            steps.append(_comparable(step, without=varying) + value)
        functions = list(map(describe_edit, self.functions))
        return digest([sorted(steps), functions]) if steps or functions else None

    def for_sequence(self, index: int) -> list[EditStep]:
        return for_sequence(self.steps, index)


def needs_for(writes: bool, heads: bool) -> list[Feature]:
    return ["writes", "heads"] if heads else ["writes"] if writes else []


def compile_edits(edits: list[Edit], extent: Extent, backend: Backend) -> CompiledEdits:
    declared = [edit for edit in edits if not callable(edit)]
    steps = []
    for edit in declared:
        current().check()
        steps += steps_of(edit, extent, backend)
    refuse_conflicts(steps)
    functions = [edit for edit in edits if callable(edit)]
    return CompiledEdits(sorted(steps, key=_turn), functions, tuple(map(describe_edit, edits)))


def beyond_carried(
    edits: list[Edit], carried: Iterable[Edit], extent: Extent, backend: Backend
) -> list[Edit]:
    """The edits that a generation does not carry already, however they are spelt."""

    def effects(edit: Edit) -> Counter[str | EditFunction]:
        if callable(edit):
            return Counter([edit])
        steps = steps_of(edit, extent, backend)
        return Counter(each for step in steps for each in _by_position(step))

    unmatched = Counter(each for edit in carried for each in effects(edit).elements())
    new = []
    for edit in edits:
        found = effects(edit)
        if all(unmatched[each] >= count for each, count in found.items()):
            unmatched.subtract(found)
        else:
            new.append(edit)
    return new


def _source_of(step: EditStep) -> Source | None:
    return step["source"] if step["kind"] == "set" else None


def _by_position(step: EditStep) -> list[str]:
    """What a step does at each of its positions, in whatever order they were named."""
    if step["onward"] is not None:
        return [_comparable(step)]
    action, source = _comparable(step, without=("positions", "source", "last")), _source_of(step)
    found = []
    for slot, position in enumerate(step["positions"]):
        taken = source and [at if source["pooled"] else at[slot] for at in source["positions"]]
        found.append(repr([action, position, source and source["ids"], taken]))
    return found


def _comparable(step: Mapping[str, object], without: tuple[str, ...] = ()) -> str:
    items = []
    for name, value in sorted(step.items()):
        if isinstance(value, torch.Tensor):
            value = hashlib.sha256(value.numpy().tobytes()).hexdigest()
        if name not in without:
            items.append((name, value))
    return repr(items)


def _turn(step: EditStep) -> tuple[int, bool, bool, bool]:
    """Heads before whole parts and patches before ablations, however the caller listed them."""
    kind, place = ("mask", "unread", "set", "project", "add").index(step["kind"]), step["place"]
    return kind, place["part"] == "state", place["head"] is None, _source_of(step) is None
