"""The reading of a caller's own vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from ..backends.base import task
from ..context import warn
from ..dictionaries.files import Vectors
from ..edits.base import Edit
from ..edits.model import components_of
from ..edits.states import VectorsLike
from ..engine.programs.vectors import read_vectors
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..methods import Anchors, Order, method_named, resolve_method
from ..models.limits import require_few_tokens
from ..resolving.edits import needs_for
from ..resolving.prompts import Resolved, resolve
from ..resolving.vectors import are_names, placed_vectors
from ..results.vectors import TokenChanges, VectorReading
from ..support.selection import finite_number, one_of
from ..text.positions import At
from ..text.prompts import PromptLike
from .directions import defined_layer
from .operation import Operation
from .plan import Outcome, Plan
from .reading import top_tokens
from .studied import NO_EDITS, Studied, needs_of_edits, require_no_function, studied_edits

if TYPE_CHECKING:
    from ..engine.programs.vectors import PromotedTokens

    Measured = Literal[
        "promoted_ids", "promoted_change", "suppressed_ids", "suppressed_change", "kl"
    ]

# Model-written, and about nothing in particular.
NEUTRAL_PROMPT = "The next part of the text has to do with the"


@dataclass(frozen=True, kw_only=True)
class VectorOptions:
    """The tokens that your own directions promote and suppress. Gives a ``VectorReading``.

    Args:
        vectors: An array [vector, d]; what ``load_vectors`` gives; or neurons such as "9.mlp.1234",
            which stand for what they write at an activation of one.
        layer: Whose state they go into. Neurons, and most files of vectors, know their own.
        prompt: By default a neutral one.
        mode: "add" a vector to the state, or "replace" the state with it.
        scale: The norm of what is added, as a share of the state's.
    """

    layer: int | None = None
    prompt: PromptLike | None = None
    position: int | At = -1
    mode: Literal["add", "replace"] = "add"
    scale: float = 0.1
    order: Order = None
    method: str | None = None
    top_k: int = 5
    words_only: bool = False
    carrier: PromptLike | None = None
    anchors: Anchors = None
    edits: Sequence[Edit] = ()


@dataclass(frozen=True)
class ToPlace(Studied):
    """By layer, vectors or the numbers of neurons. ``order`` has each name's row among
    all those.
    """

    by_layer: dict[int, torch.Tensor | list[int]]
    order: list[int]
    names: tuple[str, ...]
    before_mlp: bool = False


class ReadVectors(
    Operation[
        VectorOptions,
        Vectors | VectorsLike | Sequence[str],
        ToPlace,
        "PromotedTokens",
        VectorReading,
    ]
):
    kind, title = "read_vectors", "Reading vectors"

    def check_options(self, options: VectorOptions) -> None:
        backend, self.method = self.backend, resolve_method(options.method, options.order)
        self.settings = resolve_settings(backend, [self.method], options.carrier, options.anchors)
        adds = one_of(options.mode, ("add", "replace"), "mode") == "add"
        self.scale = finite_number(options.scale, "scale") if adds else None
        self.is_listed, self.top_k = top_tokens(
            backend.vocabulary, options.words_only, options.top_k
        )

    def check(self, given: Vectors | VectorsLike | Sequence[str]) -> ToPlace:
        prompt = NEUTRAL_PROMPT if self.options.prompt is None else self.options.prompt
        resolved = resolve(
            prompt, self.backend, positions=self.options.position, edits=self.options.edits
        )
        entry = (self._neurons if are_names(given) else self._vectors)(given, resolved)
        entry = replace(entry, edits=studied_edits(resolved, self.backend, self.sources))
        if entry.before_mlp or method_named(self.method).responds:
            require_no_function(
                entry.edits, "the reading of vectors", "choose a lens as the method"
            )
        if resolved.position == 0:
            warn("Position 0 is exact in every stream, so the order has no effect there.")
        require_few_tokens(2 * len(entry.names), self.top_k, self.backend.memory_budget)
        return entry

    def _neurons(self, names: object, resolved: Resolved) -> ToPlace:
        if self.options.layer is not None:
            raise InputError("A neuron is read at its own layer. Leave the layer out.")
        neurons = components_of(names, self.backend, "neuron")
        by_layer: dict[int, torch.Tensor | list[int]] = {
            defined_layer(self.supplier, layer, self.method): [
                each.number or 0 for each in neurons if each.layer == layer
            ]
            for layer in sorted({each.layer for each in neurons})
        }
        order = np.argsort([each.layer for each in neurons], kind="stable").argsort().tolist()
        return ToPlace(
            resolved,
            [],
            0,
            NO_EDITS,
            NO_EDITS,
            by_layer,
            order,
            tuple(each.name for each in neurons),
        )

    def _vectors(self, given: object, resolved: Resolved) -> ToPlace:
        array, names, layer, part = placed_vectors(given, self.options.layer, self.backend)
        before_mlp = part == "attention"
        if self.scale is not None and not array.any(1).all():
            zero = names[array.any(1).argmin()]
            raise InputError(f"Vector {zero} is zero, and has no direction. Leave it out.")
        layer = defined_layer(self.supplier, layer, self.method)
        order = list(range(len(array)))
        return ToPlace(
            resolved,
            [],
            0,
            NO_EDITS,
            NO_EDITS,
            {layer: torch.tensor(array)},
            order,
            names,
            before_mlp and layer > 0,
        )

    def plan(self, entries: list[ToPlace]) -> Plan[PromotedTokens]:
        (entry,) = entries
        here, layers = entry.resolved.position, list(entry.by_layer)
        tasks = [
            task(
                read_vectors,
                ids=entry.resolved.ids[: here + 1],
                layer=layer,
                vectors=vectors,
                scale=self.scale,
                method=self.method,
                top_k=self.top_k,
                is_listed=self.is_listed,
                before_mlp=entry.before_mlp,
                edits=entry.edits.sent(),
            ).sized(here + 1, len(vectors))
            for layer, vectors in entry.by_layer.items()
        ]
        fields = {
            "prompt": entry.resolved.prompt,
            "position": here,
            "layer": layers[0] if len(layers) == 1 else None,
            "scale": self.scale,
            "mode": self.options.mode,
            "names": entry.names,
            "before_mlp": entry.before_mlp,
        }
        facts = {
            "fields": fields,
            "method": self.method,
            "order": entry.order,
            "prompt": entry.facts(),
        }
        return Plan(
            tasks,
            facts,
            self.settings,
            layers,
            needs_for(entry.before_mlp, False) + needs_of_edits(entries),
        )

    @staticmethod
    def assemble(outcome: Outcome[PromotedTokens]) -> list[VectorReading]:
        def joined(name: Measured) -> np.ndarray:
            whole = torch.cat([answer[name] for answer in outcome.answers]).numpy()
            return whole[outcome.facts.get("order", slice(None))]

        def listed(ids: np.ndarray, change: np.ndarray) -> TokenChanges:
            return TokenChanges(ids, outcome.vocabulary.texts(ids), change)

        reading = VectorReading(
            info=outcome.info(outcome.facts.get("prompt")),
            promoted=listed(joined("promoted_ids"), joined("promoted_change")),
            suppressed=listed(joined("suppressed_ids"), joined("suppressed_change")),
            kl=joined("kl"),
            **outcome.facts["fields"],
        )
        return [reading]
