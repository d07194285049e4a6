"""The model as the engine sees it: its layers and its head, found by the architecture's paths."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .calls import call, shaped
from .layers.shortcuts import head
from .maps import apply_map
from .nnsight_internals import module_of
from .rows import spans
from .torch_internals import is_hooked

if TYPE_CHECKING:
    from .types import LayerShape, Request


class Network:
    def __init__(self, model: Any, request: Request) -> None:
        self.model = model
        self.architecture, self.limits = request["architecture"], request["limits"]
        self.orders, self.typical, self.lenses = (
            request["orders"],
            request["typical"],
            request["lenses"],
        )
        self.carriers, self.anchors = request["carriers"], request["anchors"]
        self.cache_name = request["cache_name"]
        self.carrier_passes: dict[tuple[int, ...], Any] = {}
        self.depth, self.width = self.architecture["depth"], self.architecture["width"]
        # Learnt from activations: in the sandbox the model's own attributes are wrong.
        self.dtype = torch.float32
        self.devices: dict[int, torch.device] = {}
        self.rotary_tables: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}
        self.norms: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self.on_share: Any = None
        self._done, self._expected = 0.0, 0

    def layer(self, number: int, path: str | None = None) -> Any:
        """A layer's module, or one within it."""
        block = self.model.get(self.architecture["blocks"])[number - 1]
        return block.get(path) if path else block

    def is_sandboxed(self) -> bool:
        """Whether the weights are in another process, so that every call and read costs bytes."""
        layer = module_of(self.layer(1))
        return not is_hooked(layer) and all(weight.is_meta for weight in layer.parameters())

    def through_lens(self, method: str, layer: int, x: torch.Tensor) -> torch.Tensor:
        """In place of a large lens, the client has the states noted, and then sends them mapped."""
        lens = self.lenses.get(method, {}).get(layer)
        if lens is not None and "asked" in lens:
            lens["asked"][len(lens["asked"])] = x
        elif lens is not None:
            return lens["mapped"].pop(0) if "mapped" in lens else apply_map(lens, x)
        return x

    def layers_from(self, start: int) -> range:
        """Whose true states a transport from here needs. The quick one begins at an anchor."""
        return range(max([k for k in self.anchors if k <= start], default=start), self.depth + 1)

    def shape(self, number: int) -> LayerShape:
        return self.architecture["layers"][number - 1]

    def head(self) -> Any:
        return self.model.get(self.architecture["head"])

    def placeholder(self, number: int, batch: int, length: int) -> Any:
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

    def logits(self, x: torch.Tensor, buffers: dict[str, Any] | None = None) -> torch.Tensor:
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

    def logits_in_chunks(self, x: torch.Tensor) -> Iterator[torch.Tensor]:
        """The logits of [..., d], flattened, a bounded number of rows at a time."""
        flat = x.reshape(-1, self.width)
        for at in spans(len(flat), self.limits["head_rows"]):
            yield self.logits(flat[at])

    def expect(self, units: int) -> None:
        """Begin a program's main work, whose progress is shown."""
        self._done, self._expected = 0, units

    def advance(self, units: float) -> None:
        self._done += units
        if self.on_share is not None and self._expected:
            self.on_share(min(1.0, self._done / self._expected))
