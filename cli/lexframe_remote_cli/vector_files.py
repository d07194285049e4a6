"""The vector of --add, for one layer or for each of several."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

import lexframe_remote as lfr
from lexframe_remote.context import warn
from lexframe_remote.errors import InputError
from lexframe_remote.support.selection import resolve_layers

from .options import require_file

if TYPE_CHECKING:
    import numpy as np


def vectors_to_add(path: Path, layers: str | None) -> lfr.Vectors:
    require_file(path)
    if layers is None:
        raise InputError("--add needs the layers to add it at. Give --layers.")
    found = lfr.load_vectors(path)
    if found.part == "attention":
        warn("These vectors are of attention's write, and --add adds them after the block's MLP.")
    return found


def by_layer(found: lfr.Vectors, layers: str, depth: int) -> np.ndarray:
    """Rows come in the order of --layers. Arrays with names are matched by the number in them."""
    if len(found.names) == 1:
        return found.vectors[0]
    in_order = tuple(map(str, range(len(found.names))))
    if tuple(name.removeprefix("arr_") for name in found.names) == in_order:
        return found.vectors
    rows = {_layer_named(name): row for row, name in enumerate(found.names)}
    wanted = resolve_layers(layers, depth)
    if missing := [layer for layer in wanted if layer not in rows]:
        raise InputError(
            f"No vector is named for layer {missing[0]}; there is {', '.join(found.names[:8])}. "
            f"Name each as layer_{missing[0]}, or save one array [layer, d]."
        )
    return found.vectors[[rows[layer] for layer in wanted]]


def _layer_named(name: str) -> int | None:
    """A module's name, such as blocks.9 or layers.9, counts blocks."""
    if found := re.fullmatch(r"(?:layer|l)?[ _-]?([0-9]{1,4})", name, re.I):
        return int(found[1])
    found = re.fullmatch(r"(?:b|block[ _-]?|blocks\.|layers\.|h\.)([0-9]{1,4})", name, re.I)
    return lfr.block(int(found[1])) if found else None
