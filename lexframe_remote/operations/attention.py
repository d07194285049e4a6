"""Where each head looks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import task
from ..context import warn
from ..edits.base import Edit
from ..edits.model import components_of
from ..engine.programs.attention import UNKNOWN, attention
from ..errors import InputError
from ..models.limits import DEFAULT_MEMORY
from ..models.routes import route_of
from ..resolving.edits import sent_edits
from ..resolving.prompts import resolve
from ..results.circuits import Attention
from ..support.selection import Indices, resolve_indices, size_text
from ..text.prompts import PromptLike
from .batching import by_length
from .operation import Operation
from .plan import Facts, Outcome, Plan, numbers
from .studied import NO_EDITS, Studied, batch_kinds, needs_of_edits, studied_edits

if TYPE_CHECKING:
    from ..engine.programs.attention import Weights
    from ..engine.types import LayerShape

# The reply, the result, and a copy on the way between them.
BYTES_PER_WEIGHT = 3 * 4


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """Attention patterns: the weights of each head in some layers. Gives an ``Attention``.

    Args:
        heads: Those to show, such as "9.9". Without ``layers``, only their layers are run.
    """

    layers: Indices | None = None
    heads: str | Sequence[str] = ()
    edits: Sequence[Edit] = ()


class ReadAttention(Operation[AttentionOptions, PromptLike, Studied, "Weights", Attention]):
    kind, title = "attention", "Reading attention"

    def check_options(self, options: AttentionOptions) -> None:
        depth, self.shown = self.backend.depth, components_of(options.heads, self.backend, "head")
        self.layers = sorted({head.layer for head in self.shown}) or list(range(1, depth + 1))
        if options.layers is not None and not (
            isinstance(options.layers, str) and options.layers == "all"
        ):
            self.layers = resolve_indices(options.layers, depth + 1, "layer")
        elif options.layers is not None:
            self.layers = list(range(1, depth + 1))
        if 0 in self.layers:
            raise InputError(
                f"Layer 0 is the embedding, which has no attention. Choose from 1 to {depth}."
            )
        for head in (each for each in self.shown if each.layer not in self.layers):
            raise InputError(f"Head {head.name} is in layer {head.layer}. Add that to the layers.")

    def check(self, given: PromptLike) -> Studied:
        """It may be a data set's prompt, so its target and source are no fault."""
        backend = self.backend
        resolved = resolve(given, backend, edits=self.options.edits, target=None, source=None)
        count = len(self.layers) * backend.architecture["heads"] * len(resolved.prompt) ** 2
        budget = backend.options.memory_budget or max(backend.memory_budget, DEFAULT_MEMORY)
        if count * BYTES_PER_WEIGHT > budget:
            raise InputError(
                f"The weights of {len(self.layers)} layers over {len(resolved.prompt):,} tokens "
                f"need "
                f"{size_text(count * BYTES_PER_WEIGHT)}, and the memory budget is "
                f"{size_text(budget)}. Choose fewer layers or heads, or raise it."
            )
        return Studied(
            resolved, [], count, studied_edits(resolved, backend, self.sources), NO_EDITS
        )

    def plan(self, entries: list[Studied]) -> Plan[Weights]:
        sequences = [entry.resolved.ids for entry in entries]
        batches = by_length(
            sequences, list(map(len, sequences)), self.backend, batch_kinds(entries), arrays=1
        )
        tasks = [
            task(
                attention,
                sequences=[sequences[index] for index in batch],
                layers=sorted(set(self.layers)),
                edits=sent_edits(entries[index].edits for index in batch),
            ).sized(len(batch) * len(sequences[batch[-1]]))
            for batch in batches
        ]
        has_functions = any(entry.edits.functions for entry in entries)
        if has_functions or not route_of(self.backend.architecture).is_known:
            tasks = [replace(each, wants_eager=True) for each in tasks]
        facts = {
            "batches": batches,
            "prompts": [entry.facts() | {"prompt": entry.resolved.prompt} for entry in entries],
            "layers": self.layers,
            "attending": [
                k for k in self.layers if _attends(self.backend.architecture["layers"][k - 1])
            ],
            "heads": max(1, self.backend.architecture["heads"]),
            "shown": tuple(dict.fromkeys(head.name for head in self.shown)),
        }
        return Plan(tasks, facts, needs=needs_of_edits(entries))

    @staticmethod
    def assemble(outcome: Outcome[Weights]) -> list[Attention]:
        return [_attention(outcome, *each) for each in outcome.by_prompt()]


def _attends(shape: LayerShape) -> bool:
    return shape["mixer"] is not None and shape["mixer_chunk"] == 1


def _attention(outcome: Outcome[Weights], prompt: Facts, answer: Weights, row: int) -> Attention:
    facts, length, found = outcome.facts, len(prompt["prompt"]), answer["weights"].pop(row)
    weights = np.full((len(facts["layers"]), facts["heads"], length, length), np.nan, np.float32)
    if any(k not in found or (found[k] == UNKNOWN).any() for k in facts.get("attending", ())):
        warn(
            "Some layer's attention gives out no weights, and masks cannot tell them all, so those "
            'cells are NaN. Load the model with attn_implementation="eager".'
        )
    for own, layer in zip(weights, facts["layers"], strict=True):
        if layer in found:
            made = numbers(found[layer])
            own[: len(made)] = np.where(made == UNKNOWN, np.nan, made)
    return Attention(
        outcome.info(prompt), prompt["prompt"], facts["layers"], weights, facts["shown"]
    )
