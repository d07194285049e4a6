"""What a state is about: it is moved into a fixed text, at its own layer, and the model finishes.

carrier     x replaces the state of the text's last token, and gives that token's x_L
broadcast   scale * x is added from the fifth token on, and gives the mean change in x_L
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..passes.running import run_pass
from ..rows import Rows, spans
from .finishing import finish
from .methods import Method
from .scheduling import start_groups

if TYPE_CHECKING:
    from ..protocols import Work

# The first tokens draw attention whatever they hold, so they are left as they are.
UNTOUCHED_TOKENS = 4


class Carrier(Method):
    runs_layers = True

    def carry_states(self, starts: list[int], x: torch.Tensor) -> Work[torch.Tensor]:
        text = yield from self.own_pass()
        rows = text.last_rows().repeated(x.shape[1])
        by_start = dict(zip(starts, x, strict=True))
        return (yield from finish(self.network, text, starts, rows, by_start.__getitem__))

    def own_pass(self) -> Work[Activations]:
        ids, known = self.settings["carrier_ids"], self.network.carrier_passes
        if tuple(ids) not in known:
            known[tuple(ids)] = yield from run_pass(
                self.network, [ids], Record(range(self.network.depth + 1))
            )
        return known[tuple(ids)]


class Broadcast(Carrier):
    def carry_states(self, starts: list[int], x: torch.Tensor) -> Work[torch.Tensor]:
        network, added = self.network, self.settings["carrier_scale"] * x.float()
        text = yield from self.own_pass()
        length, columns = len(text.sequences[0]), []
        plain = {
            layer: text.states[layer][:, UNTOUCHED_TOKENS:] for layer in (*starts, network.depth)
        }
        for some in spans(added.shape[1], network.budget.stream_rows() // length):
            count = some.stop - some.start
            rows = Rows([list(range(UNTOUCHED_TOKENS, length))] * count, [0] * count)

            def begin(layer: int, some: slice = some) -> torch.Tensor:
                moved = plain[layer] + added[starts.index(layer), some, None].to(
                    plain[layer].device
                )
                return moved.flatten(0, 1).to(network.dtype)

            pieces = []
            for at in start_groups(network, text, len(starts), rows, [1]):  # each is pooled at once
                worth = count / added.shape[1]
                finals = yield from finish(
                    network, text, starts[at], rows, begin, in_place=True, worth=worth
                )
                pieces.append((rows.pad(finals).float() - plain[network.depth]).mean(2))
            columns.append(torch.cat(pieces))
        return torch.cat(columns, dim=1)
