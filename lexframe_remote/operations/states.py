"""The residual stream itself."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch

from ..backends.base import task
from ..context import warn
from ..edits.base import Edit
from ..engine.programs import vectors as program
from ..errors import InputError
from ..resolving.prompts import listed_prompts, resolve
from ..results.vectors import States, states_with_info
from ..support.selection import Indices, one_of, resolve_layers
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .batching import (
    Item,
    arguments_of,
    batches_of,
    needs_of,
    prepare,
    row_owners,
    rows_by_item,
    size_of,
)
from .operation import Checked, Given, Operation
from .plan import Outcome, Plan, numbers

# Times the median length of the other states.
OUTLIER = 5


@dataclass(frozen=True, kw_only=True)
class StatesByPositionOptions:
    """The residual stream at every position of one prompt, [position, layer, d]."""

    layers: Indices | None = None
    edits: Sequence[Edit] = ()


@dataclass(frozen=True, kw_only=True)
class StatesOptions(StatesByPositionOptions):
    """The residual stream, [prompt, layer, d]. The last layer's is before the final norm.

    Args:
        pool: With "mean", ``position`` may be a span, over which each state is the mean.
    """

    position: Positions = -1
    pool: Literal["mean"] | None = None


Chosen = TypeVar("Chosen", bound=StatesByPositionOptions)


@dataclass(frozen=True)
class ToGather(Checked):
    items: list[Item]


class GathersStates(Operation[Chosen, Given, ToGather, "program.GatheredStates", States]):
    kind, title = "states", "Reading states"
    pools = False

    def entry_of(self, prompts: Iterable[PromptLike], positions: Positions) -> ToGather:
        backend, edits = self.backend, self.options.edits
        resolved = [resolve(each, backend, positions=positions, edits=edits) for each in prompts]
        if not resolved:
            raise InputError("states takes one position in each of one or more prompts.")
        return ToGather(
            resolved[0], [], 0, [prepare(each, backend, self.sources) for each in resolved]
        )

    def plan(self, entries: list[ToGather]) -> Plan[program.GatheredStates]:
        items, layers = entries[0].items, resolve_layers(self.options.layers, self.backend.depth)
        batches = batches_of(items, self.backend)
        tasks = [
            task(program.read_states, **arguments_of(batch, items), layers=layers).sized(
                *size_of(batch)
            )
            for batch in batches
        ]
        edits = dict.fromkeys(each for item in items for each in item.edits.descriptions)
        facts = {"owners": row_owners(batches), "edits": tuple(edits), "pools": self.pools}
        facts["starts_at_first"] = [item.positions[0] == 0 for item in items]
        return Plan(tasks, facts, needs=needs_of(items))

    @staticmethod
    def assemble(outcome: Outcome[program.GatheredStates]) -> list[States]:
        states = torch.cat([answer["states"] for answer in outcome.answers], dim=1).transpose(0, 1)
        by_prompt = [numbers(states[rows]) for rows in rows_by_item(outcome.facts["owners"])]
        if outcome.facts.get("pools"):
            firsts = zip(by_prompt, outcome.facts.get("starts_at_first", ()), strict=False)
            norms = (np.linalg.norm(each, axis=-1) for each, is_first in firsts if is_first)
            warn_of_outliers(norms, "state")
            by_prompt = [each.mean(0, keepdims=True) for each in by_prompt]
        return [states_with_info(np.concatenate(by_prompt), outcome.info(outcome.facts))]


class ReadStates(GathersStates[StatesOptions, Iterable[PromptLike]]):
    def check_options(self, options: StatesOptions) -> None:
        self.pools = is_pooled(options.pool)

    def check(self, given: Iterable[PromptLike]) -> ToGather:
        entry = self.entry_of(listed_prompts(given), self.options.position)
        if not self.pools and any(len(item.positions) != 1 for item in entry.items):
            raise InputError(
                "states takes one position in each of one or more prompts. For several, give "
                'pool="mean".'
            )
        return entry


class ReadStatesByPosition(GathersStates[StatesByPositionOptions, PromptLike]):
    def check(self, given: PromptLike) -> ToGather:
        return self.entry_of([given], "all")


def is_pooled(pool: str | None) -> bool:
    return pool is not None and bool(one_of(pool, ["mean"], "pool"))


def warn_of_outliers(norms: Iterable[np.ndarray], what: str) -> None:
    """``norms`` [position, ...] are those in each mean that begins at a prompt's first token."""
    longer = (each for each in norms if len(each) > 1)
    if any((each[0] > OUTLIER * np.median(each[1:], axis=0)).any() for each in longer):
        warn(
            f"The first token's {what} is far longer than the others, so it makes most of this "
            'mean. To leave it out, give position="1:".'
        )
