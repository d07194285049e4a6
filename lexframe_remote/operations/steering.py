"""The smallest move of a state that makes another token the top one, or changes some logits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ..backends.base import Task, task
from ..context import warn
from ..directions import DIRECTIONS, DirectionName
from ..edits.base import Edit
from ..edits.states import Add
from ..engine.programs.steering import change, steer
from ..engine.types import Solver
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..methods import Anchors, Order, require_transport, resolve_method
from ..resolving.prompts import resolve
from ..results.noise import CLEARANCE
from ..results.steering import Steering, allowed_misses, holds
from ..support.selection import SOLVERS, finite_number, one_of, whole_number
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.targets import Tracked
from .directions import ChosenDirection, defined_layer
from .operation import Operation
from .plan import Outcome, Plan, numbers
from .spelling import spelling_checks
from .studied import NO_EDITS, Studied, needs_of_edits, require_no_function, studied_edits
from .targets import target_of

if TYPE_CHECKING:
    from ..engine.programs.steering import How, Steered

StatedChanges: TypeAlias = Mapping[Tracked, float] | Iterable[tuple[Tracked, float]]
# From 0.01 to 1 times |x|, twelve to a decade.
STEERING_STEPS = np.geomspace(0.01, 1, 25).tolist()
MOST_CHANGES = 32
# Far past any model's logits, and far below what float32 can square.
LARGEST_CHANGE = 10**6


@dataclass(frozen=True, kw_only=True)
class SteerOptions:
    """Find the smallest move of one state that makes a token the top one. Gives a ``Steering``.

    The method gives the direction, and each step along it is judged by running the real model. No
    move is longer than the state. With ``edits``, use the result's edit together with them.

    Args:
        layer: Whose state is moved.
        toward: The token, by default the runner-up. Of a set it takes the likeliest.
        direction: "basis", "readout" or "fisher". The last harms the other tokens least, and
            reaches far words.
        solver: As for ``basis``.
        changes: In place of ``toward``: up to 32 tokens, each with a change to its centred logit.
        margin: The move ends this many nats past the flip. 0 takes the first of 25 steps, from 0.01
            to 1 times the state's norm, that flips. That is the default except for "fisher", which
            has 0.1.
    """

    layer: int
    toward: Tracked | None = None
    direction: DirectionName = "basis"
    order: Order = None
    method: str | None = None
    position: int | At = -1
    solver: Solver = "exact"
    top_k: int = 5
    anchors: Anchors = None
    changes: StatedChanges | None = None
    margin: float | None = None
    edits: Sequence[Edit] = ()


class Steer(Operation[SteerOptions, PromptLike, Studied, "Steered", Steering]):
    kind, title = "steer", "Steering"

    def check_options(self, options: SteerOptions) -> None:
        self.method = require_transport(resolve_method(options.method, options.order), "directions")
        self.settings = resolve_settings(self.backend, [self.method], anchors=options.anchors)
        solver = one_of(options.solver, SOLVERS, "solver")
        self.direction = one_of(options.direction, DIRECTIONS, "direction")
        self.solver = solver if DIRECTIONS[self.direction].has_solver else None
        self.layer = defined_layer(self.supplier, options.layer, self.method)
        self.top_k = whole_number(options.top_k, "top_k", 1, self.backend.vocabulary.size)
        self.margin = DIRECTIONS[self.direction].margin
        if options.margin is not None:
            self.margin = finite_number(options.margin, "The margin", 0)
        self.named: list[Tracked] = [] if options.toward is None else [options.toward]
        self.changes: list[float] = []
        if options.changes is not None:
            if options.toward is not None or options.margin is not None:
                raise InputError("Stated changes take no token to steer toward, and no margin.")
            self.named, self.changes = _stated(options.changes)

    def check(self, given: PromptLike) -> Studied:
        options, backend = self.options, self.backend
        resolved = resolve(given, backend, positions=options.position, edits=options.edits)
        edits = studied_edits(resolved, backend, self.sources)
        require_no_function(edits, "steering", "steer the unedited model")
        tokens = list(map(resolved.spell, self.named))
        ids = [token.ids for token in tokens if self.changes]
        if any(len(members) > 1 for members in ids):
            raise InputError("A change is of one token, not of a set. List the set's tokens.")
        for (twice,) in (members for members in ids if ids.count(members) > 1):
            raise InputError(
                f"{backend.vocabulary.text(twice)!r} (token {twice}) is given two changes. Give "
                "each token one."
            )
        return Studied(resolved, tokens, 0, edits, NO_EDITS)

    def plan(self, entries: list[Studied]) -> Plan[Steered]:
        (entry,) = entries
        direction = ChosenDirection(self.backend, self.direction, self.solver)
        here = entry.resolved.position
        fields = {
            "prompt": entry.resolved.prompt,
            "position": here,
            "layer": self.layer,
            "solver": self.solver,
            "direction": self.direction,
            "steps": STEERING_STEPS,
        }
        changed = [members[0] for members in entry.sets() if self.changes]
        facts = {"fields": fields, "method": self.method, "prompt": entry.facts()}
        return Plan(
            [self._task(entry, direction).sized(here + 1)],
            facts | {"changed": changed, "asked": self.changes, "margin": self.margin},
            self.settings,
            [self.layer],
            ["derivatives", *needs_of_edits(entries)],
            spelling_checks([(entry.resolved, here, self.named)]),
            direction.keep,
        )

    @staticmethod
    def assemble(outcome: Outcome[Steered]) -> list[Steering]:
        (answer,), facts, vocabulary = outcome.answers, outcome.facts, outcome.vocabulary
        if (steps := answer["steps"]) is None:
            raise InputError(
                f"{vocabulary.text(answer['top'])!r} is already the model's top token. "
                "Steer toward another."
            )
        fields = facts["fields"] | {"steps": steps.get("lengths", facts["fields"]["steps"])}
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
        steering = Steering(
            info=outcome.info(facts.get("prompt"), derivatives=answer["derivatives"]),
            target=target_of(
                vocabulary, [[answer["toward"]], [answer["top"]]][: 1 if changed else 2]
            ),
            flipped=flipped,
            step=step if flipped or changed else np.nan,
            side=float(sides[index]) if flipped or changed else np.nan,
            kl=float(steps["kl"][index]) if "kl" in steps else np.nan,
            old_top_probability=float(steps["old_top"][index]) if "old_top" in steps else np.nan,
            edit=Add(
                fields["layer"], step * steps["unit"], position=fields["position"], label=label
            ),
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
        if changed and not steering.met:
            warn(steering.verdict)
        return [steering]

    def _task(self, entry: Studied, direction: ChosenDirection) -> Task[Steered]:
        ids = entry.resolved.ids[: entry.resolved.position + 1]
        edits = entry.edits.sent()
        tokens = [token for members in entry.sets() for token in members]
        how: How = {
            "layer": self.layer,
            "method": self.method,
            "direction": direction.settings(),
            "steps": STEERING_STEPS,
            "top_k": self.top_k,
            "clearance": CLEARANCE,
        }
        if not self.changes:
            return task(steer, ids=ids, edits=edits, members=tokens, margin=self.margin, how=how)
        # The search aims well inside what counts as met.
        within = (allowed_misses(np.array(self.changes)) / 4).tolist()
        return task(
            change,
            ids=ids,
            edits=edits,
            tokens=tokens,
            changes=self.changes,
            within=within,
            how=how,
        )


def _stated(changes: StatedChanges) -> tuple[list[Tracked], list[float]]:
    try:
        tokens, amounts = zip(
            *(changes.items() if isinstance(changes, Mapping) else changes), strict=True
        )
    except (TypeError, ValueError):
        raise InputError(
            'Changes map tokens to numbers, as in {" Paris": -4}. Give some.'
        ) from None
    if len(tokens) > MOST_CHANGES:
        raise InputError(f"There are {len(tokens):,} changes. Give {MOST_CHANGES} at most.")
    asked = [
        finite_number(amount, f"The change of {token!r}")
        for token, amount in zip(tokens, amounts, strict=True)
    ]
    if not 0 < max(map(abs, asked)) <= LARGEST_CHANGE:
        raise InputError(
            f"The largest change is {max(asked, key=abs):g} logits. Give one that is not 0, and "
            f"none above {LARGEST_CHANGE:,}."
        )
    return list(tokens), asked
