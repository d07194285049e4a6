"""The array that a ``Patch`` is given, checked and laid out as its steps take it."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import InputError
from ..support.storage import digest
from ..text.positions import Positions
from .extent import Extent, Span

if TYPE_CHECKING:
    from ..engine.types import ValueSource


class GivenValues(NamedTuple):
    """``tables`` has, for each layer, a row for each position of the span or one for all."""

    span: Span
    tables: np.ndarray  # [layer, position or 1, width]


def laid_out(
    values: np.ndarray, shape: tuple[int, ...], layers: int, position: Positions, extent: Extent
) -> GivenValues:
    """``shape`` is that of one value, at one position of one of the ``layers``."""
    span = extent.span(position)
    own_axes = values.ndim - len(shape)
    axes = values.shape[: max(own_axes, 0)]
    by_layer = (layers,) if layers > 1 else ()
    count = len(extent.in_prompt(position).positions)
    is_ambiguous = layers > 1 and axes == (layers,) == (count,)
    allowed = [(), by_layer, (*by_layer, count)]
    if own_axes < 0 or values.shape[own_axes:] != shape or axes not in allowed or is_ambiguous:
        each = f"each of its {count} positions" if count > 1 else "its position"
        each = f"each of its {layers} layers and {each}" if by_layer else each
        raise InputError(
            f"The values have shape {list(values.shape)}. Give {list(shape) or 'a number'} for all "
            f"that this Patch sets, or {[*by_layer, count, *shape]} for {each}."
        )
    has_positions = axes == allowed[-1]
    if has_positions and (span.onward is not None or extent.runs_past_prompt(position)):
        span = extent.within_prompt(position, "Patch")
    tables = values.reshape(layers if axes else 1, count if has_positions else 1, -1)
    return GivenValues(span, np.broadcast_to(tables, (layers, *tables.shape[1:])))


def source_of_values(table: np.ndarray) -> ValueSource:
    """It has no prompts. Its names tell these values from others, as those of any source do."""
    names = [hashlib.sha256(row.tobytes()).hexdigest()[:16] for row in table]
    return {
        "ids": [],
        "positions": [],
        "pooled": False,
        "is_mean": False,
        "prompts": "",
        "names": names,
        "key": digest(names),
        "origin": "given values",
    }
