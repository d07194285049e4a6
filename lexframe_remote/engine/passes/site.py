"""Where a pass holds the state after a layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..calls import as_table, first, from_table, state_key, with_first
from ..network import Network

if TYPE_CHECKING:
    from ..types import Arguments


class Site:
    """Making one waits for the pass to get there. ``x`` is the state, and ``set`` replaces it."""

    def __init__(self, network: Network, layer: int) -> None:
        self.arguments: Arguments = {}
        # A model that we do not know may have no final norm, or use it elsewhere too.
        if layer == network.depth and network.route.runs_whole_layers:
            self.module = network.layer(layer)
            self.output = self.module.output
            self.x = first(self.output)
            return
        if layer < network.depth:
            self.module = network.layer(layer + 1)
        else:
            self.module = network.model.get(network.architecture["before_head"][0])
        self.arguments = as_table(self.module.inputs)
        self.x = self.arguments[state_key(self.arguments)]

    def set(self, x: torch.Tensor, others: dict[int | str, torch.Tensor] | None = None) -> None:
        """``others`` are further arguments of the next layer."""
        if not self.arguments:
            self.module.output = with_first(self.output, x)
            return
        changed = {state_key(self.arguments): x} | (others or {})
        self.module.inputs = from_table(self.arguments | changed)
