"""A lens too large to send is applied here, between two requests that carry only states."""

from __future__ import annotations

import torch

from ..backends.base import Returned, Task, no_supplies
from ..engine.maps import apply_map
from ..engine.protocols import Supplies
from ..engine.transport.methods import LogitLens, MappedLens, NotingLens
from ..engine.types import Feature
from ..errors import RemoteError
from ..fitting.supply import Supplier


def without_large_lenses(
    needs: list[Feature], tasks: list[Task[Returned]], supplies: Supplies, supplier: Supplier
) -> Supplies:
    """The first request notes each state that a lens is asked for. The second gets them mapped."""
    backend, methods = supplier.backend, dict(supplies["methods"])
    lenses = {name: each["maps"] for name, each in methods.items() if "maps" in each}
    maps = [affine for layers in lenses.values() for affine in layers.values()]
    size = sum(tensor.nbytes for affine in maps for tensor in affine.values())
    states_size = 4 * backend.width * len(maps) * sum(each.rows for each in tasks)
    is_large = size > max(supplier.upload_budget, states_size)
    if not (backend.is_remote and is_large) or "derivatives" in needs:
        return supplies
    noting = no_supplies()
    for name in methods:  # no layer need run for the other methods
        noting["methods"][name] = {"carried_by": NotingLens if name in lenses else LogitLens}
    try:
        reply = backend.run(tasks, noting)
    except RemoteError as error:
        error.job_id = None  # its answers are those of the logit lens, so it is no job to fetch
        raise
    dtype = getattr(torch, reply["dtype"])
    for name, layers in lenses.items():
        mapped = {
            layer: [apply_map(layers[layer], x).to(dtype) for x in states.values()]
            for layer, states in reply["lenses"][name].items()
            if layer in layers
        }
        methods[name] = {"carried_by": MappedLens, "mapped_states": mapped}
    return {**supplies, "methods": methods}
