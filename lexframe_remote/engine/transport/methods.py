"""The methods: each says which true states it needs, and carries a state to the head's input.

The client's table of methods names these classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..maps import apply_map
from ..network import Network
from ..rows import Rows
from .scheduling import Transport, start_groups

if TYPE_CHECKING:
    from ..protocols import MethodSettings, Work
    from ..types import Value
    from .scheduling import Order


class Method:
    """A way from a state to the head's input. A subclass gives ``mapped``, or else ``carry``."""

    runs_layers = False

    def __init__(self, network: Network, name: str, settings: MethodSettings) -> None:
        self.network, self.name, self.settings = network, name, settings

    def true_layers(self, starts: list[int]) -> Iterable[int]:
        """Whose states it needs of the model's own pass."""
        return starts

    def absorbs(self, other: Method) -> bool:
        """Take on another method's work, if one run can serve both."""
        return False

    def groups(self, activations: Activations, starts: list[int], rows: Rows) -> list[slice]:
        """The starting layers that fit in memory together."""
        return start_groups(self.network, activations, len(starts), rows, [])

    def carry(
        self, activations: Activations, starts: list[int], rows: Rows, moved: torch.Tensor | None
    ) -> Work[dict[str, torch.Tensor]]:
        """The head's input [S, N, d], by name. ``moved`` replaces the rows' true states."""
        device = self.network.devices[self.network.depth]
        if moved is None:
            moved = torch.stack([rows.take(activations.states[k]).to(device) for k in starts])
        return {self.name: (yield from self.carry_states(starts, moved))}

    def carry_states(self, starts: list[int], x: torch.Tensor) -> Work[torch.Tensor]:
        """For a method that needs no prefix."""
        yield from ()
        device, pairs = self.network.devices[self.network.depth], zip(starts, x, strict=True)
        return torch.stack([self.mapped(layer, each).to(device) for layer, each in pairs])

    def mapped(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        """For a method that runs no layer."""
        raise NotImplementedError

    def transport(
        self, activations: Activations, starts: list[int], rows: Rows, moved: torch.Tensor | None
    ) -> Transport | None:
        """For a method that runs the layers above the state, in its own text."""
        return None


class LogitLens(Method):
    """The state goes to the head as it is."""

    def mapped(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        return x


class FittedLens(Method):
    """A fitted map for each layer. The last needs none."""

    def mapped(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        maps = self.settings["maps"]
        return apply_map(maps[layer], x) if layer in maps else x


class NotingLens(Method):
    """The first stage of a lens that is too large to send: it notes the states to be mapped."""

    def mapped(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        noted = self.network.noted_states.setdefault(self.name, {}).setdefault(layer, {})
        noted[len(noted)] = x
        return x


class MappedLens(Method):
    """The second stage: the programs run again, and get those states as the client mapped them."""

    def mapped(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        states = self.settings["mapped_states"]
        return states[layer].pop(0) if layer in states else x


class Orders(Method):
    """The transport of an order, or without one the native transport. One run serves several."""

    runs_layers = True

    def __init__(self, network: Network, name: str, settings: MethodSettings) -> None:
        Method.__init__(self, network, name, settings)
        self.orders: dict[str, Order] = {name: settings.get("order")}

    def true_layers(self, starts: list[int]) -> Iterable[int]:
        return range(starts[0], self.network.depth + 1)

    def absorbs(self, other: Method) -> bool:
        if type(self) is not Orders or type(other) is not Orders:
            return False
        self.orders |= other.orders
        return True

    def groups(self, activations: Activations, starts: list[int], rows: Rows) -> list[slice]:
        return start_groups(self.network, activations, len(starts), rows, self._ascending())

    def carry(
        self, activations: Activations, starts: list[int], rows: Rows, moved: torch.Tensor | None
    ) -> Work[dict[str, torch.Tensor]]:
        finals = yield from self.transport(activations, starts, rows, moved).run_all()
        return {name: finals[order] for name, order in self.orders.items()}

    def transport(
        self, activations: Activations, starts: list[int], rows: Rows, moved: torch.Tensor | None
    ) -> Transport:
        return Transport(self.network, activations, starts, rows, self._ascending(), moved)

    def _ascending(self) -> list[Order]:
        return sorted(set(self.orders.values()), key=lambda order: -1 if order is None else order)


def method_named(network: Network, name: str) -> Method:
    settings = network.methods[name]
    method: Method = settings["carried_by"](network, name, settings)
    return method


def carry(
    methods: list[Method],
    activations: Activations,
    starts: list[int],
    rows: Rows,
    reduce: Callable[[torch.Tensor], Value],
    moved: torch.Tensor | None = None,
) -> Work[dict[str, list[Value]]]:
    """For each method, ``reduce`` of its final states [some of S, N, d], group by group."""
    network, runs = methods[0].network, methods[:1]
    for method in methods[1:]:
        if not any(run.absorbs(method) for run in runs):
            runs.append(method)
    layers_above = sum(network.depth - start for start in starts)
    network.expect(layers_above * sum(run.runs_layers for run in runs))
    reduced: dict[str, list[Value]] = {method.name: [] for method in methods}
    for run in runs:
        for at in run.groups(activations, starts, rows):
            finals = yield from run.carry(
                activations, starts[at], rows, None if moved is None else moved[at]
            )
            for name, states in finals.items():
                reduced[name].append(reduce(states))
    return reduced


def final_states(
    method: Method,
    activations: Activations,
    starts: list[int],
    rows: Rows,
    moved: torch.Tensor | None = None,
) -> Work[torch.Tensor]:
    """By one method, and whole: [S, N, d]. It is part of other work, whose progress it advances."""
    pieces = []
    for at in method.groups(activations, starts, rows):
        finals = yield from method.carry(
            activations, starts[at], rows, None if moved is None else moved[at]
        )
        pieces.append(finals[method.name])
    return torch.cat(pieces)
