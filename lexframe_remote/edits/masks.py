"""Attention knock-out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..engine.edits.steps import MaskScores, Step
from ..errors import InputError
from ..support.components import component, is_a_name
from ..support.records import storable
from ..support.selection import Indices, list_iterators
from ..text.positions import Positions
from .base import Declared
from .extent import Extent
from .model import units_of


@storable
@dataclass(frozen=True)
class Mask(Declared):
    """Attention knock-out: some scores are minus infinity, and the other weights are renormalised.

    A mask that leaves a position nothing to read within its window is refused. Under "all" or
    "generated", an earlier position that would be left so is not masked.

    Args:
        layer: One layer or several, or a name such as "9.6" or "9.attention".
        sources: The positions that are not to be read.
        position: The positions that are not to read them.
        head: Only these heads.
    """

    layer: Indices
    sources: Positions
    _: KW_ONLY
    position: Positions = -1
    head: int | Sequence[int] | None = None

    BY_PROMPT = ("sources", "position")

    def __post_init__(self) -> None:
        list_iterators(self, "layer", "sources", "position", "head")
        if is_a_name(self.layer) and self.head is None:
            named = component(self.layer, "head", "attention")
            vars(self).update(layer=named.layer, head=named.number)

    def steps(self, extent: Extent) -> list[Step]:
        span = extent.span(self.position)
        layers = extent.layers(self.layer, are_writes=True)
        read_at = extent.sources_read(self.sources, span)
        # Of a generation, the last position that it might have come to.
        last = extent.length - 1 if extent.generated_on is None else extent.reach - 1
        hidden = set(read_at)
        for position in [*span.positions, *([] if span.onward is None else [last])]:
            if all(source in hidden for source in range(position + 1)):
                raise InputError(
                    f"This mask leaves position {position} nothing to read. Leave it a source, or "
                    "ablate the attention."
                )
        steps: list[Step] = []
        for layer in layers:
            heads = None if self.head is None else units_of(self.head, layer, extent.model)
            steps.append(MaskScores(span.at(layer, "scores"), read_at, heads, last))
        return steps
