"""Check edits against a prompt, and put them in the form and the order that the engine takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from ..backends.base import Subject
from ..engine.types import Feature
from ..errors import InputError
from ..support.selection import parse_indices, plain, resolve_index, resolve_indices, whole_number
from ..text.edits import Ablate, Add, Edit, Patch, describe_edit
from ..text.resolving import resolve_source


@dataclass(frozen=True)
class Extent:
    """Negative positions count back from ``prompt``; others may go up to ``reach``."""

    prompt: int
    reach: int


@dataclass(frozen=True)
class CompiledEdits:
    steps: list[dict[str, Any]]
    functions: list[Any]
    descriptions: tuple[str, ...]

    def needs(self) -> list[Feature]:
        writes = [step for step in self.steps if step["kind"] == "write"]
        return needs_for(bool(writes), any(step["head"] is not None for step in writes))

    def for_sequence(self, index: int) -> list[dict[str, Any]]:
        return [step | {"sequence": index} for step in self.steps]


def needs_for(writes: bool, heads: bool) -> list[Feature]:
    return ["writes", "heads"] if heads else ["writes"] if writes else []


def beyond_carried(
    edits: list[Edit], carried: Iterable[Edit], extent: Extent, subject: Subject
) -> list[Edit]:
    """The edits that a generation does not carry already, however they are spelt."""

    def effect(edit: Edit) -> Any:
        if callable(edit):
            return edit
        return [
            step | {"value": plain(step.get("value"))} for step in _steps(edit, extent, subject)
        ]

    unmatched, new = [effect(edit) for edit in carried], []
    for edit in edits:
        if (found := effect(edit)) in unmatched:
            unmatched.remove(found)
        else:
            new.append(edit)
    return new


def compile_edits(edits: list[Edit], extent: Extent, subject: Subject) -> CompiledEdits:
    steps = []
    for edit in edits:
        if isinstance(edit, Ablate | Patch | Add):
            steps += _steps(edit, extent, subject)
    _refuse_conflicts(steps, extent)
    functions = [edit for edit in edits if callable(edit)]
    return CompiledEdits(sorted(steps, key=_turn), functions, tuple(map(describe_edit, edits)))


def source_positions(
    chosen: Any, position: Any, count: int, prompt_length: int, source_length: int
) -> list[int]:
    """One for each of ``count`` positions. Unless chosen, the same selection in the source."""
    if chosen is None:
        parsed = parse_indices(position, "position") if isinstance(position, str) else [position]
        if prompt_length != source_length and any(map(_depends_on_length, parsed)):
            raise InputError(
                f"The prompt has {prompt_length} tokens and the source {source_length}, so their "
                "positions do not pair up. Give the positions in both as numbers."
            )
        chosen = position
    found = resolve_indices(chosen, source_length, "source position")
    if len(found) not in (1, count):
        raise InputError(
            f"{len(found)} source positions cannot fill {count} positions. Give as many, or one."
        )
    return found * (count // len(found))


def write_layer(layer: Any, depth: int) -> int:
    if (found := resolve_index(layer, depth + 1, "layer")) == 0:
        raise InputError(
            f"Layer 0 is the embedding, which no part writes. Choose from 1 to {depth}."
        )
    return found


def _depends_on_length(item: Any) -> bool:
    """A range with one end counted from the start and the other from the end."""
    if not isinstance(item, slice):
        return False
    return ((item.start or 0) < 0) != (item.stop is None or item.stop < 0)


def _steps(edit: Ablate | Patch | Add, extent: Extent, subject: Subject) -> list[dict[str, Any]]:
    step = _where(edit.position, extent)
    if isinstance(edit, Add):
        if edit.vector.shape != (subject.width,):
            raise InputError(
                f"The vector has shape {edit.vector.shape}, and this model's states have "
                f"({subject.width},). Give one vector of that size."
            )
        layer = resolve_index(edit.layer, subject.depth + 1, "layer")
        return [step | {"kind": "add", "layer": layer, "value": torch.tensor(edit.vector)}]

    step |= _source(edit, step, extent, subject) if isinstance(edit, Patch) else {"value": 0.0}
    if edit.part == "state":
        layer = resolve_index(edit.layer, subject.depth + 1, "layer")
        return [step | {"kind": "state", "layer": layer}]
    layer = write_layer(edit.layer, subject.depth)
    last_head = subject.architecture["layers"][layer - 1]["heads"] - 1
    if edit.head is not None and last_head < 0:
        raise InputError(f"Layer {layer} of this model has no heads. Edit its whole write.")
    step |= {
        "kind": "write",
        "layer": layer,
        "head": None if edit.head is None else whole_number(edit.head, "The head", 0, last_head),
        "propagate": bool(edit.propagate),
    }
    parts = ("attention", "mlp") if edit.part == "layer" else (edit.part,)
    return [step | {"part": part} for part in parts]


def _where(position: Any, extent: Extent) -> dict[str, Any]:
    if isinstance(position, str) and position == "all":
        return {"positions": [], "onward": 0}
    if isinstance(position, str) and position == "generated":
        return {"positions": [], "onward": extent.prompt - 1}
    found = resolve_indices(position, extent.prompt, "position", extent.reach)
    if len(set(found)) < len(found):
        raise InputError(f"An edit names a position twice in {position!r}. Name each once.")
    return {"positions": found, "onward": None}


def _source(edit: Patch, step: dict[str, Any], extent: Extent, subject: Subject) -> dict[str, Any]:
    resolved, in_source = resolve_source(edit.source, subject, edit.source_position)
    source = resolved.ids
    position, positions = edit.position, step["positions"]
    if step["onward"] is not None:
        position = -1 if step["onward"] else "all"
        if in_source is not None or step["onward"]:
            chosen = position if in_source is None else in_source
            single = resolve_indices(chosen, len(source), "source position")
            if len(single) == 1:  # one value serves every position, the new ones too
                return {"source": source, "source_positions": single}
        positions = list(range(step["onward"], extent.prompt))
    paired = source_positions(in_source, position, len(positions), extent.prompt, len(source))
    return {"source": source, "source_positions": paired, "positions": positions, "onward": None}


def _turn(step: dict[str, Any]) -> tuple[int, bool, bool]:
    """Heads before whole parts and patches before ablations, however the caller listed them."""
    kind = ("write", "state", "add").index(step["kind"])
    return kind, step.get("head") is None, "source" not in step


def _refuse_conflicts(steps: list[dict[str, Any]], extent: Extent) -> None:
    """A patch sets a value, so another that sets the same place would make order matter."""

    def covered(step: dict[str, Any]) -> set[int]:
        onward = extent.reach if step["onward"] is None else step["onward"]
        return {*step["positions"], *range(onward, extent.reach)}

    for patch, other in itertools.permutations(steps, 2):
        same_part = all(patch.get(key) == other.get(key) for key in ("kind", "layer", "part"))
        if "source" not in patch or not same_part or patch == other:
            continue
        both_patch = "source" in other and patch.get("head") == other.get("head")
        hides_head = patch.get("head") is None and other.get("head") is not None
        if (both_patch or hides_head) and covered(patch) & covered(other):
            raise InputError(
                f"A Patch and another edit both set the {patch.get('part', 'state')} of layer "
                f"{patch['layer']} at one position. Keep one of them."
            )
