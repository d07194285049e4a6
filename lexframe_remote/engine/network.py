"""The model as the engine sees it: its layers and its head, found by the architecture's paths."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from .activations import Activations
from .budget import Budget
from .calls import shaped
from .finite import require_finite
from .head import Head
from .maps import for_dtype
from .nnsight_internals import module_of
from .rows import Rows
from .torch_internals import is_hooked
from .writer import Writer

if TYPE_CHECKING:
    from .calls import Output
    from .head import Buffers
    from .protocols import Request
    from .types import Affine, Envoy, LayerShape


class Network:
    """It lives for one request, and keeps what that request's programs share."""

    def __init__(self, model: Envoy, request: Request) -> None:
        self.model, self.architecture = model, request["architecture"]
        self.depth, self.width = self.architecture["depth"], self.architecture["width"]
        self.route = request["route"](self)
        self.budget = Budget(request["memory"], self.architecture, self.route.runs_whole_layers)
        self.methods, self._typical = request["methods"], request["typical"]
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
        self._head: Head | None = None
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

    def has_heads(self, number: int) -> bool:
        """Whether a layer's mixer ends in a projection of its heads' outputs."""
        return bool(self.shape(number)["heads"]) and "heads" not in self.architecture["lacks"]

    def attention_writer(self, number: int) -> Writer:
        shape = self.shape(number)
        projection = self.layer(number, shape["projection"]) if self.has_heads(number) else None
        norm = self.layer(number, shape["post_norm"]) if shape["post_norm"] else None
        return Writer(projection, norm, shape["post_norm_centres"], shape["heads"], shape["gain"])

    def neuron_writer(self, number: int) -> Writer:
        neurons = self.shape(number)["neurons"]
        assert neurons is not None
        norm = self.layer(number, neurons["post_norm"]) if neurons["post_norm"] else None
        centres = self.architecture["norm_centres"]
        projection = self.layer(number, neurons["projection"])
        return Writer(projection, norm, centres, neurons["count"], self.shape(number)["gain"])

    def typical(self, number: int) -> Affine | None:
        """A layer's typical attention, if the request has brought it."""
        if number not in self._typical:
            return None
        return for_dtype(self._typical[number], self.dtype, self.devices[number])

    def head(self) -> Envoy:
        return self.model.get(self.architecture["head"])

    def placeholder(self, number: int, batch: int, length: int) -> Output:
        """What a layer gives in a pass that is of no further use."""
        device = self.devices[max(self.devices)]  # the last layer's, once a pass has got there
        zeros = torch.zeros(self.width, dtype=self.dtype, device=device)
        return shaped(zeros.expand(batch, length, -1), self.shape(number)["outputs"])

    def skip(self, numbers: Iterable[int], batch: int, length: int) -> None:
        for number in numbers:
            self.layer(number).skip(self.placeholder(number, batch, length))

    def is_half(self) -> bool:
        return self.dtype.itemsize < 4

    def own_normed(self, x: torch.Tensor) -> torch.Tensor:
        """[..., d] -> the head's input, rounded as the model rounds it."""
        return self.last_parts().own_normed(x.to(self.devices[self.depth], self.dtype))

    def own_logits(self, x: torch.Tensor, buffers: Buffers | None = None) -> torch.Tensor:
        """As ``logits``, but rounded as the model rounds them."""
        return self.last_parts().own_logits(x.to(self.devices[self.depth], self.dtype), buffers)

    def normed(self, x: torch.Tensor) -> torch.Tensor:
        """[..., d] -> the head's input."""
        if not self.is_half():
            return self.own_normed(x)
        return self.last_parts().normed(x.to(self.devices[self.depth]), self.dtype)

    def logits(
        self,
        x: torch.Tensor,
        buffers: Buffers | None = None,
        anchors: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """[..., d] -> float32 [..., V], before any soft cap. To compare some, use ``Near``."""
        if not self.is_half():
            return self.own_logits(x, buffers)
        x = x.to(self.devices[self.depth])
        with torch.no_grad():
            logits = self.last_parts().logits(x.detach(), self.dtype, anchors, buffers)
        if not x.requires_grad:
            return logits
        own = self.own_logits(x)  # which carries the gradient
        return logits + (own - own.detach())

    def last_parts(self) -> Head:
        if self._head is None:
            self._head = Head(self.model, self.architecture, self.budget, self.is_sandboxed())
        return self._head

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        cap = self.architecture["logit_cap"]
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return self.capped(logits).log_softmax(-1)

    def output(
        self,
        activations: Activations,
        rows: Rows,
        at: slice = slice(None),
        near: Near | None = None,
    ) -> torch.Tensor:
        """The model's log-probabilities at some of the rows. ``near`` is of just those."""
        return self._finite_log_softmax(self.output_logits(activations, rows, at, near))

    def output_logits(
        self,
        activations: Activations,
        rows: Rows,
        at: slice = slice(None),
        near: Near | None = None,
    ) -> torch.Tensor:
        """What ``output`` is the softmax of: after any soft cap, and any function of the user's."""
        if not self.is_half():
            return self._own_output_logits(activations, rows, at)
        x = rows.take(activations.states[self.depth])[at]
        logits = self.capped((near or Near(self, x)).logits(x))
        if activations.logits is not None:  # a user's function may have changed them
            untouched = self.capped(self.own_logits(x).to(self.dtype)).float()
            logits = logits + (self._given_logits(activations.logits, rows, at) - untouched)
        return logits

    def own_output(
        self, activations: Activations, rows: Rows, at: slice = slice(None)
    ) -> torch.Tensor:
        """Log-probabilities rounded as in transformers: what a generation draws from."""
        return self._finite_log_softmax(self._own_output_logits(activations, rows, at))

    def _own_output_logits(self, activations: Activations, rows: Rows, at: slice) -> torch.Tensor:
        if activations.logits is not None:
            return self._given_logits(activations.logits, rows, at)
        logits = self.own_logits(rows.take(activations.states[self.depth])[at])
        return self.capped(logits.to(self.dtype)).float()

    def _given_logits(self, logits: torch.Tensor, rows: Rows, at: slice) -> torch.Tensor:
        sequence, position = (rows.index(name, logits)[at] for name in ("source", "position"))
        return logits[sequence, position].to(self.devices[self.depth]).float()

    def _finite_log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        require_finite(logits.amax(-1), self.dtype)  # a user's function may mask with -inf
        return logits.log_softmax(-1)

    def expect(self, units: int) -> None:
        """Begin a program's main work, whose progress is shown."""
        self._done, self._expected = 0, units

    def advance(self, units: float) -> None:
        self._done += units
        if self.on_share is not None and self._expected:
            self.on_share(min(1.0, self._done / self._expected))


class Near:
    """The logits of states that are compared with some true final states [n, d].

    In half precision, a base and its variants must get theirs from the same ``Near``.
    """

    def __init__(self, network: Network, true: torch.Tensor | None) -> None:
        self.network, self._anchors = network, None
        if network.is_half() and true is not None:
            true = true.to(network.devices[network.depth])
            self._anchors = network.last_parts().anchors(true, network.dtype)

    def of(self, owners: torch.Tensor | list[int]) -> Near:
        """For some of the true states, in this order."""
        some = Near(self.network, None)
        if self._anchors is not None:
            some._anchors = (self._anchors[0][owners], self._anchors[1][owners])
        return some

    def logits(self, x: torch.Tensor, buffers: Buffers | None = None) -> torch.Tensor:
        """Of [..., n, d], which line up with the true states, unless there is only one."""
        return self.network.logits(x, buffers, self._anchors)
