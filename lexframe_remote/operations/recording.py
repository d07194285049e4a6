"""Logits, and activations by the components' names: plain arrays from the model's own pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
import torch

from ..backends.base import task
from ..edits.base import Edit
from ..engine.programs.recording import MASKED_LOGIT, record_at
from ..errors import InputError
from ..resolving.prompts import resolve
from ..resolving.taps import needs_of_taps, shape_of, taps_of
from ..results.vectors import States, states_with_info
from ..support.selection import size_text
from ..text.positions import Positions, is_single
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
from .operation import Checked, Operation, Options, Result, facts_of_edits
from .plan import Facts, Outcome, Plan, numbers
from .states import is_pooled, warn_of_outliers
from .studied import require_no_edges

if TYPE_CHECKING:
    from ..engine.programs.recording import Tap, Tapped

# By name, one prompt's values.
OfPrompt: TypeAlias = dict[str, States]
LOGITS = "logits"
# A request is cut by its tokens. So many numbers to download count as one.
NUMBERS_FOR_A_TOKEN = 1000


@dataclass(frozen=True, kw_only=True)
class LogitOptions:
    """The model's own logits, [prompt, V]: not centred, and after any soft cap.

    In half precision the head runs in float32, so that a difference of two is not rounded away.

    Args:
        position: With several, such as "all", it gives a list: [position, V] for each prompt.
    """

    position: Positions = -1
    edits: Sequence[Edit] = ()


@dataclass(frozen=True)
class ActivationOptions:
    """What components have in the model's own pass: a dict from each name to a float32 array.

    ``stream("activations", prompts, of=..)`` gives such a dict for each prompt in turn.

    Args:
        of: Names, by the block from 0. The write of a head "9.9", of "9.attention" or of "9.mlp"
            is [prompt, d]. So are "9.state", the residual stream after that block, and "embedding".
            A neuron "9.mlp.1234" is [prompt], and "9.neurons" has all of them, [prompt, n].
        position: With several, such as "all", each name has a list: [position, ..] for each prompt.
        pool: With "mean", each value is the mean over those positions.
    """

    of: str | Sequence[str]
    _: KW_ONLY
    position: Positions = -1
    pool: Literal["mean"] | None = None
    edits: Sequence[Edit] = ()


@dataclass(frozen=True)
class ToRecord(Checked):
    item: Item


class RecordsTaps(Operation[Options, PromptLike, ToRecord, "Tapped", Result]):
    """The plan that logits, activations and examples share."""

    def choose(
        self, taps: dict[str, Tap], position: Positions, edits: Sequence[Edit], pools: bool = False
    ) -> None:
        self.taps, self.position, self.edits, self.pools = taps, position, edits, pools
        self.needs = needs_of_taps(taps)
        self.row_numbers = sum(math.prod(shape_of(tap, self.backend)) for tap in taps.values())

    def check(self, given: PromptLike) -> ToRecord:
        resolved = resolve(given, self.backend, positions=self.position, edits=self.edits)
        item = prepare(resolved, self.backend, self.sources)
        if self.needs:
            require_no_edges(item.edits, "the recording of writes and neurons")
        rows = 1 if self.pools else len(item.positions)
        return ToRecord(resolved, [], rows * self.row_numbers, item)

    def plan(self, entries: list[ToRecord]) -> Plan[Tapped]:
        self._require_room(entries)
        items = [entry.item for entry in entries]
        batches = batches_of(items, self.backend, kept=2 if self.needs else 1)
        tasks = []
        for batch in batches:
            tokens, rows = size_of(batch)
            sent_back = (len(batch) if self.pools else rows) * self.row_numbers
            work = task(record_at, **arguments_of(batch, items), taps=self.taps, pools=self.pools)
            tasks.append(work.sized(tokens, rows, sent_back // NUMBERS_FOR_A_TOKEN))
        facts = {
            "names": list(self.taps),
            "pools": self.pools,
            "owners": row_owners(batches),
            "sequences": [piece.item for batch in batches for piece in batch],
            "prompts": list(map(self._facts, entries)),
        }
        return Plan(tasks, facts, needs=sorted({*needs_of(items), *self.needs}))

    def _facts(self, entry: ToRecord) -> Facts:
        return facts_of_edits(entry.item.edits) | {
            "starts_at_first": entry.item.positions[0] == 0,
            "is_single": is_single(entry.resolved.selection),
        }

    def _require_room(self, entries: list[ToRecord]) -> None:
        size = 4 * sum(entry.numbers for entry in entries)
        if size > self.backend.memory_budget and len(entries) > 1 and not self.is_streamed:
            raise InputError(
                f"These arrays would take {size_text(size)}, which passes the memory budget. Take "
                f'them prompt by prompt with frame.stream("{self.kind}", ..), or raise '
                "memory_budget."
            )


def arrays_by_prompt(outcome: Outcome[Tapped]) -> list[dict[str, np.ndarray]]:
    """By name, [position, ...]. A single position and a mean have no such axis."""
    facts, rows = outcome.facts, rows_by_item(outcome.facts["owners"])
    found: list[dict[str, np.ndarray]] = [{} for _ in rows]
    for name in facts["names"]:
        values = numbers(torch.cat([answer["values"][name] for answer in outcome.answers]))
        if facts["pools"]:  # a generation under a function is read in several sequences
            sums = np.zeros((len(rows), *values.shape[1:]))
            np.add.at(sums, facts["sequences"], values)
        for index, (own, prompt) in enumerate(zip(rows, facts["prompts"], strict=True)):
            if facts["pools"]:
                found[index][name] = sums[index] / len(own)
            else:
                found[index][name] = values[own[0] if prompt["is_single"] else own]
    for name in outcome.answers[0]["norms"]:
        norms = numbers(torch.cat([answer["norms"][name] for answer in outcome.answers]))
        pairs = zip(rows, facts["prompts"], strict=True)
        warn_of_outliers((norms[own] for own, prompt in pairs if prompt["starts_at_first"]), name)
    return found


class ReadLogits(RecordsTaps[LogitOptions, States]):
    kind, title = "logits", "Reading logits"

    def check_options(self, options: LogitOptions) -> None:
        tap: Tap = {"layer": self.backend.depth, "part": "logits", "unit": None}
        self.choose({LOGITS: tap}, options.position, options.edits)

    @staticmethod
    def assemble(outcome: Outcome[Tapped]) -> list[States]:
        logits = (each[LOGITS] for each in arrays_by_prompt(outcome))
        return [
            states_with_info(np.where(own == MASKED_LOGIT, -np.inf, own), outcome.info(prompt))
            for own, prompt in zip(logits, outcome.facts["prompts"], strict=True)
        ]

    @staticmethod
    def gathered(results: list[States]) -> States | list[States]:
        return _stacked(_required(results), axes=1)


class ReadActivations(RecordsTaps[ActivationOptions, OfPrompt]):
    kind, title = "activations", "Reading activations"

    def check_options(self, options: ActivationOptions) -> None:
        taps = taps_of(options.of, self.backend)
        self.choose(taps, options.position, options.edits, is_pooled(options.pool))

    @staticmethod
    def assemble(outcome: Outcome[Tapped]) -> list[OfPrompt]:
        infos = map(outcome.info, outcome.facts["prompts"])
        return [
            {name: states_with_info(array, info) for name, array in own.items()}
            for own, info in zip(arrays_by_prompt(outcome), infos, strict=True)
        ]

    @staticmethod
    def gathered(results: list[OfPrompt]) -> dict[str, Any]:
        return {
            name: _stacked([each[name] for each in results], axes=0 if ".mlp." in name else 1)
            for name in _required(results)[0]
        }


def _required(results: list[Result]) -> list[Result]:
    if not results:
        raise InputError("No prompt is given. Give at least one, in a list.")
    return results


def _stacked(arrays: list[States], axes: int) -> States | list[States]:
    """One array, where a position's value has that many ``axes`` and no prompt has more."""
    if any(each.ndim > axes for each in arrays):
        return [
            each if each.ndim > axes else states_with_info(each[None], each.info) for each in arrays
        ]
    infos = [each.info for each in arrays if each.info]
    edits = tuple(dict.fromkeys(edit for info in infos for edit in info.edits))
    is_one_experiment = len({info.experiment for info in infos}) == 1
    experiment = infos[0].experiment if is_one_experiment else None
    return states_with_info(np.stack(arrays), replace(infos[0], edits=edits, experiment=experiment))
