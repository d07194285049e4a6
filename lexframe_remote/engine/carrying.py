"""From states to the head's input, by any method: a lens, a transport or a carrier."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .carriers import carriers_of, in_carriers
from .forward import Truth
from .network import Network
from .rows import Rows
from .scheduling import Transport, start_groups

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
    transported = sorted(set(orders.values()))
    runs = bool(transported) + len(carriers_of(network, carried))
    network.expect(runs * sum(network.depth - start for start in starts))
    reduced: dict[str, list[Any]] = {method: [] for method in methods}

    for at in start_groups(network, len(starts), rows, transported) if transported else ():
        begin = None if moved is None else moved[at]
        finals = yield from Transport(network, truth, starts[at], rows, transported, begin).run()
        for method, order in orders.items():
            reduced[method].append(reduce(finals[order]))

    for at in start_groups(network, len(starts), rows, []) if carried or lenses else ():
        device = network.devices[network.depth]
        taken = (rows.take(truth.states[layer]).to(device) for layer in starts[at])
        x = torch.stack(list(taken)) if moved is None else moved[at]
        found = yield from in_carriers(network, carried, starts[at], x)
        for method in lenses:
            mapped = (
                network.through_lens(method, *pair) for pair in zip(starts[at], x, strict=True)
            )
            found[method] = torch.stack([each.to(device, network.dtype) for each in mapped])
        for method, states in found.items():
            reduced[method].append(reduce(states))
    return reduced
