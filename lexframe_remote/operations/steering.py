"""The smallest moves of a state that bring about another token, a phrase, or stated changes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ..backends.base import Task, task
from ..context import warn
from ..directions import DIRECTIONS, DirectionName
from ..edits.base import Edit
from ..engine.programs.phrases import steer_to_phrase
from ..engine.programs.steering import change, steer
from ..engine.types import Solver
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..methods import Anchors, Order, require_transport, resolve_method
from ..resolving.prompts import Resolved, resolve
from ..results.noise import CLEARANCE
from ..results.steering import Steering, allowed_misses
from ..support.selection import SOLVERS, finite_number, one_of, whole_number
from ..text.answers import Answer
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.targets import Tracked
from .directions import ChosenDirection, defined_layer
from .operation import Operation
from .plan import Facts, Outcome, Plan
from .spelling import spelling_checks
from .steered import AnySteered, assemble_steering
from .studied import NO_EDITS, Studied, needs_of_edits, require_no_function, studied_edits

if TYPE_CHECKING:
    from ..engine.programs.steering import How

StatedChanges: TypeAlias = Mapping[Tracked, float] | Iterable[tuple[Tracked, float]]
# From 0.01 to 1 times |x|, twelve to a decade.
STEERING_STEPS = np.geomspace(0.01, 1, 25).tolist()
MOST_CHANGES = 32
MOST_PHRASE_TOKENS = 32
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
        whole: Steer to all of ``toward``, an ``Answer`` or an exact string of up to 32 tokens. Each
            token that would not come by itself gets a move, at the position before it.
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
    whole: bool = False


@dataclass(frozen=True)
class ToSteer(Studied):
    """``phrase`` has the tokens to be written, and is empty unless they are steered to whole."""

    phrase: list[int]


class Steer(Operation[SteerOptions, PromptLike, ToSteer, AnySteered, Steering]):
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
        if options.whole and not isinstance(options.toward, str | Answer):
            raise InputError(
                'A whole word is steered to by its text. Give toward=lfr.Answer("Zagreb"), or '
                "--toward."
            )
        if options.changes is not None:
            if options.toward is not None or options.margin is not None:
                raise InputError("Stated changes take no token to steer toward, and no margin.")
            self.named, self.changes = _stated(options.changes)

    def check(self, given: PromptLike) -> ToSteer:
        options = self.options
        resolved = resolve(given, self.backend, positions=options.position, edits=options.edits)
        entry = self._to_write(resolved) if options.whole else self._to_move(resolved)
        require_no_function(entry.edits, "steering", "steer the unedited model")
        return entry

    def plan(self, entries: list[ToSteer]) -> Plan[AnySteered]:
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
        facts: Facts = {"fields": fields, "method": self.method, "prompt": entry.facts()}
        facts |= {"phrase": entry.phrase} if entry.phrase else {}
        return Plan(
            [self._task(entry, direction).sized(here + 1 + len(entry.phrase))],
            facts | {"changed": changed, "asked": self.changes, "margin": self.margin},
            self.settings,
            [self.layer],
            ["derivatives", *needs_of_edits(entries)],
            spelling_checks([(entry.resolved, here, [] if entry.phrase else self.named)]),
            direction.keep,
        )

    @staticmethod
    def assemble(outcome: Outcome[AnySteered]) -> list[Steering]:
        return [assemble_steering(outcome)]

    def _to_write(self, resolved: Resolved) -> ToSteer:
        backend, toward = self.backend, self.options.toward
        if resolved.position != len(resolved.prompt) - 1:
            raise InputError(
                "A whole word is written after the prompt's last token. Leave the position out, "
                "and end the prompt where the word is to stand."
            )
        if resolved.generation is not None and resolved.generation.edits:
            raise InputError(
                "This generation carries edits, whose positions count in its first prompt. Give "
                "its token ids, and those edits."
            )
        answer = Answer(toward, as_typed=True) if isinstance(toward, str) else toward
        assert isinstance(answer, Answer)
        text, phrase, _ = resolved.answer_ids(answer)
        if resolved.needs_space(text):
            warn(
                f"{text!r} is steered to as typed, though running text has a space before it. An "
                "Answer gets one."
            )
        most = min(MOST_PHRASE_TOKENS, backend.max_length - len(resolved.prompt))
        if len(phrase) > most:
            raise InputError(
                f"The phrase has {len(phrase):,} tokens, and {most} at most can be steered to "
                "after this prompt. Shorten it."
            )
        edits = studied_edits(resolved, backend, self.sources, len(phrase))
        return ToSteer(resolved, [], 0, edits, NO_EDITS, phrase)

    def _to_move(self, resolved: Resolved) -> ToSteer:
        backend = self.backend
        edits = studied_edits(resolved, backend, self.sources)
        tokens = list(map(resolved.spell, self.named))
        ids = [token.ids for token in tokens if self.changes]
        if any(len(members) > 1 for members in ids):
            raise InputError("A change is of one token, not of a set. List the set's tokens.")
        for (twice,) in (members for members in ids if ids.count(members) > 1):
            raise InputError(
                f"{backend.vocabulary.text(twice)!r} (token {twice}) is given two changes. Give "
                "each token one."
            )
        for whole in (token.first_of for token in tokens if token.first_of and not self.changes):
            warn(
                f"{whole!r} is several tokens, and only the first is steered to. For all of it, "
                "give whole=True (--whole)."
            )
        return ToSteer(resolved, tokens, 0, edits, NO_EDITS, [])

    def _task(self, entry: ToSteer, direction: ChosenDirection) -> Task[Any]:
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
        if phrase := entry.phrase:
            return task(
                steer_to_phrase, ids=ids, edits=edits, phrase=phrase, margin=self.margin, how=how
            )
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
