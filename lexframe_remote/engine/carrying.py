"""From states to the head's input, by any method: a lens, a transport or a carrier."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .carriers import in_carrier
from .forward import Truth
from .network import Network
from .rows import Rows
from .scheduling import QUICK, Transport, start_groups

if TYPE_CHECKING:
    from .types import Work


def carry(
    network: Network,
    truth: Truth,
    starts: list[int],
    rows: Rows,
    methods: list[str],
    reduce: Callable[[torch.Tensor], Any],
    moved: torch.Tensor | None = None,
) -> Work[dict[str, list[Any]]]:
    """For each method, ``reduce`` of its final states [some of S, N, d], group by group.

    ``moved`` [S, N, d] replaces the rows' true states, and leaves their prefix as it is.
    """
    orders = {name: order for name in methods if (order := network.orders[name]) is not None}
    carried = [name for name in methods if name in network.carriers]
    lenses = [name for name in methods if name not in orders and name not in carried]
    exact = sorted(set(orders.values()) - {QUICK})
    transports = [exact] * bool(exact) + [[QUICK]] * (QUICK in orders.values())
    runs = len(transports) + len(carried)
    network.expect(runs * sum(network.depth - start for start in starts))
    reduced: dict[str, list[Any]] = {method: [] for method in methods}

    for together in transports:
        for at in start_groups(network, truth, starts, rows, together):
            begin = None if moved is None else moved[at]
            finals = yield from Transport(network, truth, starts[at], rows, together, begin).run()
            for method in (name for name, order in orders.items() if order in finals):
                reduced[method].append(reduce(finals[orders[method]]))

    for at in start_groups(network, truth, starts, rows, []) if carried or lenses else ():
        device = network.devices[network.depth]
        taken = (rows.take(truth.states[layer]).to(device) for layer in starts[at])
        x = torch.stack(list(taken)) if moved is None else moved[at]
        for method in carried:
            states = yield from in_carrier(network, network.carriers[method], starts[at], x)
            reduced[method].append(reduce(states))
        for method in lenses:
            mapped = (
                network.through_lens(method, *pair) for pair in zip(starts[at], x, strict=True)
            )
            reduced[method].append(
                reduce(torch.stack([each.to(device, network.dtype) for each in mapped]))
            )
    return reduced
