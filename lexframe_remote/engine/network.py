"""The model as the engine sees it: its layers and its head, found by the architecture's paths."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from .budget import Budget
from .calls import call, shaped
from .cpu import head
from .finite import require_finite
from .nnsight_internals import module_of
from .passes.activations import Activations
from .rows import Rows, spans
from .torch_internals import is_hooked

if TYPE_CHECKING:
    from .calls import Output
    from .types import Envoy, LayerShape, Request


class Network:
    """It lives for one request, and keeps what that request's programs share."""

    def __init__(self, model: Envoy, request: Request) -> None:
        self.model, self.architecture = model, request["architecture"]
        self.depth, self.width = self.architecture["depth"], self.architecture["width"]
        self.route = request["route"](self)
        self.budget = Budget(request["limits"], self.architecture, self.route.runs_whole_layers)
        self.methods, self.typical = request["methods"], request["typical"]
        self.cache_name = request["cache_name"]
        # Learnt from activations: in the sandbox the model's own attributes are wrong.
        self.dtype = torch.float32
        self.devices: dict[int, torch.device] = {}
        self.earlier_means = request["means"] or {}
        self.means: dict[str, torch.Tensor] = {}  # those that this request has used, by their names
        self.noted_states: dict[str, dict[int, dict[int, torch.Tensor]]] = {}
        self.carrier_passes: dict[tuple[int, ...], Activations] = {}
        self.rotary_tables: dict[tuple[str, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}
        self.norms: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.on_share: Callable[[float], None] | None = None
        self._on_layer = request["on_layer"]
        self._done, self._expected = 0.0, 0

    def layer(self, number: int, path: str | None = None) -> Envoy:
        """A layer's module, or one within it. All work comes by here, so a caller may stop it."""
        if self._on_layer is not None:
            self._on_layer()
        block = self.model.get(self.architecture["blocks"])[number - 1]
        return block.get(path) if path else block

    def is_sandboxed(self) -> bool:
        """Whether the weights are in another process, so that every call and read costs bytes."""
        layer = module_of(self.layer(1))
        return not is_hooked(layer) and all(weight.is_meta for weight in layer.parameters())

    def is_all_attention(self) -> bool:
        return all(shape["side_by_side"] for shape in self.architecture["layers"] if shape["mixer"])

    def shape(self, number: int) -> LayerShape:
        return self.architecture["layers"][number - 1]

    def head(self) -> Envoy:
        return self.model.get(self.architecture["head"])

    def placeholder(self, number: int, batch: int, length: int) -> Output:
        """What a layer gives in a pass that is of no further use."""
        zeros = torch.zeros(self.width, dtype=self.dtype, device=self.devices[self.depth])
        return shaped(zeros.expand(batch, length, -1), self.shape(number)["outputs"])

    def skip(self, numbers: Iterable[int], batch: int, length: int) -> None:
        for number in numbers:
            self.layer(number).skip(self.placeholder(number, batch, length))

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        """[..., d] -> the head's input."""
        x = x.to(self.devices[self.depth], self.dtype)
        for path in self.architecture["before_head"]:
            x = call(self.model.get(path), x)
        return x

    def logits(
        self, x: torch.Tensor, buffers: dict[str, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """[..., d] -> float32 [..., V], before any soft cap."""
        x, scale = self.normed(x), self.architecture["logit_scale"]
        logits = head(self.head(), x, buffers)
        logits = call(self.head(), x).float() if logits is None else logits
        return logits if scale == 1 else logits * scale

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        cap = self.architecture["logit_cap"]
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return self.capped(logits).log_softmax(-1)

    def output(self, activations: Activations, rows: Rows, at: slice = slice(None)) -> torch.Tensor:
        """The model's own log-probabilities at some of the rows."""
        if activations.logits is None:
            logits = self.capped(self.logits(rows.take(activations.states[self.depth])[at]))
        else:
            sequence, position = (
                rows.index(name, activations.logits)[at] for name in ("source", "position")
            )
            logits = activations.logits[sequence, position].to(self.devices[self.depth]).float()
        require_finite(logits.amax(-1), self.dtype)  # a user's function may mask with -inf
        return logits.log_softmax(-1)

    def logits_in_chunks(self, x: torch.Tensor) -> Iterator[torch.Tensor]:
        """The logits of [..., d], flattened, a bounded number of rows at a time."""
        flat = x.reshape(-1, self.width)
        for at in spans(len(flat), self.budget.head_rows):
            yield self.logits(flat[at])

    def expect(self, units: int) -> None:
        """Begin a program's main work, whose progress is shown."""
        self._done, self._expected = 0, units

    def advance(self, units: float) -> None:
        self._done += units
        if self.on_share is not None and self._expected:
            self.on_share(min(1.0, self._done / self._expected))
