"""Attribution and patching: the effect of components on a target."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..edits import Contrast
from ..errors import InputError
from ..fitted import Fitted
from ..results.interventions import Attribution, Patching
from ..selection import (
    PATCH_PARTS,
    WRITE_PARTS,
    one_of,
    resolve_index,
    resolve_indices,
    resolve_layers,
)
from ..subjects.base import Subject
from .editing import source_positions
from .plan import Outcome, Plan, as_asked, ids_of, unedited


def plan_attribution(
    fitted: Fitted,
    prompt: Any,
    target: Any,
    method: str,
    position: int,
    linear: bool,
    heads: bool,
    source: Any,
    source_position: int | None,
) -> Plan:
    subject = fitted.subject
    tokenized = unedited(prompt, subject)
    here = resolve_index(position, len(tokenized), "position")
    other = None if source is None else unedited(source, subject)
    there = None
    if other is not None:
        chosen = position if source_position is None else source_position
        there = resolve_index(chosen, len(other), "source position")
    elif source_position is not None:
        raise InputError("A source position needs a source prompt. Give source= too.")
    layers = list(range(1, subject.depth + 1))
    arguments = {
        "ids": ids_of(tokenized)[: here + 1],
        "position": here,
        "target": _target_ids(target, subject),
        "method": method,
        "linear": bool(linear),
        "heads": bool(heads),
        "source": None if other is None else ids_of(other),
        "source_position": there,
    }
    context = {
        "fields": {"prompt": tokenized, "source": other, "position": here, "linear": bool(linear)},
        "method": method,
        "defined": fitted.defined_layers(method, layers),
    }
    return Plan("attribute", [("attribute", arguments)], context, [method], layers)


def assemble_attribution(outcome: Outcome) -> Attribution:
    result = outcome.results[0]
    effects = outcome.numbers(result["effects"])
    effects[~np.array(outcome.context["defined"])] = np.nan
    parts = len(WRITE_PARTS)
    return Attribution(
        info=outcome.info(),
        target=outcome.target(result["target"]),
        base=float(result["base"]),
        layers=np.arange(1, len(effects) + 1),
        effects=effects[:, :parts],
        head_effects=effects[:, parts:] if effects.shape[1] > parts else None,
        **outcome.context["fields"],
    )


def plan_patching(
    subject: Subject,
    prompt: Any,
    source: Any,
    target: Any,
    part: str,
    layers: Any,
    positions: Any,
    chosen_in_source: Any,
    heads: bool,
) -> Plan:
    tokenized, other = unedited(prompt, subject), unedited(source, subject)
    here = resolve_indices(positions, len(tokenized), "position")
    there = source_positions(chosen_in_source, positions, len(here), len(tokenized), len(other))
    chosen = resolve_layers(layers, subject.depth)
    arguments = {
        "ids": ids_of(tokenized),
        "source": ids_of(other),
        "positions": here,
        "source_positions": there,
        "layers": sorted(set(chosen)),
        "part": one_of(part, PATCH_PARTS, "part"),
        "heads": bool(heads),
        "target": _target_ids(target, subject),
    }
    fields = {"prompt": tokenized, "source_prompt": other, "part": part, "layers": chosen}
    context = {
        "fields": fields | {"positions": here, "source_positions": there},
        "method": "native",
    }
    return Plan("patch", [("patch", arguments)], context, [], chosen)


def assemble_patching(outcome: Outcome) -> Patching:
    result, fields = outcome.results[0], outcome.context["fields"]
    layers = np.array(fields["layers"])
    cells: dict[str, Any] = {}
    for name in ("effects", "kl"):
        array = outcome.numbers(result[name])[as_asked(fields["layers"])]
        array[layers == 0, 1 if fields["part"] == "state" else 0 :] = np.nan  # nothing writes there
        cells[name] = array[:, 0]
        cells[f"head_{name}"] = array[:, 1:].transpose(0, 2, 1) if array.shape[1] > 1 else None
    return Patching(
        info=outcome.info(),
        target=outcome.target(result["target"]),
        base=float(result["base"]),
        source=float(result["source"]),
        **fields,
        **cells,
    )


def _target_ids(target: Any, subject: Subject) -> list[int]:
    if isinstance(target, Contrast):
        return [subject.vocabulary.id_of(token) for token in (target.token, target.against)]
    return [] if target is None else [subject.vocabulary.id_of(target)]
