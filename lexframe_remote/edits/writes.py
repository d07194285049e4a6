"""Edits that put zero or a mean in place of a write, and what they share with patches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from ..engine.edits.steps import AlongEdges, MaskWeights, SetUnits, SetValue, Step
from ..errors import InputError
from ..support.components import ARROW, Kind, component, is_a_name, is_an_edge
from ..support.graph import ends_of
from ..support.records import storable
from ..support.selection import (
    WRITE_PARTS,
    Indices,
    list_iterators,
    one_of,
    plain,
)
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .base import Declared
from .description import OWN
from .extent import Extent, Span
from .model import Model, count_of, units_of

if TYPE_CHECKING:
    from ..engine.types import End, Part, StepAt, ValueSource

LIKE_A_HOOK = "removed where it is written, as by a hook"
UNLIKE_A_HOOK = "removed after the layer, unseen by its MLP; a hook would propagate"
PARTS: dict[str, list[Part]] = {
    "state": ["state"],
    "layer": ["attention", "mlp"],
    "attention": ["attention"],
    "mlp": ["mlp"],
}
PARTS_OF_KINDS: dict[Kind, str] = {
    "head": "attention",
    "attention": "attention",
    "mlp": "mlp",
    "neuron": "mlp",
    "neurons": "mlp",
    "state": "state",
}


@storable
@dataclass(frozen=True)
class Ablate(Declared):
    """Zero or mean ablation of a write: what a part of a layer adds to the residual stream.

    ``Ablate("9.6", propagate=True)`` is the field's ablation of head 9.6 at the last position.

    Args:
        layer: A component's name, such as "9.6", "9.attention", "9.mlp", "9.mlp.1234" or
            "9.neurons", which counts blocks from 0. Or an edge, such as "5.5->8.6.v", whose
            receiver alone loses the write. Or else one layer or several, which count from 1.
        part: With a layer: the whole "layer"'s write, the "attention"'s or the "mlp"'s.
        position: Where it acts.
        head: Only these heads of the attention.
        propagate: True removes the write where it is made, as a hook does, so the layer's own MLP
            sees that. False subtracts it after the layer, as ``attribute`` does, and is the default
            unless there are ``sources``.
        mean: Prompts whose mean write takes the place of zero, at the edit's position in each. A
            prompt's own ``positions`` stand only for an ``At`` that is not in it.
        sources: Attention loses only what it read at these positions: a mask after the softmax,
            so its other weights are not renormalised. Their share of the output's bias goes too.
        pool: True makes one mean over all tokens, and False one for each position. Left out, only
            "all" pools. A range such as "1:" pools those positions of each prompt alone.
        neuron: Only these neurons of the MLP, whose activations are set as by a hook.
    """

    layer: Indices
    part: str = "layer"
    _: KW_ONLY
    position: Positions = -1
    head: int | Sequence[int] | None = None
    propagate: bool | None = None
    mean: Sequence[PromptLike] | None = field(default=None, repr=False)
    sources: Positions | None = field(default=None, repr=False)
    pool: bool | str | None = field(default=None, repr=False)
    neuron: int | Sequence[int] | str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position", "head", "sources", "neuron")
        spell_out(self, "layer", WRITE_PARTS)
        if self.propagate is None:
            object.__setattr__(self, "propagate", self.sources is not None)
        if self.sources is not None and (self.part != "attention" or self.mean is not None):
            raise InputError(
                'Sources are what attention reads. Give the part "attention", and no mean.'
            )
        if self.pool is not None and self.mean is None:
            raise InputError("pool says how a mean is made. Give mean= too.")
        list_the_mean(self)

    def steps(self, extent: Extent) -> list[Step]:
        span = extent.span(self.position)
        layers = [] if is_an_edge(self.layer) else extent.layers(self.layer, are_writes=True)
        if self.sources is not None:
            read_at = extent.sources_read(self.sources, span)
            steps: list[Step] = []
            for layer in layers:
                heads = units_of(self.head, layer, extent.model)
                chosen = None if self.head is None else heads
                steps.append(
                    MaskWeights(span.at(layer, "weights"), read_at, chosen, bool(self.propagate))
                )
            return steps
        source = None
        if self.mean is not None:
            span, source = extent.sources.of_mean(extent, self.mean, self.position, self.pool)
        if is_an_edge(self.layer):
            return steps_along_edge(self.layer, span, source, extent.model)
        return setting_steps(self, layers, span, source, extent.model)

    def experiment(self, step: Step) -> dict[str, Any]:
        found = super().experiment(step)
        if self.sources is not None:
            found["place"]["part"] = self.part
        return found

    def text(self, hidden: tuple[str, ...] = ()) -> str:
        text = super().text(hidden)
        if self.mean is not None:
            how = {None: "", True: ", pooled over their tokens", False: ", at each position"}
            text += f" to the mean of {len(self.mean)} prompts"
            text += how[None if self.pool is None else bool(self.pool)]
            text += f" at {self.pool!r}" if isinstance(self.pool, str) else ""
        if self.sources is not None:
            text += f" of what it read at {OWN if hidden else repr(self.sources)}"
        return text + of_neurons(self)

    def shown(self) -> dict[str, str]:
        return shown_fields(self, super().shown())

    def notes(self) -> list[str]:
        how = [LIKE_A_HOOK if self.propagate else UNLIKE_A_HOOK] if self.part == "attention" else []
        return super().notes() + how


class SetsAPlace(Protocol):
    """The fields that ``Ablate`` and ``Patch`` share."""

    @property
    def layer(self) -> Indices: ...
    @property
    def part(self) -> str: ...
    @property
    def head(self) -> int | Sequence[int] | None: ...
    @property
    def neuron(self) -> int | Sequence[int] | str | None: ...
    @property
    def propagate(self) -> bool | None: ...


def at_sender(span: Span, sender: End) -> StepAt:
    layer, part, head = sender
    return span.at(layer, cast("Part", part), head)


def steps_along_edge(
    edge: object, span: Span, source: ValueSource | None, model: Model
) -> list[Step]:
    sender, receiver = model.graph().ends(edge)
    return [AlongEdges(at_sender(span, sender), [receiver], source)]


def setting_steps(
    edit: SetsAPlace, layers: list[int], span: Span, source: ValueSource | None, model: Model
) -> list[Step]:
    """The steps that set the edit's part, its heads or its neurons."""
    steps: list[Step] = []
    propagate = edit.part == "state" or bool(edit.propagate)
    for layer in layers:
        if edit.neuron is not None:
            units = np.zeros((1, count_of(model, layer, "neuron")), bool)
            units[0, units_of(edit.neuron, layer, model, "neuron")] = True
            steps.append(SetUnits(span.at(layer, "neurons"), model.tensor(units), source))
            continue
        for head in [None] if edit.head is None else units_of(edit.head, layer, model):
            places = (span.at(layer, part, head) for part in PARTS[edit.part])
            steps += [SetValue(at, source, propagate=propagate) for at in places]
    return steps


def spell_out(edit: SetsAPlace, default_part: str, parts: tuple[str, ...]) -> None:
    """Check the part. A component's name stands for its layer, its part and its head or neuron."""
    if is_an_edge(edit.layer):
        vars(edit)["layer"] = ARROW.join(ends_of(edit.layer))
        others = (edit.head, edit.neuron, getattr(edit, "sources", None))
        if edit.part != default_part or any(each is not None for each in others):
            raise InputError(f"The edge {edit.layer!r} names its parts already. Give it alone.")
    elif is_a_name(edit.layer):
        kinds = (kind for kind, part in PARTS_OF_KINDS.items() if part in parts)
        named = component(edit.layer, *kinds)
        part = PARTS_OF_KINDS[named.kind]
        if (
            edit.part not in (default_part, part)
            or edit.head is not None
            or edit.neuron is not None
        ):
            raise InputError(
                f"{named.name!r} names its part already. Give it alone, or give a layer."
            )
        unit = "neuron" if part == "mlp" else "head"
        number = "all" if named.kind == "neurons" else named.number
        vars(edit).update({"layer": named.layer, "part": part, unit: number})
    one_of(edit.part, parts, "part")
    if edit.neuron is not None and edit.part != "mlp":
        raise InputError(f"A neuron is part of the mlp, not the {edit.part}. Give that part.")
    if edit.head is not None and edit.part != "attention":
        raise InputError(f"A head is part of the attention, not the {edit.part}. Give that part.")


def shown_fields(edit: SetsAPlace, fields: dict[str, str]) -> dict[str, str]:
    """An edge has no part or head of its own, and nothing to propagate."""
    unused = ("part", "head", "propagate") if is_an_edge(edit.layer) else ()
    return {name: text for name, text in fields.items() if name not in unused}


def of_neurons(edit: SetsAPlace) -> str:
    if isinstance(edit.neuron, str):
        return ", of all its neurons"
    return "" if edit.neuron is None else f", of the neurons {plain(edit.neuron)}"


def required_source(source: PromptLike | None, kind: str, alternative: str) -> PromptLike:
    if source is None:
        raise InputError(
            f"This {kind} takes from the prompt's source, and there is none. Give the Prompt a "
            f"source, or the edit {alternative}."
        )
    return source


def list_the_mean(edit: Any) -> None:
    if edit.mean is not None:
        is_list = isinstance(edit.mean, Iterable) and not isinstance(edit.mean, str)
        object.__setattr__(edit, "mean", tuple(edit.mean) if is_list else ())
        if not edit.mean:
            raise InputError("A mean is over a list of prompts. Give at least one, in a list.")
