"""A dictionary's features, or any other vectors of the residual stream, from a file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..support.files import PathLike
from ..support.records import Frozen
from ..support.selection import Indices, resolve_indices
from .arrays import Shapes, read_rows, shapes_in
from .edits import as_vectors
from .hook_points import HookPoint, hook_point_of

# Of SAELens, sparsify, Gemma Scope and Gemma Scope 2.
FILES_IN_A_FOLDER = (
    "sae_weights.safetensors",
    "sae.safetensors",
    "params.npz",
    "params.safetensors",
)
DECODERS = ("W_dec", "w_dec")


@dataclass(frozen=True, eq=False)
class Vectors(Frozen):
    """``layer`` and ``part`` ("state", "attention" or "mlp") are None where no file says them.

    A name is a feature's number in its file. ``is_module`` says that they are of a module's output.
    """

    vectors: np.ndarray  # [n, d]
    layer: int | None
    part: str | None
    names: tuple[str, ...]
    is_module: bool = False


def load_vectors(path: PathLike, *, features: Indices | None = None) -> Vectors:
    """From SAELens, sparsify or Gemma Scope, as a file or its folder, or from a plain array [n, d].

    Only the rows of ``features`` are read. Block N's output is layer N + 1.
    """
    file = _file_at(Path(os.path.abspath(os.path.expanduser(path))))
    shapes = shapes_in(file)
    decoder = next((key for key in DECODERS if key in shapes), None)
    point = hook_point_of(file) if decoder else HookPoint()
    if decoder or len(shapes) == 1:
        vectors, names = _rows(file, decoder or next(iter(shapes)), shapes, features)
    elif len(set(shapes.values())) == 1 and len(next(iter(shapes.values()))) == 1:
        chosen = resolve_indices("all" if features is None else features, len(shapes), "feature")
        names = [list(shapes)[index] for index in chosen]
        vectors = as_vectors([read_rows(file, name, None) for name in names])
    else:
        raise InputError(
            f"{path} holds {len(shapes)} arrays, and none is named W_dec. Save the vectors alone."
        )
    return Vectors(vectors, point.layer, point.part, tuple(names), point.is_module)


def _file_at(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"There is no file at {path}. Check the path.")
    if path.is_file() and path.name not in ("cfg.json", "config.json"):
        return path
    folder = path if path.is_dir() else path.parent
    found = [folder / name for name in FILES_IN_A_FOLDER if (folder / name).is_file()]
    if len(found) != 1:
        raise InputError(
            f"{folder} must hold one of {', '.join(FILES_IN_A_FOLDER)}, and has {len(found)}. "
            "Name one dictionary's folder or file."
        )
    return found[0]


def _rows(
    file: Path, key: str, shapes: Shapes, features: Indices | None
) -> tuple[np.ndarray, list[str]]:
    shape = shapes[key]
    if len(shape) not in (1, 2) or 0 in shape:
        raise InputError(f"{file} holds an array of shape {shape}. Give one of [vector, d].")
    count = shape[0] if len(shape) == 2 else 1
    rows = resolve_indices("all" if features is None else features, count, "feature")
    is_whole = features is None or len(shape) == 1
    vectors = np.atleast_2d(as_vectors(read_rows(file, key, None if is_whole else rows)))
    return vectors[rows] if len(shape) == 1 else vectors, list(map(str, rows))
