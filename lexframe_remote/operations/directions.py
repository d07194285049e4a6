"""Readouts, basis vectors and steering."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.base import Subject, Task
from ..engine.programs.directions import directions, steer
from ..engine.types import Answer, Program
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..fitting.supply import Fitted
from ..results.interventions import Steering
from ..results.vectors import Directions
from ..support.methods import require_transport
from ..support.selection import (
    DIRECTIONS,
    SOLVERS,
    one_of,
    resolve_index,
    resolve_layers,
    whole_number,
)
from ..text.edits import Add
from ..text.resolving import Resolved, listed_tokens, resolve
from .plan import Outcome, Plan, Result, as_asked
from .spelling import doubts_about
from .targets import target_of

# From 0.01 to 1 times |x|, twelve to a decade.
STEERING_STEPS = np.geomspace(0.01, 1, 25).tolist()
# Past this width, sending the Gram matrix's inverse costs more than the server's making it.
WIDEST_TRAVELLING_GRAM = 1024


def plan_directions(
    fitted: Fitted,
    prompt: Any,
    tokens: Any,
    method: str,
    layers: Any,
    position: Any,
    solver: str | None,
    anchors: Any,
) -> Plan[Directions]:
    resolved = resolve(prompt, fitted.subject, positions=position)
    arguments, fields = at_state(resolved, require_transport(method, "directions"))
    tokens = listed_tokens(tokens)
    ids = [each for token in tokens for each in resolved.spell(token).ids]
    if len(ids) > len(tokens):
        raise InputError("A direction is of one token, not of a set. List the set's tokens.")
    if not ids:
        raise InputError("No token is given. Give at least one.")
    chosen = resolve_layers(layers, fitted.subject.depth)
    arguments |= {"tokens": ids, "layers": sorted(set(chosen)), "solver": solver}
    fields |= {
        "kind": "basis" if solver else "readout",
        "solver": solver,
        "layers": chosen,
        "ids": ids,
    }
    context = {"fields": fields, "method": method, "defined": fitted.defined_layers(method, chosen)}
    doubts = doubts_about([(resolved, resolved.position, tokens)])
    plan: Plan[Directions] = Plan(
        "directions", [], context, [method], chosen, ["derivatives"], doubts
    )
    return _completed(plan, directions, arguments, fitted.subject, anchors)


def assemble_directions(outcome: Outcome) -> Directions:
    fields = outcome.context["fields"]
    order = as_asked(fields["layers"])
    vectors = outcome.numbers(outcome.results[0]["vectors"])[order]
    vectors[~np.array(outcome.context["defined"])] = np.nan
    tokens = outcome.vocabulary.texts(fields["ids"])
    return Directions(info=outcome.info(), tokens=tokens, vectors=vectors, **fields)


def plan_steering(
    fitted: Fitted,
    prompt: Any,
    toward: Any,
    layer: int,
    direction: str,
    method: str,
    position: Any,
    solver: str,
    top_k: int,
    anchors: Any,
) -> Plan[Steering]:
    resolved = resolve(prompt, fitted.subject, positions=position)
    arguments, fields = at_state(resolved, require_transport(method, "directions"))
    vocabulary = fitted.subject.vocabulary
    one_of(solver, SOLVERS, "solver")
    is_basis = one_of(direction, DIRECTIONS, "direction") == "basis"
    shared = {
        "layer": defined_layer(fitted, layer, method),
        "solver": solver if is_basis else None,
    }
    arguments |= shared | {
        "members": [] if toward is None else list(resolved.spell(toward).ids),
        "steps": STEERING_STEPS,
        "top_k": whole_number(top_k, "top_k", 1, vocabulary.size),
    }
    fields |= shared | {"direction": direction, "steps": STEERING_STEPS}
    context = {"fields": fields, "method": method}
    doubts = doubts_about([(resolved, resolved.position, [toward])])
    plan: Plan[Steering] = Plan(
        "steer", [], context, [method], [arguments["layer"]], ["derivatives"], doubts
    )
    return _completed(plan, steer, arguments, fitted.subject, anchors)


def assemble_steering(outcome: Outcome) -> Steering:
    result, fields = outcome.results[0], outcome.context["fields"]
    if result["toward"] == result["top"]:
        raise InputError(
            f"{outcome.vocabulary.text(result['top'])!r} is already the model's top token. "
            "Steer toward another."
        )
    margins, sides = outcome.numbers(result["margins"]), outcome.numbers(result["sides"])
    flipped = bool((margins > 0).any())
    index = int((margins > 0).argmax() if flipped else margins.argmax())
    step = fields["steps"][index]
    ids = result["ids"][[0, index + 1]].numpy()
    return Steering(
        info=outcome.info(),
        target=target_of(outcome, [[result["toward"]], [result["top"]]]),
        flipped=flipped,
        step=step if flipped else np.nan,
        side=float(sides[index]) if flipped else np.nan,
        edit=Add(fields["layer"], step * result["unit"], position=fields["position"]),
        sides=sides,
        margins=margins,
        ids=ids,
        tokens=outcome.vocabulary.texts(ids),
        probs=outcome.numbers(result["probs"][[0, index + 1]]),
        **fields,
    )


def _completed(
    plan: Plan[Result], program: Program, arguments: dict[str, Any], subject: Subject, anchors: Any
) -> Plan[Result]:
    """A basis needs the inverse of the unembedding's Gram matrix, which is made once."""
    key = arguments["solver"] and subject.identity().key()
    is_kept = not subject.is_remote or subject.width <= WIDEST_TRAVELLING_GRAM
    gram = {"inverse": subject.gram_inverse.get(key), "return": is_kept}

    def keep(answers: list[Answer]) -> None:
        if "gram_inverse" in answers[0]:
            subject.gram_inverse = {key: answers[0].pop("gram_inverse")}

    settings = resolve_settings(subject, plan.methods, anchors=anchors)
    return replace(
        plan,
        settings=settings,
        tasks=[Task(program, arguments | {"gram": gram}, len(arguments["ids"]))],
        keep=keep,
    )


def at_state(prompt: Resolved, method: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The program's arguments, and the result's fields, that name one state."""
    here = prompt.position
    arguments = {"ids": prompt.ids[: here + 1], "position": here, "method": method}
    return arguments, {"prompt": prompt.prompt, "position": here}


def defined_layer(fitted: Fitted, layer: int, method: str) -> int:
    found = resolve_index(layer, fitted.subject.depth + 1, "layer")
    if not fitted.defined_layers(method, [found])[0]:
        raise InputError(f"The {method} lens has no map for layer {found}. Choose another layer.")
    return found
