"""The results of attribution, patching, steering and generation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..support.records import Frozen, jsonable, storable
from ..support.selection import WRITE_PARTS
from ..text.edits import Add, Edit
from ..text.prompts import Continuation, Tokenized
from .base import Info, Measured, Result, with_columns


@storable
@dataclass(frozen=True, eq=False)
class Target(Frozen):
    """One token or set, measured against the mean logit, or a contrast of two.

    ``ids`` has each set's first member. ``first_of`` is the whole answer, where that is longer.
    """

    ids: np.ndarray | Any
    tokens: np.ndarray
    members: tuple[tuple[int, ...], ...] = ()
    first_of: tuple[str | None, ...] = ()

    def to_json(self) -> dict[str, Any]:
        sets = {"members": self.members} if any(len(each) > 1 for each in self.members) else {}
        longer = {"first_of": self.first_of} if any(self.first_of) else {}
        return jsonable({"ids": self.ids, "tokens": self.tokens} | sets | longer)


class ByBlock(Measured):
    """Effects of the parts of layers, which papers number by block.

    ``alignment`` says how a source's positions were paired, and ``top_id`` is the model's answer.
    """

    layers: np.ndarray
    target: Target
    base: float
    top_id: int | None

    def is_correct(self) -> bool:
        if len(self.target.ids) == 2:
            return self.base > 0
        if self.top_id is None:
            raise InputError("This stored result does not hold the model's answer. Run it again.")
        return self.top_id in self.target.members[0]

    def setting(self) -> list[Any]:
        kind = [getattr(self, name, None) for name in ("part", "linear")]
        return [*super().setting(), *kind, self.caption, list(self.measures())]

    def _fields(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _row(self, cells: dict[str, Any]) -> dict[str, Any]:
        target, against = [*self.target.tokens, None][:2]
        about = {"prompt": self.prompt.text, "target": target, "against": against}
        return with_columns(cells | about, self.prompt)

    @property
    def blocks(self) -> np.ndarray:
        """Each row's index in the model's own list of blocks. The embedding has -1."""
        return self.layers - 1

    @property
    def caption(self) -> str:
        """What the numbers are, and what their sign means."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"blocks": self.blocks.tolist(), "caption": self.caption}


class AtPosition(ByBlock):
    position: int

    def is_correct(self) -> bool:
        if self.position != len(self.prompt) - 1:
            raise InputError(
                "Only the last position tells whether the model gets a prompt right. "
                "Work there, or summarise all prompts."
            )
        return super().is_correct()


def head_name(layer: int, head: int) -> str:
    """As papers write it: the block, then the head, both counted from 0."""
    return f"{layer - 1}.{head}"


def _part_columns(layer: int, part: str, head: int | None) -> dict[str, Any]:
    return {"part": part, "head": head, "name": None if head is None else head_name(layer, head)}


@storable
@dataclass(frozen=True, eq=False)
class Attribution(AtPosition):
    """How much each write adds to the target. ``base`` is the target at the model's output.

    Direct attribution also has the ``embedding``'s share, and the ``bias`` of the final norm and
    the head. With the layers' writes they add up to ``base``.
    """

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
    embedding: float | None = None
    bias: float | None = None
    source_position: int | None = None
    alignment: str | None = None
    top_id: int | None = None

    def measures(self) -> dict[str, Any]:
        return self._fields("base", "effects", "head_effects")

    @property
    def caption(self) -> str:
        if self.info.method == "direct":
            what = "the write" if self.source is None else "the write minus the source's"
            return f"Direct effect, in logits: positive if {what} itself raises the target."
        if self.source is None:
            return "Intact minus removed, in logits: positive if the write raises the target."
        return (
            "Unpatched minus patched, in logits: positive if the source's write lowers the "
            "target. Patching from the same source has the opposite sign."
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        for i, layer in enumerate(self.layers.tolist()):
            cells: list[Any] = list(zip(self.parts, [None] * 3, self.effects[i], strict=True))
            if self.head_effects is not None:
                cells += [("head", *pair) for pair in enumerate(self.head_effects[i])]
            for part, head, effect in cells:
                place = {"layer": layer, "block": layer - 1, **_part_columns(layer, part, head)}
                yield self._row(place | {"effect": float(effect)})


@storable
@dataclass(frozen=True, eq=False)
class Patching(ByBlock):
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
    source_positions: np.ndarray  # -1 where the source has no counterpart; effects are NaN there
    effects: np.ndarray  # [layer, position]: patched minus base
    kl: np.ndarray  # [layer, position]: from the unpatched output to the patched
    head_effects: np.ndarray | None  # [layer, position, head]
    head_kl: np.ndarray | None
    alignment: str | None = None
    top_id: int | None = None

    def measures(self) -> dict[str, Any]:
        return self._fields("base", "source", "effects", "kl", "head_effects", "head_kl")

    @property
    def caption(self) -> str:
        return (
            "Patched minus unpatched, in logits: positive if the source raises the target. "
            "Attribution against the same source has the opposite sign."
        )

    def rows(self) -> Iterator[dict[str, Any]]:
        for i, j in np.ndindex(self.effects.shape):
            layer, position = int(self.layers[i]), int(self.positions[j])
            cells: list[Any] = [(self.part, None, self.effects[i, j], self.kl[i, j])]
            if self.head_effects is not None and self.head_kl is not None:
                pairs = zip(self.head_effects[i, j], self.head_kl[i, j], strict=True)
                cells += [("head", head, *pair) for head, pair in enumerate(pairs)]
            for part, head, effect, kl in cells:
                yield self._row(
                    {
                        "layer": layer,
                        "block": layer - 1,
                        "position": position,
                        "input_token": self.prompt.tokens[position],
                        **_part_columns(layer, part, head),
                        "effect": float(effect),
                        "kl": float(kl),
                    }
                )


@storable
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


@storable
@dataclass(frozen=True, eq=False)
class Generation(Result, Continuation):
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
