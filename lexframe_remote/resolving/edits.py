"""Check edits against a prompt, and put them in the form and the order that the engine takes."""

from __future__ import annotations

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch

from ..backends.base import Backend
from ..edits import Edit, describe_edit
from ..engine.passes.edits import for_sequence
from ..engine.passes.steps import EditStep, Source
from ..engine.types import EditFunction, Feature
from ..errors import InputError
from ..support.storage import digest
from .steps import Extent, steps_of

# What may differ between the prompts of one experiment.
PLACES = ("positions", "onward", "source", "read_at")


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
    steps = [step for edit in declared for step in steps_of(edit, extent, backend)]
    _refuse_conflicts(steps, extent.reach)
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

    unmatched: Counter[str | EditFunction] = sum(map(effects, carried), Counter())
    new = []
    for edit in edits:
        if (found := effects(edit)) <= unmatched:
            unmatched -= found
        else:
            new.append(edit)
    return new


def _source_of(step: EditStep) -> Source | None:
    return step["source"] if step["kind"] == "set" else None


def _by_position(step: EditStep) -> list[str]:
    """What a step does at each of its positions, in whatever order they were named."""
    if step["onward"] is not None:
        return [_comparable(step)]
    action, source = _comparable(step, without=("positions", "source")), _source_of(step)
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


def _refuse_conflicts(steps: list[EditStep], reach: int) -> None:
    """A patch sets a value, so another that sets the same place would make order matter."""
    by_part: dict[tuple[int, str], list[EditStep]] = {}
    for step in steps:
        place = step["place"]
        part: str = "attention" if place["part"] in ("scores", "heads") else place["part"]
        by_part.setdefault((place["layer"], part), []).append(step)
    for (layer, part), alike in by_part.items():
        for one, other in itertools.permutations(alike, 2):
            if _mixes_with_unread(one, other) and (
                _overlap(one, other, reach) or other["kind"] == "mask"
            ):
                raise InputError(
                    "An ablation of sources and another kind of edit both change the attention of "
                    f"layer {layer} at one position. Keep one of them."
                )
            if _overwrites(one, other) and _overlap(one, other, reach):
                raise InputError(
                    f"A Patch or mean and another edit both set the {part} of layer {layer} at one "
                    "position. Keep one of them."
                )


def _mixes_with_unread(one: EditStep, other: EditStep) -> bool:
    if one["kind"] != "unread":
        return False
    return other["kind"] != "unread" or other["propagate"] != one["propagate"]


def _overwrites(one: EditStep, other: EditStep) -> bool:
    if one["kind"] != "set" or other["kind"] != "set" or one["source"] is None:
        return False
    if "units" in one or "units" in other:
        is_alike = one["place"] == other["place"] and other["source"] not in (None, one["source"])
        return is_alike and bool((one["units"].any(0) & other["units"].any(0)).any())
    if one == other:
        return False
    head, other_head = one["place"]["head"], other["place"]["head"]
    hides_head = head is None and other_head is not None
    return hides_head or (other["source"] is not None and head == other_head)


def _overlap(one: EditStep, other: EditStep, reach: int) -> bool:
    def covers(step: EditStep, position: int) -> bool:
        is_onward = step["onward"] is not None and position >= step["onward"]
        return is_onward or position in step["positions"]

    tried = [*one["positions"], *other["positions"], reach - 1]
    return any(covers(one, position) and covers(other, position) for position in tried)
