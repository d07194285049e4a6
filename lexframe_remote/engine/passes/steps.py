"""Edits as the engine takes them: steps, each at one place in one sequence.

Like ``types``, it is imported for type checking alone.
"""

from __future__ import annotations

from typing import Literal, NotRequired, TypeAlias, TypedDict

import torch

WritePart: TypeAlias = Literal["attention", "mlp"]
# What a part's last projection takes: the heads' outputs side by side, or the MLP's activations.
UnitPart: TypeAlias = Literal["heads", "neurons"]
PlacePart: TypeAlias = Literal["state", "scores"] | WritePart | UnitPart


class Place(TypedDict):
    """A place in the model: the state after a layer, or something that the layer makes."""

    layer: int
    part: PlacePart
    head: int | None


class StepAt(TypedDict):
    """Where an edit acts. ``onward`` is the first of all remaining positions.

    A ``name`` says what the step does, where its tensors differ from prompt to prompt.
    """

    place: Place
    sequence: int
    positions: list[int]
    onward: int | None
    name: NotRequired[str]


class Source(TypedDict):
    """Prompts whose mean is a value: one for each position or, if ``pooled``, one over all.

    A ``key`` names a mean that is worth making only once.
    """

    ids: list[list[int]]
    positions: list[list[int]]
    pooled: bool
    key: str | None


class SetStep(StepAt):
    """The place takes the source's value, or zero. With ``propagate``, the layer's MLP sees it."""

    kind: Literal["set"]
    source: Source | None
    propagate: bool
    units: NotRequired[torch.Tensor]  # [position or 1, unit]: which heads or neurons are set
    value: NotRequired[torch.Tensor]  # found by the engine


class MaskStep(StepAt):
    """The ``heads``, or all of them, have scores of minus infinity at the positions ``read_at``."""

    kind: Literal["mask"]
    read_at: list[int]
    heads: list[int] | None
    last: int  # of the positions from ``onward`` on, the one that must be left a source


class UnreadStep(StepAt):
    """Attention loses what the ``heads``, or all of them, read at the positions ``read_at``."""

    kind: Literal["unread"]
    read_at: list[int]
    heads: list[int] | None
    propagate: bool
    value: NotRequired[torch.Tensor]  # found by the engine


class ProjectStep(StepAt):
    """The coordinates along ``basis``, which ``dual`` reads, become zero, or change places."""

    kind: Literal["project"]
    basis: torch.Tensor
    dual: torch.Tensor
    swaps: bool
    coordinates: NotRequired[torch.Tensor]  # found by the engine


class AddStep(StepAt):
    kind: Literal["add"]
    value: torch.Tensor  # [d], or [position, d]


EditStep: TypeAlias = SetStep | MaskStep | UnreadStep | ProjectStep | AddStep
