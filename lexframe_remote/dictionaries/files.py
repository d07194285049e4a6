"""A dictionary's features, or any other vectors of the residual stream, from a file."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..edits.states import as_vectors
from ..errors import InputError
from ..support.files import PathLike
from ..support.hub_files import fetched
from ..support.records import Frozen
from ..support.selection import Indices, resolve_indices
from .arrays import Shapes, read_columns, read_rows, shapes_in
from .hook_points import SETTINGS_FILES, HookPoint, hook_point_of, model_of, point_named

# Of SAELens, sparsify, Gemma Scope, Gemma Scope 2 and Llama Scope.
FILES_IN_A_FOLDER = (
    "sae_weights.safetensors",
    "sae.safetensors",
    "params.npz",
    "params.safetensors",
    "final.safetensors",
    "checkpoints/final.safetensors",
)
# A torch Linear holds its features as columns.
BY_COLUMN = "decoder.weight"
DECODERS = ("W_dec", "w_dec", BY_COLUMN)


@dataclass(frozen=True, eq=False)
class Vectors(Frozen):
    """Directions from a file, such as an SAE's features, for ``read_vectors``.

    ``layer`` and ``part`` ("state", "attention" or "mlp") are None where no file says them.
    A name is a feature's number in its file. ``is_module`` says that they are of a module's output.
    ``model`` is the name that their package gives to the model that they belong to.
    ``key`` is that of the file's only array, if it is no dictionary's.
    """

    vectors: np.ndarray  # [n, d]
    layer: int | None
    part: str | None
    names: tuple[str, ...]
    is_module: bool = False
    model: str | None = None
    key: str | None = None


def load_vectors(path: PathLike, *, features: Indices | None = None) -> Vectors:
    """Open the features of SAELens, sparsify, Gemma Scope or Llama Scope, or a plain array [n, d].

    Give the file or its folder, here or as hf://owner/repo/path. Only the rows of ``features`` are
    read. Block N's output is layer N + 1.
    """
    file = _file_at(Path(os.path.abspath(fetched(path, FILES_IN_A_FOLDER, SETTINGS_FILES))))
    shapes = shapes_in(file)
    decoder = next((key for key in DECODERS if key in shapes), None)
    point = hook_point_of(file) if decoder else HookPoint()
    if not decoder and len(shapes) == 1:
        point = point_named(next(iter(shapes))) or point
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
    model = model_of(file) if decoder else None
    key = next(iter(shapes)) or None if len(shapes) == 1 and not decoder else None
    return Vectors(vectors, point.layer, point.part, tuple(names), point.is_module, model, key)


def _file_at(path: Path) -> Path:
    if not path.exists():
        raise InputError(f"There is no file at {path}. Check the path.")
    if path.is_file() and path.name not in SETTINGS_FILES:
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
    by_column = key == BY_COLUMN and len(shape) == 2
    count = 1 if len(shape) == 1 else shape[1] if by_column else shape[0]
    rows = resolve_indices("all" if features is None else features, count, "feature")
    is_whole = features is None or len(shape) == 1
    read = read_columns if by_column else read_rows
    vectors = np.atleast_2d(as_vectors(read(file, key, None if is_whole else rows)))
    return vectors[rows] if len(shape) == 1 else vectors, list(map(str, rows))
