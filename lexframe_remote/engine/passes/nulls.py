"""Null variants: changes too small to matter, whose effects show what rounding alone gives.

In half precision any change, however small, makes all that follows it round another way. A null
variant does no more than that, at the place of a real variant.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..network import Network
from .activations import Activations
from .edits import edited_positions
from .variants import add_step, lasting_steps, start_of

if TYPE_CHECKING:
    from ..types import Pass, Value, Work
    from .steps import EditStep

# With fewer, a root mean square is too often off by a factor of 3.
FEWEST_NULLS, MOST_NULLS = 4, 8
VARIANTS_FOR_A_NULL = 6


def spread_over(variants: Sequence[Value], count: int | None = None) -> list[Value]:
    """Those whose places get a null variant: evenly spaced, and repeated if there are few."""
    count = count or min(MOST_NULLS, max(FEWEST_NULLS, len(variants) // VARIANTS_FOR_A_NULL))
    places = ((2 * index + 1) * len(variants) // (2 * count) for index in range(count))
    return [variants[place] for place in places if variants]


def jitter(x: torch.Tensor, dtype: torch.dtype, seed: int) -> torch.Tensor:
    """A float32 change to states [..., d], after which about a quarter of x rounds the other way.

    Two independent roundings differ by as much. All rows share one draw, so that a prompt gets the
    same in any batch.
    """
    random = torch.Generator("cpu").manual_seed(seed)
    draw = torch.rand(x.shape[-1], generator=random, device="cpu") - 0.5
    return x.float() * draw.to(x.device) * torch.finfo(dtype).eps


def null_changes(
    network: Network, activations: Activations, changes: list[tuple[int, list[EditStep]]]
) -> list[tuple[int, list[EditStep]]]:
    """For ``last_states``: each sequence's null variants, where its real ``changes`` begin."""
    by_sequence: dict[int, list[list[EditStep]]] = {}
    for sequence, steps in changes if network.is_half() else ():
        by_sequence.setdefault(sequence, []).append(steps)
    nulls: list[tuple[int, list[EditStep]]] = []
    for sequence, variants in by_sequence.items():
        length = len(activations.sequences[sequence])
        for seed, steps in enumerate(spread_over(variants)):
            start = start_of(network, steps) if steps else 0  # a function may act anywhere
            edited = {t for step in steps for t in edited_positions(step, 0, length)}
            positions = sorted(edited) or [length - 1]
            change = jitter(activations.states[start][sequence, positions], network.dtype, seed)
            nulls.append((sequence, [add_step(start, positions, change)]))
    return nulls


def rounded_otherwise(
    network: Network, activations: Activations, wanted: Pass
) -> Work[Activations]:
    """The ``wanted`` pass again, from an embedding that is rounded another way.

    Where no layer runs on a variant, its only error is that of the writes, which this shows.
    """
    steps: list[EditStep] = []
    for sequence, ids in enumerate(activations.sequences):
        change = jitter(activations.states[0][sequence, : len(ids)], network.dtype, 0)
        steps += lasting_steps(activations, sequence, range(network.depth + 1))
        steps.append(add_step(0, range(len(ids)), change, sequence))
    twin = yield {**wanted, "edits": steps}
    twin.lasting = activations.lasting
    return twin


def noise_of(effects: torch.Tensor, owners: Sequence[int], count: int) -> torch.Tensor:
    """The root mean square of the null ``effects`` of each of ``count`` sequences, or else 0."""
    index = torch.tensor(owners, dtype=torch.long, device="cpu")
    squares = torch.zeros(count, device="cpu").index_add(0, index, effects.cpu().square())
    return (squares / index.bincount(minlength=count).clamp_min(1)).sqrt()
