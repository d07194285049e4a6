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

BY_NUMBER = re.compile(r"(?:layer|l)?[ _-]?([0-9]{1,4})", re.I)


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
    wanted = resolve_layers(layers, depth)
    if len(found.names) == 1:
        _require_own_layer(found, wanted)
        return found.vectors[0]
    in_order = tuple(map(str, range(len(found.names))))
    if tuple(name.removeprefix("arr_") for name in found.names) == in_order:
        return found.vectors
    rows = {_layer_named(name): row for row, name in enumerate(found.names)}
    numbers = {int(each[1]) for each in map(BY_NUMBER.fullmatch, found.names) if each}
    if numbers == set(range(depth)):
        raise InputError(
            f"The keys count from 0 to {depth - 1}, as this model's blocks do, but are named as "
            "layers, of which 0 is the embedding. If they are the blocks' outputs, name them "
            "block_0 and so on. If they are layers, keep in the file only those that you add."
        )
    if len(rows) < len(found.names) and None not in rows:
        raise InputError("Two vectors are named for one layer. Keep one of them.")
    if missing := [layer for layer in wanted if layer not in rows]:
        raise InputError(
            f"No vector is named for layer {missing[0]}; there is {', '.join(found.names[:8])}. "
            f"Name each as layer_{missing[0]}, or save one array [layer, d]."
        )
    return found.vectors[[rows[layer] for layer in wanted]]


def _require_own_layer(found: lfr.Vectors, wanted: list[int]) -> None:
    """One vector may serve a band of layers, if its own is among them."""
    own = _layer_named(found.key) if found.key else found.layer
    if own is None or wanted == [own]:
        return
    belongs = (
        f"This vector belongs to layer {own} (b{own - 1})"
        if own
        else "This vector belongs to layer 0"
    )
    if found.key and own not in wanted and not BY_NUMBER.fullmatch(found.key):
        raise InputError(
            f"{belongs}, by its key {found.key!r}. Give --layers {own}, or save it without a key "
            "(numpy.save) to add it elsewhere."
        )
    warn(f"{belongs}, and is added at {', '.join(map(str, wanted))}.")


def _layer_named(name: str) -> int | None:
    """A module's name, such as blocks.9 or model.layers.9, counts blocks."""
    if found := BY_NUMBER.fullmatch(name):
        return int(found[1])
    if found := re.fullmatch(r"(?:b|blocks?[ _-]?)([0-9]{1,4})", name, re.I):
        return lfr.block(int(found[1]))
    from lexframe_remote.dictionaries.hook_points import point_named

    point = point_named(name.lower())
    return None if point is None else point.layer
