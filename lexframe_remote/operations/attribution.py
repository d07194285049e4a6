"""The effect of each write on a target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..backends.base import Task, task
from ..edits.base import Edit
from ..engine.programs.attribution import attribute
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..methods import Anchors, Order, method_named, require_transport, resolve_method
from ..resolving.contrasts import at_first_difference
from ..resolving.edits import needs_for, sent_edits
from ..resolving.prompts import resolve
from ..results.interventions import Attribution
from ..support.components import neuron_name
from ..support.selection import WRITE_PARTS, whole_number
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.targets import TargetLike
from .batching import by_length
from .operation import Operation
from .plan import Facts, Outcome, Plan, numbers
from .studied import Studied, batch_kinds, needs_of_edits, require_no_function, studied_edits
from .targets import (
    Pairing,
    absent_heads,
    noise_of,
    pairing_of,
    spelling_of_targets,
    target_of,
    verdict_of,
    with_notice_of_noise,
)

if TYPE_CHECKING:
    from ..engine.programs.attribution import Attributed, Form

# Each costs as much as a head does.
MOST_NEURONS = 10_000


@dataclass(frozen=True, kw_only=True)
class AttributeOptions:
    """How much the target falls when each write is removed. Gives an ``Attribution``.

    At an order, the later layers respond to the removal. ``method="direct"`` is direct logit
    attribution, in which none does. The write is removed at ``position``, and the target is read in
    the prediction made there.

    Args:
        linear: The readout times the write, in place of really removing it. With a source and
            ``order="inf"``, this is attribution patching.
        heads: Also each head's write.
        source: A prompt whose write replaces this prompt's, in place of zero.
        source_position: Where that write is taken.
        neurons: Screen all neurons by the linear form, which for "direct" is exact, and measure
            this many of the largest as the other writes are.
        propagate: Remove a write where it is made, as a hook does, so that its own layer responds
            too. ``order="inf"`` is then the total effect. By default it is removed after its layer.
    """

    target: TargetLike | None = None
    order: Order = None
    method: str | None = None
    position: int | At = -1
    linear: bool = False
    heads: bool = False
    source: PromptLike | None = None
    source_position: int | At | None = None
    anchors: Anchors = None
    neurons: int = 0
    edits: Sequence[Edit] = ()
    propagate: bool = False


@dataclass(frozen=True)
class ToAttribute(Studied):
    """``ids`` and ``source_ids`` end at the positions that are compared."""

    ids: list[int]
    pairing: Pairing | None
    source_ids: list[int]


class Attribute(Operation[AttributeOptions, PromptLike, ToAttribute, "Attributed", Attribution]):
    kind, title = "attribute", "Attributing"

    def check_options(self, options: AttributeOptions) -> None:
        method = resolve_method(options.method, options.order, attributes=True)
        self.method = require_transport(method, "attribution")
        self.settings = resolve_settings(self.backend, [method], anchors=options.anchors)
        self.form: Form = "linear" if options.linear else "difference"
        if method == "direct":
            self.form = "direct"
        if options.propagate and self.form != "difference":
            raise InputError(
                f"No layer is run again in the {self.form} form, so the write's own cannot "
                'respond. Leave propagate out, or give order="inf" alone.'
            )
        self.parts = len(WRITE_PARTS) + (self.backend.architecture["heads"] if options.heads else 0)
        self.neurons = whole_number(options.neurons or 0, "neurons", 0, MOST_NEURONS)
        self.has_gradient = self.form == "linear" or (self.neurons > 0 and method != "direct")

    def check(self, given: PromptLike) -> ToAttribute:
        options, backend = self.options, self.backend
        resolved = resolve(
            given,
            backend,
            positions=options.position,
            target=options.target,
            source=options.source,
            edits=options.edits,
        )
        resolved = at_first_difference(resolved, backend)
        tokens, ids = resolved.targets(), resolved.ids[: resolved.position + 1]
        pairing, source_ids = None, []
        if resolved.source is not None:
            pairing = pairing_of(resolved, backend, options.source_position)
            source_ids = pairing.source.ids[: pairing.positions[0] + 1]
        elif options.source_position is not None:
            raise InputError("A source position needs a source prompt. Give source= too.")
        edits = studied_edits(resolved, backend, self.sources)
        if method_named(self.method).responds and (self.has_gradient or self.method != "native"):
            what = "the linear form" if self.has_gradient else "a finite order"
            require_no_function(edits, what, 'use method="direct", or order="inf" alone')
        source_edits = studied_edits(pairing.source if pairing else None, backend, self.sources)
        count = backend.depth * self.parts
        return ToAttribute(resolved, tokens, count, edits, source_edits, ids, pairing, source_ids)

    def plan(self, entries: list[ToAttribute]) -> Plan[Attributed]:
        layers = list(range(1, self.backend.depth + 1))
        kinds = [entry.pairing is None for entry in entries]
        batches = by_length(
            [entry.ids for entry in entries],
            list(map(self._cost, entries)),
            self.backend,
            batch_kinds(
                entries, range(len(entries)) if self.form == "linear" or self.neurons else kinds
            ),
        )
        facts = {
            "batches": batches,
            "prompts": list(map(self._facts, entries)),
            "method": self.method,
            "parts": self.parts,
            "absent_heads": absent_heads(self.backend, layers),
            "defined": self.supplier.defined_layers(self.method, layers),
        }
        needs = needs_for(True, self.options.heads) + needs_of_edits(entries)
        if self.has_gradient or self.form == "direct":
            needs.append("derivatives" if self.has_gradient else "direct")
        if self.neurons:
            needs.append("neurons")
        tasks = [self._task([entries[index] for index in batch]) for batch in batches]
        return Plan(tasks, facts, self.settings, layers, needs, spelling_of_targets(entries))

    @staticmethod
    def assemble(outcome: Outcome[Attributed]) -> list[Attribution]:
        return with_notice_of_noise([_attribution(outcome, *each) for each in outcome.by_prompt()])

    def _cost(self, entry: ToAttribute) -> int:
        """It keeps the states, two writes and the heads, and three arrays of moved states."""
        return 4 * max(len(entry.ids), len(entry.source_ids)) + 3 * self.parts

    def _task(self, batch: list[ToAttribute]) -> Task[Attributed]:
        return task(
            attribute,
            sequences=[entry.ids for entry in batch],
            sets=[entry.sets() for entry in batch],
            sources=[entry.source_ids for entry in batch] if batch[0].pairing else None,
            method=self.method,
            form=self.form,
            heads=bool(self.options.heads),
            neurons=self.neurons,
            propagate=bool(self.options.propagate),
            edits=sent_edits(entry.edits for entry in batch),
            source_edits=sent_edits(entry.source_edits for entry in batch),
        ).sized(len(batch) * self._cost(batch[-1]), len(batch) * (1 + self.parts))

    def _facts(self, entry: ToAttribute) -> Facts:
        pairing = entry.pairing
        fields = {
            "prompt": entry.resolved.prompt,
            "position": entry.resolved.position,
            "position_name": entry.resolved.position_names()[0],
            "linear": bool(self.options.linear),
            "propagate": bool(self.options.propagate),
            "source": pairing and pairing.source.prompt,
            "source_position": pairing and pairing.positions[0],
            "alignment": pairing and pairing.alignment,
        }
        places = (step.at for _, step in entry.edits.steps)
        adds = any(place["part"] == "state" and place["layer"] > 0 for place in places)
        adds = adds or bool(entry.edits.functions)
        return entry.facts() | {"fields": fields, "adds": adds}


def _neurons(answer: Attributed, slots: np.ndarray) -> Facts:
    """A layer's neurons fill its slots in their order."""
    if "neurons" not in answer:
        return {}
    layers = np.array([layer for layer, _ in answer["neurons"]])
    effects = slots[layers - 1, np.arange(len(layers)) - np.searchsorted(layers, layers)]
    order = np.argsort(-np.abs(effects), kind="stable")
    names = tuple(neuron_name(*answer["neurons"][index]) for index in order)
    return {"neurons": names, "neuron_effects": effects[order]}


def _attribution(
    outcome: Outcome[Attributed], prompt: Facts, answer: Attributed, row: int
) -> Attribution:
    effects, parts = numbers(answer["effects"][row]), len(WRITE_PARTS)
    effects[~np.array(outcome.facts["defined"])] = np.nan
    first_slot = outcome.facts.get("parts") or effects.shape[1]
    effects, slots = effects[:, :first_slot], effects[:, first_slot:]
    head_effects = None
    if effects.shape[1] > parts:
        head_effects = np.where(outcome.facts["absent_heads"], np.nan, effects[:, parts:])
    return Attribution(
        info=outcome.info(prompt, derivatives=answer.get("derivatives", [])),
        target=target_of(outcome.vocabulary, answer["targets"][row], prompt["first_of"]),
        base=float(answer["base"][row]),
        layers=np.arange(1, len(effects) + 1),
        effects=effects[:, :parts],
        head_effects=head_effects,
        embedding=float(answer["embedding"][row]) if "embedding" in answer else None,
        bias=float(answer["bias"][row]) if "bias" in answer else None,
        added=float(answer["added"][row]) if "added" in answer and prompt["adds"] else None,
        top_id=answer["top"][row],
        correct=verdict_of(answer, row),
        noise=noise_of(answer, row),
        **_neurons(answer, slots),
        **prompt["fields"],
    )
