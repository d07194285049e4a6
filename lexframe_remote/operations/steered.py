"""From the engine's answer to a ``Steering``: of one move, or of all those that write a phrase."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, Union, cast

import numpy as np

from ..context import warn
from ..edits.states import Add
from ..errors import InputError
from ..results.steering import Steering, holds
from ..text.prompts import Tokenized
from .plan import Facts, Outcome, numbers
from .targets import target_of

if TYPE_CHECKING:
    from ..engine.programs.phrases import SteeredPhrase
    from ..engine.programs.steering import Steered

AnySteered: TypeAlias = Union["Steered", "SteeredPhrase"]


def assemble_steering(outcome: Outcome[AnySteered]) -> Steering:
    (answer,) = outcome.answers
    if "phrase" in outcome.facts:
        steering = _of_phrase(outcome, cast("SteeredPhrase", answer))
    else:
        steering = _of_move(outcome, cast("Steered", answer), outcome.facts["fields"])
    if (steering.moves or len(steering.changes)) and not steering.met:
        warn(steering.verdict)
    return steering


def _of_phrase(outcome: Outcome[AnySteered], answer: SteeredPhrase) -> Steering:
    vocabulary = outcome.vocabulary
    phrase, fields = outcome.facts["phrase"], outcome.facts["fields"]
    text, written = vocabulary.decode(phrase), vocabulary.decode(answer["written"])
    if not answer["moves"]:
        raise InputError(f"The model writes {text!r} already. Steer toward something else.")
    prompt, moves = fields["prompt"], []
    for place, move in answer["moves"].items():
        ids = prompt.ids.tolist() + phrase[:place]
        so_far = prompt.text + vocabulary.decode(phrase[:place])
        longer = Tokenized(so_far, ids, vocabulary.texts(ids), prompt.columns)
        own = {"prompt": longer, "position": len(ids) - 1}
        moves.append(_of_move(outcome, move, fields | own))
    edit = Add(
        fields["layer"],
        by_position=[move.edit.vector for move in moves],
        position=[move.position for move in moves],
        label=f"steers toward {text!r}",
    )
    flipped = written.startswith(text) and all(move.flipped for move in moves)
    return replace(
        moves[0],
        prompt=prompt,
        position=fields["position"],
        edit=edit,
        flipped=flipped,
        step=float(np.max([move.step for move in moves])) if flipped else np.nan,
        side=sum(move.side for move in moves) if flipped else np.nan,
        kl=sum(move.kl for move in moves),
        margin=min(move.margin for move in moves),
        rounds=sum(move.rounds for move in moves),
        phrase=text,
        phrase_ids=phrase,
        phrase_tokens=vocabulary.texts(phrase),
        written=written,
        written_ids=np.array(answer["written"]),
        written_tokens=vocabulary.texts(answer["written"]),
        moves=tuple(moves),
    )


def _of_move(outcome: Outcome[AnySteered], answer: Steered, fields: Facts) -> Steering:
    facts, vocabulary = outcome.facts, outcome.vocabulary
    if (steps := answer["steps"]) is None:
        raise InputError(
            f"{vocabulary.text(answer['top'])!r} is already the model's top token. "
            "Steer toward another."
        )
    fields = fields | {"steps": steps.get("lengths", fields["steps"])}
    margins, sides = numbers(steps["margins"]), numbers(steps["sides"])
    margin, changed = facts.get("margin", 0), facts.get("changed", [])
    flips = holds(margins, answer.get("least_margin", 0.0))
    index = answer.get(
        "chosen", int(flips.argmax() if flips.any() and not margin else margins.argmax())
    )
    step, ids = fields["steps"][index], steps["ids"][[0, index + 1]].numpy()
    flipped = bool(ids[0, 0] != ids[1, 0] if changed else flips[index])
    label = f"steers toward {vocabulary.text(answer['toward'])!r}"
    if changed:
        pairs = zip(changed, facts["asked"], strict=True)
        label = "steers " + ", ".join(f"{vocabulary.text(t)!r} by {by:+g}" for t, by in pairs)
    return Steering(
        info=outcome.info(facts.get("prompt"), derivatives=answer["derivatives"]),
        target=target_of(vocabulary, [[answer["toward"]], [answer["top"]]][: 1 if changed else 2]),
        flipped=flipped,
        step=step if flipped or changed else np.nan,
        side=float(sides[index]) if flipped or changed else np.nan,
        kl=float(steps["kl"][index]) if "kl" in steps else np.nan,
        old_top_probability=float(steps["old_top"][index]) if "old_top" in steps else np.nan,
        edit=Add(fields["layer"], step * steps["unit"], position=fields["position"], label=label),
        sides=sides,
        margins=margins,
        ids=ids,
        tokens=vocabulary.texts(ids),
        probs=numbers(steps["probs"][[0, index + 1]]),
        margin=float(margins[index]),
        asked_margin=margin,
        noise=answer.get("noise", np.nan),
        least_margin=answer.get("least_margin", 0.0),
        rounds=answer.get("rounds", 1),
        changed_ids=np.array(changed, dtype=np.int64),
        changed_tokens=np.array(list(map(vocabulary.text, changed)), dtype=object),
        asked_changes=np.array(facts.get("asked", []), dtype=float),
        changes=numbers(answer["changes"]) if changed else np.empty(0),
        **fields,
    )
