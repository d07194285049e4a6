"""What crosses between the client and the engine, and the protocols within the engine.

The engine imports these for type checking alone, so they need not travel to a server.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, Literal, NotRequired, Protocol, TypeAlias, TypedDict, TypeVar

import torch

from .passes.activations import Activations
from .passes.edits import LayerEdits
from .passes.steps import EditStep
from .rows import Rows

Value = TypeVar("Value")

RouteName: TypeAlias = Literal["opened", "general"]
Feature: TypeAlias = Literal["writes", "heads", "neurons", "direct", "derivatives"]
DerivativeSource: TypeAlias = Literal["modules", "copies", "differences"]
Solver: TypeAlias = Literal["exact", "lsmr"]
Direction: TypeAlias = Literal["basis", "readout", "fisher"]
PatchPart: TypeAlias = Literal["state", "layer", "attention", "mlp"]
HeadInput: TypeAlias = Literal["query", "key", "value"]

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
    head_inputs: dict[
        HeadInput, str
    ]  # on the general route, the three projections if they are apart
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


class Limits(TypedDict):
    stream_rows: int
    stream_bytes: int
    scores: int
    mlp_rows: int
    head_rows: int
    probe_numbers: int


# A user's own nnsight code, which is given the model.
EditFunction: TypeAlias = Callable[[Any], object]


class Past(TypedDict):
    """The model's own KV cache of the first ``length`` positions. A pass over it extends it.

    ``padding`` has the number of tokens before each sequence that only line it up with the others.
    """

    cache: Any
    length: int
    padding: NotRequired[list[int]]


class Resumed(TypedDict):
    """A pass that starts from given states, and ends after layer ``until``.

    The sequences join in their order, from the states [n, T, d] after each layer of ``joining``.
    The model itself is given the first ``vehicles`` of them.
    """

    joining: dict[int, torch.Tensor]
    until: int
    vehicles: int


class Receiver(TypedDict):
    """What a path ends at: one input of a head, or else the layer's MLP."""

    layer: int
    head: int | None
    input: HeadInput | None


class Pass(TypedDict):
    """A forward pass that a program asks for. Unless ``observed``, the program steers it itself."""

    sequences: list[list[int]]
    observed: bool
    states: set[int]
    writes: set[int]
    heads: set[int]
    mixers: set[int]
    neurons: set[int]
    edits: list[EditStep]
    functions: list[EditFunction]
    logits: bool
    past: Past | None
    resumed: Resumed | None
    is_baseline: NotRequired[bool]  # of variants that the model itself runs


# Yields the passes that it needs, and is sent the activations of each.
Work: TypeAlias = Generator[Pass, Activations, Value]


class MethodSettings(TypedDict):
    """``carried_by`` is a class of ``transport.methods``, and the rest is what it may need."""

    carried_by: Callable[..., Any]
    order: NotRequired[int]
    anchors: NotRequired[list[int]]
    carrier_ids: NotRequired[list[int]]
    carrier_scale: NotRequired[float]
    maps: NotRequired[dict[int, Affine]]
    mapped_states: NotRequired[dict[int, list[torch.Tensor]]]


class Supplies(TypedDict):
    """What a request's methods and edits need beside the model."""

    methods: dict[str, MethodSettings]
    typical: dict[int, Affine]
    means: dict[str, torch.Tensor] | None  # from earlier requests; None if no later one wants any


class Request(Supplies):
    architecture: Architecture
    route: Callable[..., Route]
    limits: Limits
    checks: bool
    programs: list[tuple[Callable[..., Work[object]], dict[str, Any]]]
    wants_eager: bool  # attention, which alone gives out its weights
    cache_name: str | None  # where the model's own cache can be relied on
    # Only a request that runs in the caller's process has these.
    on_progress: Callable[[float], None] | None
    on_layer: Callable[[], None] | None
    after_pass: AbstractContextManager[None] | None  # around the work that follows an observed pass


class Reply(TypedDict, Generic[Value]):
    """``architecture`` comes after a check, with what that has learnt."""

    results: list[Value]
    dtype: str
    is_sandboxed: bool
    architecture: NotRequired[Architecture]
    lenses: NotRequired[dict[str, dict[int, dict[int, torch.Tensor]]]]  # the states noted for them
    means: NotRequired[dict[str, torch.Tensor]]


class Layer(Protocol):
    """One layer, cut at its mixer. All streams enter together, and finish together."""

    number: int

    def enter(self, streams: list[tuple[torch.Tensor, Rows]]) -> list[torch.Tensor]:
        """Each x [S, N, d] -> the mixer's input y."""

    def project(self, y: torch.Tensor, rows: Rows) -> Prefix:
        """What a later row reads of these: their keys and values, or y itself."""

    def mix(
        self, y: torch.Tensor, own: Prefix, prefix: Prefix, rows: Rows, in_place: bool = False
    ) -> torch.Tensor:
        """The mixer's output at each row, after the prefix. ``in_place``: the prefix holds it."""

    def alone(self, y: torch.Tensor, shares: torch.Tensor | None = None) -> torch.Tensor:
        """The mixer's output for a row that sees only itself, or gives itself shares [N, H]."""

    def finish(self, streams: list[tuple[torch.Tensor, torch.Tensor | None]]) -> list[torch.Tensor]:
        """Each (x, a) -> the next state. Where a is None, none is needed."""

    def finish_from_write(self, x: torch.Tensor, write: torch.Tensor, rows: Rows) -> torch.Tensor:
        """The whole layer, with the mixer's write given."""


class Route(Protocol):
    """A way through the model's layers. Nothing else asks which one it has."""

    # Whether the model runs each layer whole, or we call its parts on as many rows as we like.
    runs_whole_layers: bool
    # Whether the model's own layers take a batch of another size than the pass began with.
    grows_batches: bool
    # Whether its ``layers`` apply the edits that last.
    carries_edits: bool

    def check(self) -> Work[None]:
        """Hold the route to the model's own pass, and note in the architecture what that shows."""

    def observe(self, wanted: Pass) -> Activations: ...

    def hide(self, number: int, edits: LayerEdits) -> None:
        """Apply a layer's masks in the model's own pass, which has not yet come to its mixer."""

    def layers(
        self, activations: Activations, numbers: Iterable[int], length: int, bare: bool = False
    ) -> Work[Iterator[Layer]]:
        """These layers, ascending, for mixers that see ``length`` positions. Go through all.

        ``bare`` ones call the model's modules and nothing else, as a backward pass needs.
        """

    def attended(
        self, activations: Activations, layers: list[int], links: list[Link]
    ) -> Work[dict[int, Attended]]:
        """What is read along each link, for those layers that have weights. The links ascend."""

    def read_from(
        self,
        activations: Activations,
        number: int,
        sequence: int,
        readers: torch.Tensor,
        chosen: torch.Tensor,
    ) -> Work[Attended | None]:
        """The same, summed over the sources that are ``chosen`` [reader, T]."""

    def weights(
        self, activations: Activations, layers: list[int], sequence: int
    ) -> Work[dict[int, torch.Tensor]]:
        """[H, query, key] on the CPU, for those layers that have weights. NaN cannot be told."""

    def received(
        self,
        activations: Activations,
        number: int,
        states: tuple[torch.Tensor, torch.Tensor],
        choices: list[set[HeadInput]],
    ) -> Work[list[torch.Tensor]]:
        """The heads' outputs [n, T, H * D] for n variants of the one sequence, for each choice.

        The chosen inputs are made from the second ``states`` [n, T, d], the others from the first.
        """

    def backward_checks(self) -> list[tuple[DerivativeSource, list[int]]]:
        """What a backward pass may go through, the best first, and at which layers to check it."""
