"""Edits that put a value from another prompt, another model or an array in a place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..context import warn
from ..engine.edits.steps import Step
from ..errors import InputError
from ..support.components import is_an_edge
from ..support.graph import EMBEDDING
from ..support.records import storable
from ..support.selection import PATCH_PARTS, Indices, is_integer, list_iterators, plain
from ..support.storage import digest
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .base import Declared
from .extent import Extent, Span
from .model import count_of, units_of
from .states import about_array, as_vectors
from .values import laid_out, source_of_values
from .writes import (
    of_neurons,
    required_source,
    setting_steps,
    shown_fields,
    spell_out,
    steps_along_edge,
)

if TYPE_CHECKING:
    from ..engine.types import ValueSource


@storable
@dataclass(frozen=True, eq=False)
class Patch(Declared):
    """Activation patching: a state or a write of the prompt ``source`` replaces this prompt's.

    Args:
        layer: A component's name, an edge, or one layer or several, as for ``Ablate``. Also the
            names of states: "9.state" and "embedding".
        source: Left out, it is the source of the ``Prompt`` that is edited.
        part: With a layer: the "state" after it, or a write as for ``Ablate``.
        position: Where it acts.
        source_position: Where its values are taken. Left out, it is ``position``.
        head: Only these heads of the attention.
        propagate: Whether the layer's own MLP sees a patched attention, as under a hook.
        neuron: Only these neurons of the MLP.
        values: In place of a source, an array as ``activations`` gives it for a prompt: [d], or
            [position, d]. A neuron's is a number. Several layers have their axis in front. For the
            part "layer", the MLP writes the value and attention nothing.
        model: Another ``LexFrame``, local or hosted. The values are what its model has, unedited,
            on the same prompt or on ``source``.
    """

    layer: Indices
    source: PromptLike | None = None
    _: KW_ONLY
    part: str = "state"
    position: Positions = -1
    source_position: Positions | None = None
    head: int | Sequence[int] | None = None
    propagate: bool = True
    neuron: int | Sequence[int] | str | None = field(default=None, repr=False)
    values: Any = field(default=None, repr=False)
    model: Any = field(default=None, repr=False)

    BY_PROMPT = ("source", "position", "source_position", "values")

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "position", "source_position", "head", "neuron")
        if isinstance(self.layer, str) and self.layer == EMBEDDING:
            vars(self)["layer"] = 0
        spell_out(self, "state", PATCH_PARTS)
        if self.model is not None and not hasattr(self.model, "_backend"):
            raise InputError(
                f"A Patch's model is given as {type(self.model).__name__}. Give an lfr.LexFrame."
            )
        if self.values is None:
            return
        if any(each is not None for each in (self.source, self.source_position, self.model)):
            raise InputError("A Patch with values has no source and no model. Give one of them.")
        vars(self)["values"] = as_vectors(self.values)

    def steps(self, extent: Extent) -> list[Step]:
        if self.values is not None:
            return self._steps_of_values(extent)
        source = self.source
        if source is None and self.model is not None:
            self._tell_of_later_tokens(extent)
            source = extent.prompt.ids[: len(extent.prompt) - extent.prompt.appended]
        found = extent.sources.of_patch(extent, source, self.position, self.source_position)
        steps = self._steps_at(self._layers(extent), *found, extent)
        if self.model is None:
            return steps
        return [extent.sources.from_other_model(self.model, step) for step in steps]

    def identity(self) -> str:
        own = super().identity()
        return own if self.model is None else digest([own, self.model.fingerprint])

    def text(self, hidden: tuple[str, ...] = ()) -> str:
        lender = "" if self.model is None else f" from {self.model._backend.title()}"
        return super().text(hidden) + of_neurons(self) + lender

    def shown(self) -> dict[str, str]:
        shown = shown_fields(self, super().shown())
        if self.values is not None:
            shown["values"] = f"<{about_array(self.values)}>"
        if self.source is None and not self.lacks_source():
            del shown["source"]
        return shown

    def lacks_source(self) -> bool:
        return self.source is None and self.values is None and self.model is None

    def with_source(self, source: PromptLike | None) -> Self:
        return replace(self, source=required_source(source, "Patch", "its own"))

    def _layers(self, extent: Extent) -> list[int]:
        """An edge is one place, and names its own layers."""
        if is_an_edge(self.layer):
            return [0]
        return extent.layers(self.layer, are_writes=self.part != "state")

    def _steps_at(
        self, layers: list[int], span: Span, source: ValueSource, extent: Extent
    ) -> list[Step]:
        if is_an_edge(self.layer):
            return steps_along_edge(self.layer, span, source, extent.model)
        return setting_steps(self, layers, span, source, extent.model)

    def _tell_of_later_tokens(self, extent: Extent) -> None:
        """The other model runs on the prompt, and not on what is generated or scored after it."""
        if extent.reach == len(extent.prompt) or self.source_position is not None:
            return
        if isinstance(self.position, str) and self.position == "generated":
            raise InputError(
                "The other model does not run on generated tokens, so it has no values for them. "
                "Patch the prompt, or give source_position=-1 to hold that one value."
            )
        if extent.span(self.position).onward is not None:
            warn("A Patch from another model ends with the prompt: later tokens are not patched.")

    def _steps_of_values(self, extent: Extent) -> list[Step]:
        model = extent.model
        layers = self._layers(extent)
        if self.head is not None and len(units_of(self.head, layers[0], model)) > 1:
            raise InputError("Values are the write of one head. Give a Patch for each head.")
        neurons = self._neurons(layers[0], extent)
        width = model.width if neurons is None else len(neurons)
        shape = () if is_integer(plain(self.neuron)) else (width,)
        span, tables = laid_out(self.values, shape, len(layers), self.position, extent)
        steps: list[Step] = []
        for layer, table in zip(layers, tables, strict=True):
            if neurons is not None:
                whole = np.zeros((len(table), count_of(model, layer, "neuron")), np.float32)
                whole[:, self._neurons(layer, extent)] = table
                table = whole
            steps += self._steps_of_table(layer, span, table, extent)
        return steps

    def _steps_of_table(
        self, layer: int, span: Span, table: np.ndarray, extent: Extent
    ) -> list[Step]:
        steps = self._steps_at([layer], span, source_of_values(table), extent)
        tables = [0 * table, table] if self.part == "layer" else [table]
        pairs = zip(steps, tables, strict=True)
        return [step.replaced(value=extent.model.tensor(each)) for step, each in pairs]

    def _neurons(self, layer: int, extent: Extent) -> list[int] | None:
        """In the caller's order, which is that of the values."""
        if self.neuron is None:
            return None
        ascending = units_of(self.neuron, layer, extent.model, "neuron")
        if not isinstance(given := plain(self.neuron), Iterable) or isinstance(given, str):
            return ascending
        if len(in_order := [plain(each) for each in given]) > len(ascending):
            raise InputError(
                "A Patch names a neuron twice, and so two values for it. Name it once."
            )
        return in_order
