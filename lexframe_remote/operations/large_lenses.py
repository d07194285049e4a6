"""A lens too large to send is applied here, between two requests that carry only states."""

from __future__ import annotations

from typing import Any

import torch

from ..backends.base import Task, no_supplies
from ..engine.maps import apply_map
from ..engine.types import Supplies
from ..fitting.supply import Fitted
from .plan import Plan


def without_large_lenses(
    plan: Plan[Any], tasks: list[Task], supplies: Supplies, fitted: Fitted
) -> Supplies:
    """The first request notes each state that a lens is asked for. The second gets them mapped."""
    subject, lenses = fitted.subject, supplies["lenses"]
    maps = [affine for layers in lenses.values() for affine in layers.values()]
    size = sum(tensor.nbytes for affine in maps for tensor in affine.values())
    states_size = 4 * subject.width * len(maps) * sum(task.rows for task in tasks)
    if (
        not subject.is_remote
        or "derivatives" in plan.needs
        or size <= max(fitted.upload_budget, states_size)
    ):
        return supplies
    noting: Supplies = {
        **no_supplies(),
        "orders": dict.fromkeys(supplies["orders"]),  # no layer need run for the other methods
        "lenses": {
            kind: {layer: {"asked": {}} for layer in layers} for kind, layers in lenses.items()
        },
    }
    reply = subject.run(tasks, noting)
    dtype = getattr(torch, reply["dtype"])
    mapped = {
        kind: {
            layer: {
                "mapped": [
                    apply_map(affine, x).to(dtype)
                    for x in reply["lenses"][kind][layer]["asked"].values()
                ]
            }
            for layer, affine in layers.items()
        }
        for kind, layers in lenses.items()
    }
    return {**supplies, "lenses": mapped}
