"""Check edits against a prompt, and put them in the form and the order that the engine takes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..context import current
from ..edits.base import Declared, Edit, describe_edit
from ..edits.description import Description
from ..edits.extent import Extent
from ..engine.edits.steps import AlongEdges, Step
from ..engine.types import EditFunction, Feature, SentEdits, ValueSource
from ..errors import InputError
from ..support.storage import digest
from .conflicts import refuse_conflicts


@dataclass(frozen=True)
class CompiledEdits:
    """One prompt's edits. ``steps`` has each in its turn, with the edit that it is of."""

    steps: list[tuple[Declared, Step]] = field(default_factory=list)
    functions: list[EditFunction] = field(default_factory=list)
    descriptions: tuple[Description, ...] = ()
    text: list[int] = field(default_factory=list)  # all of the prompt, which a function sees

    def needs(self) -> list[Feature]:
        return sorted({feature for _, step in self.steps for feature in step.needs()})

    def has_edges(self) -> bool:
        return any(isinstance(step, AlongEdges) for _, step in self.steps)

    def experiment(self) -> str | None:
        """A digest that edits share if they differ only in spelling, positions and sources."""
        steps = [_spelt(edit.experiment(step)) + _kind_of(step.source) for edit, step in self.steps]
        functions = list(map(describe_edit, self.functions))
        return digest([sorted(steps), functions]) if steps or functions else None

    def sent(self, sequence: int = 0) -> SentEdits:
        steps = [step.in_sequence(sequence).sent() for _, step in self.steps]
        return {"steps": steps, "functions": self.functions, "text": self.text}


def sent_edits(batch: Iterable[CompiledEdits] = ()) -> SentEdits:
    """The edits of a batch, as they travel. A sequence with a function is a batch by itself."""
    sent = [edits.sent(index) for index, edits in enumerate(batch)] or [CompiledEdits().sent()]
    steps = [step for each in sent for step in each["steps"]]
    return {"steps": steps, "functions": sent[0]["functions"], "text": sent[0]["text"]}


def needs_for(writes: bool, heads: bool) -> list[Feature]:
    return ["writes", "heads"] if heads else ["writes"] if writes else []


def compile_edits(edits: list[Edit], extent: Extent) -> CompiledEdits:
    steps = []
    for edit in (each for each in edits if isinstance(each, Declared)):
        current().check()
        steps += [(edit, step) for step in edit.steps(extent)]
    refuse_conflicts([step for _, step in steps])
    functions = [edit for edit in edits if not isinstance(edit, Declared)]
    compiled = CompiledEdits(
        sorted(steps, key=lambda pair: _turn(pair[1])),
        functions,
        tuple(map(describe_edit, edits)),
        extent.prompt.ids.tolist() if functions else [],
    )
    if functions and compiled.has_edges():
        raise InputError(
            "A function acts on the model's own pass, in which a receiver has no input of its own, "
            "so it cannot go with an edit of edges. Write it as an Ablate, a Patch or an Add."
        )
    return compiled


def beyond_carried(edits: list[Edit], carried: Iterable[Edit], extent: Extent) -> list[Edit]:
    """The edits that a generation does not carry already, however they are spelt."""

    def effects(edit: Edit) -> Counter[Hashable]:
        found: Counter[Hashable] = Counter([] if isinstance(edit, Declared) else [edit])
        for step in edit.steps(extent) if isinstance(edit, Declared) else ():
            last = max([extent.length - 1, step.at["onward"] or 0, *step.at["positions"]])
            positions = step.positions_before(last + 1)
            found.update(zip(positions, step.effects(positions), strict=True))
        return found

    unmatched = Counter(each for edit in carried for each in effects(edit).elements())
    new = []
    for edit in edits:
        found = effects(edit)
        if all(unmatched[each] >= count for each, count in found.items()):
            unmatched.subtract(found)
        else:
            new.append(edit)
    return new


def _spelt(settings: dict[str, Any]) -> str:
    def spelt(value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return hashlib.sha256(value.numpy().tobytes()).hexdigest() if is_tensor else value

    return str([(name, spelt(value)) for name, value in sorted(settings.items())])


def _kind_of(source: ValueSource | None) -> str:
    if source is None:
        return "no source"
    if "origin" in source:
        return f"a patch from {source['origin']}"
    is_over_tokens = source["pooled"] and max(map(len, source["positions"])) > 1
    return ("a mean" if source["is_mean"] else "a patch") + (
        " over tokens" if is_over_tokens else ""
    )


def _turn(step: Step) -> tuple[int, bool, bool]:
    """Heads before whole parts and patches before ablations, however the caller listed them."""
    return step.turn, step.at["head"] is None, step.source is None
