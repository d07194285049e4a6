"""The result of steering."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..directions import DIRECTIONS, DirectionName
from ..edits import Add
from ..support.records import JsonObject, storable
from ..text.positions import common_start
from ..text.prompts import Tokenized
from .base import Info, Result, Row
from .interventions import Target
from .noise import CLEARANCE, known_noise

TOLERANCE = 0.02
# In half precision, the worst of several changes may miss by this many times the noise.
NOISES_MISSED = 3


def allowed_misses(asked: np.ndarray) -> np.ndarray:
    """A share of each change or, for a token that is to stay, of the largest one."""
    return TOLERANCE * np.where(asked == 0, np.abs(asked).max(), np.abs(asked))


def holds(margins: np.ndarray | float, least: float) -> np.ndarray:
    """Whether each is a flip. The engine compares in float32."""
    return np.asarray((margins > 0) & (margins >= float(np.float32(least))))


def _none() -> np.ndarray:
    return np.empty(0)


@storable
@dataclass(frozen=True, eq=False)
class Steering(Result):
    """A search along one direction, toward ``target``'s first token and from its second.

    Of a ``whole`` phrase, ``step`` is its longest move's and ``margin`` its least; ``side``, ``kl``
    and ``rounds`` are sums. The target, the steps tried and the top tokens are its first move's.

    Attributes:
        edit: The ``Add`` that makes the flip, or else the move that came closest. Of a phrase it
            has all moves, at their positions.
        flipped: Whether the top token changed. Of a phrase, whether ``written`` starts with it.
        phrase, phrase_ids, phrase_tokens: What was to be written whole.
        written, written_ids, written_tokens: What the model writes under the edits and the moves,
            greedily, in as many tokens.
        moves: A ``Steering`` for each of the phrase's tokens that needs one, up to any that fails.
        step: The norm of the flip's move over the state's. It is NaN without a flip.
        side: The flip's side effect: the KL among all tokens but the new and the old top one,
            renormalised. The paper gives no formula for it.
        kl: The edit's KL among all tokens but the one raised, so it counts the old top token's
            fall.
        margin, old_top_probability: After the edit. A margin is the token's log-probability less
            its best rival's.
        steps, sides, margins: Of each step that was tried.
        ids, tokens, probs: The top tokens, [before and after, k].
        changed_ids, changed_tokens, asked_changes, changes: With stated changes, those asked for
            and achieved. ``side`` and ``kl`` then leave out the changed tokens, and margins are of
            the first.
        least_margin: What a flip needs so that the model's own rounding cannot undo it.
        rounds: How often the direction was found anew.
        position, layer, direction, solver, asked_margin: As in the call.
    """

    info: Info
    prompt: Tokenized
    position: int
    layer: int
    target: Target
    direction: DirectionName
    solver: str | None
    flipped: bool
    step: float
    side: float
    edit: Add
    steps: np.ndarray
    sides: np.ndarray
    margins: np.ndarray
    ids: np.ndarray
    tokens: np.ndarray
    probs: np.ndarray
    kl: float = np.nan
    old_top_probability: float = np.nan
    margin: float = np.nan
    asked_margin: float = 0.0
    rounds: int = 1
    changed_ids: np.ndarray = field(default_factory=_none)
    changed_tokens: np.ndarray = field(default_factory=_none)
    asked_changes: np.ndarray = field(default_factory=_none)
    changes: np.ndarray = field(default_factory=_none)
    noise: float = np.nan
    least_margin: float = 0.0
    phrase: str | None = None
    phrase_ids: np.ndarray = field(default_factory=_none)
    phrase_tokens: np.ndarray = field(default_factory=_none)
    written: str | None = None
    written_ids: np.ndarray = field(default_factory=_none)
    written_tokens: np.ndarray = field(default_factory=_none)
    moves: tuple[Steering, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noise", known_noise(self.noise, self.info.dtype))

    @property
    def edits(self) -> list[Add]:
        """An ``Add`` for each token that needs one. Together they do what ``edit`` does."""
        return [move.edit for move in self.moves or [self]]

    @property
    def reached(self) -> int:
        """How many of a phrase's tokens the model writes before it strays."""
        agreeing = common_start(self.phrase_ids.tolist(), self.written_ids.tolist())
        return len(self.phrase_ids) if self.flipped else agreeing

    @property
    def is_under_noise(self) -> bool:
        """Whether the stated changes are too small to tell from rounding, and so were not tried."""
        return bool(len(self.changes) and np.abs(self.asked_changes).max() < CLEARANCE * self.noise)

    @property
    def met(self) -> bool:
        """Whether it flipped by the margin asked for, or made each change within 2% or noise."""
        if len(self.changes):
            misses = np.abs(self.changes - self.asked_changes)
            blurred = np.minimum(NOISES_MISSED * self.noise, np.abs(self.asked_changes).max() / 2)
            allowed = np.fmax(allowed_misses(self.asked_changes), blurred)
            return bool((misses <= allowed).all()) and not self.is_under_noise
        return self.flipped and not self.margin < np.float32(self.asked_margin)

    @property
    def verdict(self) -> str:
        """How far it got, and what to try if that is not far enough."""
        advice = "Try another layer."
        if not DIRECTIONS[self.direction].spares_others:
            advice = "The direction fisher reaches further (--direction fisher)."
        rounding = f"the noise of {self.info.dtype}, which is {self.noise:.2g} logits"
        if self.is_under_noise:
            return (
                f"The changes lie under twice {rounding}, so no move was made. Ask for larger "
                "ones, or run the model in float32."
            )
        if len(self.changes) and self.met:
            is_coarser = NOISES_MISSED * self.noise > allowed_misses(self.asked_changes).min()
            within = f"{NOISES_MISSED} times {rounding}" if is_coarser else f"{TOLERANCE:.0%}"
            return f"The changes are met within {within}, at a step of {self.step:.3f} |x|."
        if len(self.changes):
            pairs = zip(self.changes, self.asked_changes, strict=True)
            reached = ", ".join(f"{got:+.2f} of {asked:+g}" for got, asked in pairs)
            return f"The changes are not met by a move up to |x|. It got {reached}. {advice}"
        if self.moves and not self.flipped and self.written == self.phrase:
            return f"The model writes {self.phrase!r}, but {rounding}, may undo that. {advice}"
        if self.moves and not self.flipped:
            return (
                f"The model writes {self.written!r}, not {self.phrase!r}: {self.reached} of its "
                f"{len(self.phrase_ids)} tokens. {advice}"
            )
        if not self.flipped:
            return f"It did not flip at any step up to |x|. The closest step is shown. {advice}"
        flip = f"Flipped at a step of {self.step:.3f} |x|, with side {self.side:.3f} nats."
        if self.moves:
            flip = (
                f"The model writes {self.phrase!r}. Moves for {len(self.moves)} of its "
                f"{len(self.phrase_ids)} tokens, of up to {self.step:.3f} |x|, have side "
                f"{self.side:.3f} nats in all."
            )
        elif self.least_margin > self.asked_margin:
            flip += f" In {self.info.dtype} it needs a margin of {self.least_margin:.2g} to hold."
        short = f" Its margin is {self.margin:.2f}, short of {self.asked_margin:g}. {advice}"
        return flip if self.met else flip + short

    def rows(self) -> Iterator[Row]:
        """One for each step, or for each stated change. Those of a phrase name their token."""
        if self.moves:
            for move in self.moves:
                place = {"position": move.position, "token": move.target.tokens[0]}
                yield from (place | row for row in move.rows())
            return
        changed = zip(self.changed_tokens, self.asked_changes, self.changes, strict=True)
        for token, asked, achieved in changed:
            yield {"token": token, "asked": float(asked), "change": float(achieved)}
        by_step = np.stack([self.steps, self.margins, self.sides], 1).tolist()
        for step, margin, side in () if len(self.changes) else by_step:
            yield {
                "step": step,
                "flipped": bool(holds(margin, self.least_margin)),
                "margin": margin,
                "side": side,
            }

    def to_json(self) -> JsonObject:
        whole = super().to_json() | {"met": self.met, "verdict": self.verdict}
        if self.moves:
            whole["reached"] = self.reached
        if self.edit.label is None:  # of format version 3 or earlier, whose JSON stays as it was
            size = f"<norm {np.linalg.norm(self.edit.vector):.6g}>"
            whole["edit"] = f"Add(layer={self.layer}, vector={size}, position={self.position})"
        return whole
