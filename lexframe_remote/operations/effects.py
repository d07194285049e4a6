"""Attribution and patching: the effect of components on a target."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Subject
from ..errors import InputError
from ..fitting.supply import Fitted
from ..results.interventions import Attribution, Patching
from ..support.selection import PATCH_PARTS, WRITE_PARTS, one_of, resolve_layers
from ..text.edits import Contrast
from ..text.resolving import resolve, resolve_source
from .editing import source_positions
from .plan import Outcome, Plan, as_asked
from .spelling import doubts_about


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
    resolved = resolve(prompt, subject, positions=position)
    here, other, there = resolved.position, None, None
    if source is not None:
        other, chosen = resolve_source(source, subject, source_position)
        chosen = resolved.selection if chosen is None else chosen
        there = source_positions(chosen, chosen, 1, len(resolved.prompt), len(other.prompt))[0]
    elif source_position is not None:
        raise InputError("A source position needs a source prompt. Give source= too.")
    layers = list(range(1, subject.depth + 1))
    arguments = {
        "ids": resolved.ids[: here + 1],
        "position": here,
        "target": [resolved.spell(token).id for token in _tokens_of(target)],
        "method": method,
        "linear": bool(linear),
        "heads": bool(heads),
        "source": other and other.ids,
        "source_position": there,
    }
    context = {
        "fields": {
            "prompt": resolved.prompt,
            "source": other and other.prompt,
            "position": here,
            "linear": bool(linear),
        },
        "method": method,
        "defined": fitted.defined_layers(method, layers),
    }
    doubts = doubts_about([(resolved, here, _tokens_of(target))])
    return Plan("attribute", [("attribute", arguments)], context, [method], layers, doubts)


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
        embedding=float(result["embedding"]) if "embedding" in result else None,
        bias=float(result["bias"]) if "bias" in result else None,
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
    resolved = resolve(prompt, subject, positions=positions)
    origin, chosen_in_source = resolve_source(source, subject, chosen_in_source)
    tokenized, other, here = resolved.prompt, origin.prompt, resolved.positions
    there = source_positions(
        chosen_in_source, resolved.selection, len(here), len(tokenized), len(other)
    )
    chosen = resolve_layers(layers, subject.depth)
    arguments = {
        "ids": resolved.ids,
        "source": origin.ids,
        "positions": here,
        "source_positions": there,
        "layers": sorted(set(chosen)),
        "part": one_of(part, PATCH_PARTS, "part"),
        "heads": bool(heads),
        "target": [resolved.spell(token).id for token in _tokens_of(target)],
    }
    fields = {"prompt": tokenized, "source_prompt": other, "part": part, "layers": chosen}
    context = {
        "fields": fields | {"positions": here, "source_positions": there},
        "method": "native",
    }
    doubts = doubts_about([(resolved, len(tokenized) - 1, _tokens_of(target))])
    return Plan("patch", [("patch", arguments)], context, [], chosen, doubts)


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


def _tokens_of(target: Any) -> list[Any]:
    if isinstance(target, Contrast):
        return [target.token, target.against]
    return [] if target is None else [target]
