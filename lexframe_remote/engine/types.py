"""The plain values that cross between the client and the engine.

The engine imports these for type checking alone, so they need not travel to a server.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict, TypeVar

import torch

Value = TypeVar("Value")

RouteName: TypeAlias = Literal["opened", "general"]
Feature: TypeAlias = Literal["writes", "heads", "neurons", "direct", "derivatives"]
DerivativeSource: TypeAlias = Literal["modules", "copies", "differences"]
Solver: TypeAlias = Literal["exact", "lsmr"]
PatchPart: TypeAlias = Literal["state", "layer", "attention", "mlp"]
HeadInput: TypeAlias = Literal["query", "key", "value"]
# Where an edit can act, in the order in which a layer gets there. See ``edits/layer``.
Part: TypeAlias = Literal[
    "scores", "weights", "heads", "dropped", "attention", "neurons", "mlp", "state"
]

Function: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
Affine: TypeAlias = dict[str, torch.Tensor]
# A module's positional arguments by their index, and the others by name.
Arguments: TypeAlias = dict[int | str, Any]
# [S or 1, B, T, ...] each: keys and values, or the mixer's inputs.
Prefix: TypeAlias = tuple[torch.Tensor, ...]
# A sequence, a position in it, and a source at or before that.
Link: TypeAlias = tuple[int, int, int]
# Attention weights [n, H] and weighted values [n, H, D]. A weight that cannot be told is NaN.
Attended: TypeAlias = tuple[torch.Tensor, torch.Tensor]
# One end of an edge: a layer, a part of it, and perhaps a head. A sender's part is "state" for the
# embedding, "attention" or "mlp". A receiver's is a ``HeadInput``, "attention" for a whole mixer,
# "mlp", or "output", which counts as the layer after the last.
End: TypeAlias = tuple[int, str, int | None]
# By its name, or as a function from the last position's logits [n, V] to [n].
MetricChoice: TypeAlias = str | Function
# One set of token ids, or the two of a contrast. None at all stands for the model's top token.
TargetSets: TypeAlias = list[list[int]]


class Envoy(Protocol):
    """nnsight's handle on a module. Within a pass, reading ``input`` or ``output`` waits for it."""

    path: str
    input: torch.Tensor
    inputs: tuple[tuple[object, ...], dict[str, object]]
    output: Any

    def __call__(self, *arguments: object, **named: object) -> Any: ...

    def __getitem__(self, index: int) -> Envoy: ...

    def get(self, path: str) -> Envoy: ...

    def skip(self, output: object) -> None: ...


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
    rotary_settings: dict[str, dict[str, str | float | None]]
    layers: list[AttentionSettings]
    mlp: MlpSettings


class Neurons(TypedDict):
    """An MLP's last projection, with its number of inputs, and a norm that follows it."""

    projection: str
    count: int
    post_norm: str | None


class LayerShape(TypedDict):
    """Paths are within the layer. ``x_next = keep x + gain post_norm(a) + the MLP's write``."""

    mixer: str | None
    mixer_output: str | None  # the module whose output is a
    projection: str | None
    post_norm: str | None
    mlp_writer: str | None
    heads: int
    neurons: Neurons | None
    head_inputs: dict[HeadInput, str]  # on the general route, the projections if they are apart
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
    route: RouteName
    width: int
    depth: int
    heads: int
    heads_width: int  # of all heads side by side, where that is known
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
    attention: str  # transformers' name for its implementation
    derivatives: dict[str, DerivativeSource]  # what has proved true, by where the engine ran
    repeated_layers: list[str]  # that a backward pass has run again, with the same result
    wiring: NotRequired[list[tuple[bool, bool]]]  # see ``checks/wiring``


class Allowance(TypedDict):
    """The bytes that a request may use: for ``own`` tensors, and for what module ``calls`` make."""

    own: int
    calls: int
    kept_tokens: int  # whose states in every layer count against ``own``
    on_own_cpu: bool


# A user's own nnsight code, which is given the model.
EditFunction: TypeAlias = Callable[[Any], object]


class Receiver(TypedDict):
    """What a path ends at: one input of a head, or else the layer's MLP."""

    layer: int
    head: int | None
    input: HeadInput | None


class Place(TypedDict):
    """A place in the model: the state after a layer, or something that the layer makes."""

    layer: int
    part: Part
    head: int | None  # for one head's share of the attention's write


class StepAt(Place):
    """Where a step acts: at the ``positions`` of one sequence, and at all from ``onward`` on."""

    sequence: int
    positions: list[int]
    onward: int | None


class ValueSource(TypedDict):
    """Prompts whose mean is a step's value: one for each position or, if ``pooled``, one over all.

    ``prompts`` is a digest of the ids, ``names`` has one of each value, and ``key`` one of it all.
    """

    ids: list[list[int]]
    positions: list[list[int]]
    pooled: bool
    is_mean: bool  # and so worth making only once
    prompts: str
    names: list[str]
    key: str
    origin: NotRequired[str]  # what tells its experiment from others, if not this model's values
    lender: NotRequired[Any]  # on the client alone: the other model's backend


# A class of ``edits/steps``, and the arguments that make the step again.
SentStep: TypeAlias = tuple[Callable[..., Any], dict[str, Any]]


class SentEdits(TypedDict):
    """The edits of a batch. Functions come with one sequence alone, and see all of ``text``."""

    steps: list[SentStep]
    functions: list[EditFunction]
    text: list[int]
