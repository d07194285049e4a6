"""Bring a job of an earlier format up to date, so that assembling knows of one format alone."""

from __future__ import annotations

from typing import Any

from .plan import Facts, Outcome

# What a prompt of a reading or a score did not yet say of itself.
PROMPT_DEFAULTS: Facts = {
    "first_of": (),
    "has_target": False,
    "position_names": (),
    "contrasts": None,
    "against": None,
}


def upgrade(kind: str, outcome: Outcome[Any]) -> None:
    """In place. A job of today's format stays as it is."""
    kind, facts = kind.removesuffix("_many"), outcome.facts
    if kind in ("attribute", "patch") and "batches" not in facts:
        _as_one_batch(facts, outcome.answers[0])
    if kind == "generate" and "batches" not in facts:
        facts |= {"batches": [[0]], "prompts": [{"fields": facts["fields"]}]}
        outcome.answers[0]["replies"] = [outcome.answers[0]["ids"]]
    facts.setdefault("words_only", False)
    for prompt in facts.get("prompts", ()):
        prompt |= PROMPT_DEFAULTS | prompt
    for answer in outcome.answers:
        if kind in ("read", "compare", "score") and "methods" not in answer:
            answer["methods"] = {method: answer.pop(method) for method in facts["defined"]}
            answer["unedited"] = None
        if kind == "steer" and "steps" not in answer:
            answer["steps"] = dict(answer) if "unit" in answer else None
            answer.setdefault("derivatives", [])


def _as_one_batch(facts: Facts, answer: Facts) -> None:
    """A job of format version 1 holds one prompt, and its answer has no axis of prompts."""
    facts |= {"batches": [[0]], "prompts": [{"fields": facts["fields"]}], "absent_heads": False}
    facts["layers"] = facts["fields"].pop("layers", None)
    answer |= {"targets": [[[token] for token in answer["target"]]], "top": [None]}
    batched = ("base", "source") if "kl" in answer else ("base", "effects")
    answer |= {name: answer[name][None] for name in batched}
