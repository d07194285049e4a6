"""Continuations under edits."""

from __future__ import annotations

import secrets
from typing import Any

from ..backends.base import Subject, Task
from ..engine.programs.generation import generate
from ..errors import InputError
from ..results.interventions import Generation
from ..support.selection import finite_number, whole_number
from ..text.edits import describe_edit
from ..text.resolving import resolve
from .editing import Extent, compile_edits
from .plan import Outcome, Plan


def plan_generation(
    subject: Subject,
    prompt: Any,
    edits: Any,
    max_new_tokens: int,
    temperature: float,
    seed: int | None,
) -> Plan[Generation]:
    resolved = resolve(prompt, subject, edits=edits)
    if resolved.generation is not None and resolved.generation.edits:
        raise InputError(
            "This generation carries edits, whose positions count in its first prompt. "
            "Generate from that prompt again, with more new tokens."
        )
    tokenized, listed = resolved.prompt, resolved.edits
    count = whole_number(max_new_tokens, "max_new_tokens")
    most = subject.max_length
    if len(tokenized) + count > most:
        raise InputError(
            f"The prompt's {len(tokenized)} tokens and {count} new ones pass the model's length of "
            f"{most}. Ask for fewer."
        )
    temperature = finite_number(temperature, "temperature", 0)
    if seed is not None:
        seed = whole_number(seed, "seed", 0, 2**63 - 1)
    elif temperature > 0:
        seed = secrets.randbits(32)  # recorded, so that the sample can be drawn again
    compiled = compile_edits(listed, Extent(tokenized, len(tokenized) + count), subject)
    arguments = {
        "ids": resolved.ids,
        "edits": compiled.for_sequence(0),
        "functions": compiled.functions,
        "max_new_tokens": count,
        "temperature": temperature,
        "seed": seed or 0,
        "stop_ids": subject.stop_ids(),
    }
    fields = {"prompt": tokenized, "edits": tuple(listed), "temperature": temperature, "seed": seed}
    return Plan(
        "generate",
        [Task(generate, arguments, len(tokenized) + count)],
        {"fields": fields},
        needs=compiled.needs(),
    )


def assemble_generation(outcome: Outcome) -> Generation:
    ids, fields = outcome.results[0]["ids"], outcome.context["fields"]
    return Generation(
        info=outcome.info(edits=tuple(map(describe_edit, fields["edits"]))),
        text=outcome.vocabulary.decode(ids),
        ids=ids,
        tokens=outcome.vocabulary.texts(ids),
        **fields,
    )
