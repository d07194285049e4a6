"""The results of attribution, patching, steering and generation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..edits import Add, Edit
from ..selection import WRITE_PARTS
from .base import Frozen, Info, Plottable, Result, Tokenized, jsonable


@dataclass(frozen=True, eq=False)
class Target(Frozen):
    """One token, measured against the mean logit, or a contrast of two."""

    ids: np.ndarray | Any
    tokens: np.ndarray

    def to_json(self) -> dict[str, Any]:
        return jsonable({"ids": self.ids, "tokens": self.tokens})


@dataclass(frozen=True, eq=False)
class Attribution(Plottable):
    """How much each write adds to the target. ``base`` is the target at the model's output."""

    info: Info
    prompt: Tokenized
    source: Tokenized | None
    position: int
    target: Target
    linear: bool
    base: float
    layers: np.ndarray  # 1..L
    effects: np.ndarray  # [layer, part]
    head_effects: np.ndarray | None  # [layer, head]
    parts: tuple[str, ...] = WRITE_PARTS

    def rows(self) -> Iterator[dict[str, Any]]:
        for i, layer in enumerate(self.layers.tolist()):
            for part, effect in zip(self.parts, self.effects[i].tolist(), strict=True):
                yield {"layer": layer, "part": part, "head": None, "effect": effect}
            for head, effect in enumerate(
                [] if self.head_effects is None else self.head_effects[i]
            ):
                yield {"layer": layer, "part": "head", "head": head, "effect": float(effect)}


@dataclass(frozen=True, eq=False)
class Patching(Plottable):
    """The change at the last position when one place takes the source's state or write.

    ``base`` and ``source`` are the target's values for the two prompts, unpatched.
    """

    info: Info
    prompt: Tokenized
    source_prompt: Tokenized
    target: Target
    part: str
    base: float
    source: float
    layers: np.ndarray
    positions: np.ndarray
    source_positions: np.ndarray
    effects: np.ndarray  # [layer, position]: patched minus base
    kl: np.ndarray  # [layer, position]: from the unpatched output to the patched
    head_effects: np.ndarray | None  # [layer, position, head]
    head_kl: np.ndarray | None

    def rows(self) -> Iterator[dict[str, Any]]:
        for i, j in np.ndindex(self.effects.shape):
            position = int(self.positions[j])
            cells: list[Any] = [(self.part, None, self.effects[i, j], self.kl[i, j])]
            if self.head_effects is not None and self.head_kl is not None:
                pairs = zip(self.head_effects[i, j], self.head_kl[i, j], strict=True)
                cells += [("head", head, *pair) for head, pair in enumerate(pairs)]
            for part, head, effect, kl in cells:
                yield {
                    "layer": int(self.layers[i]),
                    "position": position,
                    "input_token": self.prompt.tokens[position],
                    "part": part,
                    "head": head,
                    "effect": float(effect),
                    "kl": float(kl),
                }


@dataclass(frozen=True, eq=False)
class Steering(Result):
    """A sweep of steps, in units of |x|, toward ``target``'s first token and from its second.

    ``step`` and ``side`` are those of the first flip, and NaN if there is none. ``edit`` makes
    that move, or else the one that came closest.
    """

    info: Info
    prompt: Tokenized
    position: int
    layer: int
    target: Target
    direction: str
    solver: str | None
    flipped: bool
    step: float
    side: float
    edit: Add
    # [step]; a margin is the token's log-probability minus its best rival's
    steps: np.ndarray
    sides: np.ndarray
    margins: np.ndarray
    # [before and after, k]
    ids: np.ndarray
    tokens: np.ndarray
    probs: np.ndarray

    def rows(self) -> Iterator[dict[str, Any]]:
        for step, margin, side in np.stack([self.steps, self.margins, self.sides], 1).tolist():
            yield {"step": step, "flipped": margin > 0, "margin": margin, "side": side}


@dataclass(frozen=True, eq=False)
class Generation(Result):
    """A continuation. ``text``, ``ids`` and ``tokens`` leave the prompt out."""

    info: Info
    prompt: Tokenized
    text: str
    ids: np.ndarray
    tokens: np.ndarray
    edits: tuple[Edit, ...]
    temperature: float
    seed: int | None

    def rows(self) -> Iterator[dict[str, Any]]:
        for index, (token_id, token) in enumerate(zip(self.ids.tolist(), self.tokens, strict=True)):
            yield {"position": len(self.prompt) + index, "token_id": token_id, "token": token}
