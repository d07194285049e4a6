"""The effect of each write on a target."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Task
from ..engine.programs.attribution import attribute
from ..errors import InputError
from ..fitting.supply import Fitted
from ..results.interventions import Attribution
from ..support.selection import WRITE_PARTS
from ..text.resolving import resolve, resolve_source
from .editing import needs_for, source_positions
from .plan import Outcome, Plan
from .spelling import doubts_about
from .targets import absent_heads, tokens_of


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
) -> Plan[Attribution]:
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
        "target": [resolved.spell(token).id for token in tokens_of(target)],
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
        "absent_heads": absent_heads(subject, layers),
        "defined": fitted.defined_layers(method, layers),
    }
    doubts = doubts_about([(resolved, here, tokens_of(target))])
    needs = needs_for(True, heads)
    if method == "direct" or linear:
        needs.append("direct" if method == "direct" else "derivatives")
    # It keeps the states, two writes and the heads, and reads each state with each write removed.
    task = Task(attribute, arguments, 4 * (here + 1), 4 + heads * subject.architecture["heads"])
    return Plan("attribute", [task], context, [method], layers, needs, doubts)


def assemble_attribution(outcome: Outcome) -> Attribution:
    result = outcome.results[0]
    effects = outcome.numbers(result["effects"])
    effects[~np.array(outcome.context["defined"])] = np.nan
    parts = len(WRITE_PARTS)
    if effects.shape[1] > parts and "absent_heads" in outcome.context:
        effects[:, parts:][outcome.context["absent_heads"]] = np.nan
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
