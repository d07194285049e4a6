"""The effect on a target of a source's state or write, put in each place in turn."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Subject, Task
from ..engine.programs.patching import patch
from ..results.interventions import Patching
from ..support.selection import PATCH_PARTS, one_of, resolve_layers
from ..text.resolving import resolve, resolve_source
from .editing import needs_for, source_positions
from .plan import Outcome, Plan, as_asked
from .spelling import doubts_about
from .targets import absent_heads, tokens_of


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
) -> Plan[Patching]:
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
        "target": [resolved.spell(token).id for token in tokens_of(target)],
    }
    fields = {"prompt": tokenized, "source_prompt": other, "part": part, "layers": chosen}
    context = {
        "fields": fields | {"positions": here, "source_positions": there},
        "absent_heads": absent_heads(subject, chosen),
        "method": "native",
    }
    doubts = doubts_about([(resolved, len(tokenized) - 1, tokens_of(target))])
    task = Task(patch, arguments, 4 * (len(tokenized) + len(other)))
    return Plan("patch", [task], context, needs=needs_for(part != "state", heads), doubts=doubts)


def assemble_patching(outcome: Outcome) -> Patching:
    result, fields = outcome.results[0], outcome.context["fields"]
    layers = np.array(fields["layers"])
    cells: dict[str, Any] = {}
    for name in ("effects", "kl"):
        array = outcome.numbers(result[name])[as_asked(fields["layers"])]
        array[layers == 0, 1 if fields["part"] == "state" else 0 :] = np.nan  # nothing writes there
        if array.shape[1] > 1 and "absent_heads" in outcome.context:
            array[:, 1:][outcome.context["absent_heads"]] = np.nan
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
