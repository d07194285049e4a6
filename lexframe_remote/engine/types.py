"""What crosses between the client and the engine, and the protocol of a layer.

The engine imports these for type checking alone, so they need not travel to a server.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict, TypeVar

import torch

from .rows import Rows

Value = TypeVar("Value")

Route: TypeAlias = Literal["opened", "general"]
Feature: TypeAlias = Literal["writes", "heads", "direct", "derivatives"]
Affine: TypeAlias = dict[str, torch.Tensor]
# [S or 1, B, T, ...] each: keys and values, or the mixer's inputs.
Prefix: TypeAlias = tuple[torch.Tensor, ...]
# A query, then what a prefix is made of.
Projected: TypeAlias = tuple[Any, ...]


class AttentionSettings(TypedDict):
    window: int | None
    scale: float
    rotary: str | None


class MlpSettings(TypedDict):
    experts: int
    activation: str
    parts: list[str]
    width: int


class OpenedSettings(TypedDict):
    """How a known family computes a layer. ``parts`` has each role's path within one."""

    family: str
    width: int
    depth: int
    heads: int
    key_heads: int
    head_width: int
    vocabulary: int
    rotary: str | None
    parts: dict[str, str]
    fused_projection: str | None
    norms_each_head: bool
    norm_centres: bool
    parallel: bool
    epsilon: float
    score_cap: float | None
    rotary_pairs: int
    rotary_by_layer_type: bool
    rotary_settings: dict[str, dict[str, Any]]
    layers: list[AttentionSettings]
    mlp: MlpSettings


class LayerShape(TypedDict):
    """Paths are within the layer. ``x_next = keep x + gain post_norm(a) + the MLP's write``."""

    mixer: str | None
    projection: str | None
    post_norm: str | None
    mlp_writer: str | None
    heads: int
    mixer_bytes: int  # what the mixer keeps alive for a token
    mixer_chunk: int  # to a multiple of which it pads its tokens
    # The rest is learnt by the check.
    keep: float
    gain: float
    post_norm_centres: bool
    outputs: int  # the length of the layer's tuple, or 0 for a bare tensor
    mixer_outputs: int
    token_inputs: list[int | str]  # arguments that the layer gets for each token, beside its state
    side_by_side: bool  # whether the mixer takes two streams at once, under a mask


class Architecture(TypedDict):
    """Plain values, since the engine cannot rely on a configuration in the sandbox."""

    family: str
    configuration: str
    route: Route
    width: int
    depth: int
    heads: int
    vocabulary: int
    max_length: int
    mlp_width: int
    parameters: int
    blocks: str
    before_head: list[str]  # the final norm, and any module between it and the head
    head: str
    head_inputs: int
    norm_centres: bool
    logit_scale: float
    logit_cap: float | None
    takes_logits_to_keep: bool
    layers: list[LayerShape]
    opened: OpenedSettings | None
    lacks: dict[Feature, str]  # with the reason


class Limits(TypedDict):
    stream_rows: int
    stream_bytes: int
    scores: int
    mlp_rows: int
    head_rows: int
    probe_numbers: int


class EditStep(TypedDict):
    """``onward`` is the first of all remaining positions. A patch's value is its ``sources``' mean.

    "project" sets the coordinates along ``basis``, which ``dual`` reads: to zero, unless it swaps.
    "unread" takes out of attention what the ``heads``, or all, read at the positions ``read_at``.
    """

    kind: Literal["unread", "write", "state", "project", "add"]
    layer: int
    sequence: int
    positions: list[int]
    onward: int | None
    value: NotRequired[Any]
    part: NotRequired[str]
    head: NotRequired[int | None]
    propagate: NotRequired[bool]
    sources: NotRequired[list[list[int]]]
    source_positions: NotRequired[list[list[int]]]
    pooled: NotRequired[bool]  # one mean over all of those positions
    read_at: NotRequired[list[int]]
    heads: NotRequired[list[int] | None]
    swaps: NotRequired[bool]
    basis: NotRequired[torch.Tensor]
    dual: NotRequired[torch.Tensor]
    coordinates: NotRequired[torch.Tensor]


class Past(TypedDict):
    """The model's own cache of the first ``length`` positions. A pass over it extends it."""

    cache: Any
    length: int


class Pass(TypedDict):
    """A forward pass that a program asks for. Unless ``observed``, the program steers it itself."""

    sequences: list[list[int]]
    observed: bool
    states: set[int]
    writes: set[int]
    heads: set[int]
    mixers: set[int]
    edits: list[EditStep]
    functions: list[Any]
    logits: bool
    past: Past | None


# Yields the passes that it needs, and is sent the ``Truth`` of each observed one.
Work: TypeAlias = Generator[Pass, Any, Value]
Answer: TypeAlias = dict[str, Any]
Program: TypeAlias = Callable[..., Work[Answer]]


class Carrier(TypedDict):
    """A text that takes states: broadcast at a scale, or else in its last token's place."""

    ids: list[int]
    scale: float | None


class Supplies(TypedDict):
    """What the methods of a request need. An order is None for a lens or a carrier.

    A lens has a map for each layer, or in its place states that are "asked" or "mapped".
    """

    orders: dict[str, int | None]
    typical: dict[int, Affine]
    lenses: dict[str, dict[int, dict[str, Any]]]
    carriers: dict[str, Carrier]
    anchors: list[int]


class Request(Supplies):
    architecture: Architecture
    limits: Limits
    check: Callable[[Any], Work[None]] | None
    programs: list[tuple[Program, dict[str, Any]]]
    cache_name: str | None  # where the model's own cache can be relied on
    on_progress: Callable[[float], None] | None
    after_pass: Callable[[], Any] | None  # a context for the work that follows an observed pass


class Reply(TypedDict):
    """``architecture`` comes after a check, with what that has learnt."""

    results: list[Answer]
    dtype: str
    is_sandboxed: bool
    architecture: NotRequired[Architecture]
    lenses: NotRequired[dict[str, dict[int, dict[str, Any]]]]


class Layer(Protocol):
    """One layer, cut at its mixer. All streams enter together, and finish together."""

    number: int

    def enter(self, streams: list[tuple[torch.Tensor, Rows]]) -> list[torch.Tensor]:
        """Each x [S, N, d] -> the mixer's input y."""

    def project(self, y: torch.Tensor, rows: Rows, queries: bool = True) -> Projected: ...

    def mix(
        self, own: Projected, prefix: Prefix, rows: Rows, in_place: bool = False
    ) -> torch.Tensor:
        """The mixer's output at each row, after the prefix. ``in_place``: the prefix holds it."""

    def alone(self, y: torch.Tensor) -> torch.Tensor:
        """The mixer's output at position 0, which sees only itself."""

    def finish(self, streams: list[tuple[torch.Tensor, torch.Tensor | None]]) -> list[Any]:
        """Each (x, a) -> the next state. Where a is None, none is needed."""

    def finish_from_write(self, x: torch.Tensor, write: torch.Tensor, rows: Rows) -> torch.Tensor:
        """The whole layer, with the mixer's write given."""
