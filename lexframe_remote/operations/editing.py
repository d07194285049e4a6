"""Check edits against a prompt, and put them in the form and the order that the engine takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..backends.base import Subject
from ..engine.types import Feature
from ..errors import InputError
from ..support.selection import plain, resolve_indices, whole_number
from ..text import places
from ..text.edits import Ablate, Add, Declared, Edit, Patch, Remove, Swap, describe_edit
from ..text.prompts import Tokenized
from ..text.resolving import naming_origin, resolve, resolve_source

Step = dict[str, Any]

# Of the largest singular value: a direction below this is rounding, not part of a span.
SMALLEST_DIRECTION = 1e-5


@dataclass(frozen=True)
class Extent:
    """Names and negative positions count within ``prompt``; others may go up to ``reach``."""

    prompt: Tokenized
    reach: int


@dataclass(frozen=True)
class CompiledEdits:
    steps: list[Step]
    functions: list[Any]
    descriptions: tuple[str, ...]

    def needs(self) -> list[Feature]:
        writes = [step for step in self.steps if "part" in step]
        by_head = (step["head"] is not None or step["kind"] == "unread" for step in writes)
        return needs_for(bool(writes), any(by_head))

    def for_sequence(self, index: int) -> list[Step]:
        return [step | {"sequence": index} for step in self.steps]


def needs_for(writes: bool, heads: bool) -> list[Feature]:
    return ["writes", "heads"] if heads else ["writes"] if writes else []


def beyond_carried(
    edits: list[Edit], carried: Iterable[Edit], extent: Extent, subject: Subject
) -> list[Edit]:
    """The edits that a generation does not carry already, however they are spelt."""

    def effect(edit: Edit) -> Any:
        return edit if callable(edit) else list(map(_comparable, _steps(edit, extent, subject)))

    unmatched, new = [effect(edit) for edit in carried], []
    for edit in edits:
        if (found := effect(edit)) in unmatched:
            unmatched.remove(found)
        else:
            new.append(edit)
    return new


def compile_edits(edits: list[Edit], extent: Extent, subject: Subject) -> CompiledEdits:
    steps = [step for edit in edits if not callable(edit) for step in _steps(edit, extent, subject)]
    _refuse_conflicts(steps, extent)
    functions = [edit for edit in edits if callable(edit)]
    return CompiledEdits(sorted(steps, key=_turn), functions, tuple(map(describe_edit, edits)))


def _steps(edit: Declared, extent: Extent, subject: Subject) -> list[Step]:
    where = _where(edit.position, extent, subject)
    layers = resolve_indices(edit.layer, subject.depth + 1, "layer")
    if len(set(layers)) < len(layers):
        raise InputError(f"An edit names a layer twice in {edit.layer!r}. Name each once.")
    if isinstance(edit, Add | Remove | Swap):
        changes = _vector_steps(edit, len(layers), subject.width)
        return [where | change | {"layer": k} for k, change in zip(layers, changes, strict=True)]
    if isinstance(edit, Patch):
        where |= _source(edit, where, extent, subject)
    else:
        where |= {"value": 0.0} if edit.mean is None else _mean(edit, where, subject)
    if edit.part == "state":
        return [where | {"kind": "state", "layer": layer} for layer in layers]
    if 0 in layers:
        raise InputError(
            f"Layer 0 is the embedding, which no part writes. Choose from 1 to {subject.depth}."
        )
    where |= {"kind": "write", "propagate": bool(edit.propagate)}
    if isinstance(edit, Ablate) and edit.sources is not None:
        return [where | _unreading(edit, layer, where, extent, subject) for layer in layers]
    return [
        where | {"layer": layer, "head": head, "part": part}
        for layer in layers
        for head in _heads(edit.head, layer, subject)
        for part in (("attention", "mlp") if edit.part == "layer" else (edit.part,))
    ]


def _unreading(edit: Ablate, layer: int, where: Step, extent: Extent, subject: Subject) -> Step:
    if not subject.architecture["layers"][layer - 1]["heads"]:
        raise InputError(f"Layer {layer} of this model has no heads. Edit its whole write.")
    sources = _where(edit.sources, extent, subject)
    onward = range(extent.reach if sources["onward"] is None else sources["onward"], extent.reach)
    read_at = [*sources["positions"], *onward]
    if where["onward"] is None and min(read_at) > max(where["positions"]):
        raise InputError(
            f"Position {max(where['positions'])} cannot read the later position {min(read_at)}. "
            "Give sources at or before the edit's position."
        )
    heads = None if edit.head is None else _heads(edit.head, layer, subject)
    place = {"kind": "unread", "layer": layer, "part": "attention", "head": None}
    return place | {"read_at": read_at, "heads": heads}


def _heads(chosen: Any, layer: int, subject: Subject) -> list[int | None]:
    if (chosen := plain(chosen)) is None:
        return [None]
    last = subject.architecture["layers"][layer - 1]["heads"] - 1
    if last < 0:
        raise InputError(f"Layer {layer} of this model has no heads. Edit its whole write.")
    heads = list(chosen) if isinstance(chosen, Iterable) else [chosen]
    return list(dict.fromkeys(whole_number(head, "The head", 0, last) for head in heads or [[]]))


def _vector_steps(edit: Add | Remove | Swap, count: int, width: int) -> list[Step]:
    """One for each of ``count`` layers."""

    def for_each_layer(vectors: np.ndarray, axes: int) -> np.ndarray:
        if (
            vectors.shape[-1:] != (width,)
            or not vectors.size
            or (vectors.ndim > axes and vectors.shape[:-axes] != (count,))
        ):
            raise InputError(
                f"The vector has shape {vectors.shape}, and this model's states have ({width},). "
                f"Give one of that size, or one for each of the {count} layers."
            )
        return np.broadcast_to(vectors, (count, *vectors.shape[-axes:]))

    if isinstance(edit, Add):
        return [
            {"kind": "add", "value": torch.tensor(each)} for each in for_each_layer(edit.vector, 1)
        ]
    if isinstance(edit, Remove):
        spans = for_each_layer(np.atleast_2d(edit.vectors), 2)
    else:
        spans = np.stack([for_each_layer(edit.first, 1), for_each_layer(edit.second, 1)], axis=1)
    steps = []
    for basis in spans.astype(float):
        lengths = np.linalg.norm(basis, axis=1, keepdims=True)
        if not lengths.all():
            raise InputError("A vector is zero, and has no direction. Leave it out.")
        dual = np.linalg.pinv(basis / lengths, SMALLEST_DIRECTION) / lengths.T
        if isinstance(edit, Swap) and not np.allclose(basis @ dual, np.eye(2), atol=1e-3):
            raise InputError("The two vectors of a Swap are parallel. Give different directions.")
        tensors = {"basis": torch.tensor(basis).float(), "dual": torch.tensor(dual).float()}
        steps.append({"kind": "project", "swaps": isinstance(edit, Swap), **tensors})
    return steps


def _where(position: Any, extent: Extent, subject: Subject) -> Step:
    if isinstance(position, str) and position in ("all", "generated"):
        return {"positions": [], "onward": 0 if position == "all" else len(extent.prompt) - 1}
    located = places.locate(position, extent.prompt, subject.vocabulary)
    found = resolve_indices(located, len(extent.prompt), "position", extent.reach)
    if len(set(found)) < len(found):
        raise InputError(f"An edit names a position twice in {position!r}. Name each once.")
    return {"positions": found, "onward": None}


def _source(edit: Patch, where: Step, extent: Extent, subject: Subject) -> Step:
    source, chosen = resolve_source(edit.source, subject, edit.source_position)
    selection, positions, lengths = (
        edit.position,
        where["positions"],
        (len(extent.prompt), len(source.prompt)),
    )
    chosen = places.locate(chosen, source.prompt, subject.vocabulary)
    if where["onward"] is not None:
        selection = -1 if where["onward"] else "all"
        if chosen is not None or where["onward"]:
            single = resolve_indices(
                selection if chosen is None else chosen, lengths[1], "source position"
            )
            if len(single) == 1:  # one value serves every position, the new ones too
                return {"sources": [source.ids], "source_positions": [single]}
        positions = list(range(where["onward"], lengths[0]))
    if chosen is None and places.has_names(selection):
        chosen = places.pair(extent.prompt, selection, source.prompt, None, subject.vocabulary)[0]
        if places.UNPAIRED in chosen:
            raise places.unpaired(*lengths)
    if chosen is None and lengths[0] != lengths[1] and places.depends_on_length(selection):
        raise places.unpaired(*lengths)
    paired = places.in_source(selection if chosen is None else chosen, len(positions), lengths[1])
    return {
        "sources": [source.ids],
        "source_positions": [paired],
        "positions": positions,
        "onward": None,
    }


def _mean(edit: Ablate, where: Step, subject: Subject) -> Step:
    """A mean's prompts may be those of a data set, so their targets and sources are no fault."""
    selection = edit.position if where["onward"] is None else -1 if where["onward"] else "all"
    prompts = []
    for index, prompt in enumerate(edit.mean or ()):
        with naming_origin(prompt, f"Prompt {index + 1} of the mean"):
            prompts.append(
                resolve(prompt, subject, positions=selection, source=None, target=None, track=None)
            )
    positions = [prompt.positions for prompt in prompts]
    is_pooled = where["onward"] is not None or {len(each) for each in positions} != {
        len(where["positions"])
    }
    return {
        "sources": [prompt.ids for prompt in prompts],
        "source_positions": positions,
        "pooled": is_pooled,
    }


def _comparable(step: Step) -> Step:
    return {key: plain(value) for key, value in step.items()}


def _turn(step: Step) -> tuple[int, bool, bool]:
    """Heads before whole parts and patches before ablations, however the caller listed them."""
    kind = ("unread", "write", "state", "project", "add").index(step["kind"])
    return kind, step.get("head") is None, "sources" not in step


def _refuse_conflicts(steps: list[Step], extent: Extent) -> None:
    """A patch sets a value, so another that sets the same place would make order matter."""

    def overlap(one: Step, other: Step) -> bool:
        def covers(step: Step, position: int) -> bool:
            return position in step["positions"] or (
                step["onward"] is not None and position >= step["onward"]
            )

        tried = [*one["positions"], *other["positions"], extent.reach - 1]
        return any(covers(one, position) and covers(other, position) for position in tried)

    for patch, other in itertools.permutations(steps, 2):
        is_unread = patch["kind"] == "unread" and patch["layer"] == other["layer"]
        is_unlike = other["kind"] == "write" or other.get("propagate") != patch.get("propagate")
        if is_unread and other.get("part") == "attention" and is_unlike and overlap(patch, other):
            raise InputError(
                f"An ablation of sources and another kind of edit both change the attention of "
                f"layer {patch['layer']} at one position. Keep one of them."
            )
        same_part = all(patch.get(key) == other.get(key) for key in ("kind", "layer", "part"))
        if "sources" not in patch or not same_part or patch == other:
            continue
        both_patch = "sources" in other and patch.get("head") == other.get("head")
        hides_head = patch.get("head") is None and other.get("head") is not None
        if (both_patch or hides_head) and overlap(patch, other):
            raise InputError(
                f"A Patch or mean and another edit both set the {patch.get('part', 'state')} of "
                f"layer {patch['layer']} at one position. Keep one of them."
            )
