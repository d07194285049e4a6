"""A caller's own vectors, checked against a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..backends.base import Backend
from ..context import warn
from ..dictionaries.files import Vectors
from ..edits.states import as_vectors
from ..errors import InputError
from ..models.identity import warn_of_other_model
from ..support.selection import resolve_index


class PlacedVectors(NamedTuple):
    """``part`` is what their file says that they are of, if anything."""

    array: np.ndarray  # [vector, d]
    names: tuple[str, ...]
    layer: int
    part: str | None


def are_names(given: object) -> bool:
    """And not vectors."""
    return isinstance(given, Sequence) and any(isinstance(each, str) for each in given)


def placed_vectors(given: object, layer: int | None, backend: Backend) -> PlacedVectors:
    names: tuple[str, ...] = ()
    part = None
    if isinstance(given, Vectors):
        warn_of_other_model(given.model, backend.name, "These vectors are")
        names, layer, part = given.names, _layer_of(given, layer, backend), given.part
        given = given.vectors
    if layer is None:
        raise InputError("Nothing says which layer these vectors are of. Give --layer (layer=).")
    array = np.atleast_2d(as_vectors(given))
    if array.ndim != 2 or array.shape[1] != backend.width or not len(array):
        raise InputError(
            f"The vectors have shape {array.shape}. Give them as [vector, {backend.width}]."
        )
    return PlacedVectors(array, names or tuple(map(str, range(len(array)))), layer, part)


def _layer_of(found: Vectors, layer: int | None, backend: Backend) -> int | None:
    """The file's own, which a caller may not contradict unawares."""
    if found.layer is None:
        return layer
    own = resolve_index(found.layer, backend.depth + 1, "layer")
    if found.is_module and backend.architecture["layers"][own - 1]["post_norm"]:
        raise InputError(
            f"These vectors are of the {found.part} module's output, and in this model a norm "
            "comes between that and the residual stream. Give one of the block's output."
        )
    if layer is not None and resolve_index(layer, backend.depth + 1, "layer") != own:
        warn(
            f"These vectors belong to layer {own} (block {own - 1}), and are read at layer {layer}."
        )
    return own if layer is None else layer
