"""One array from a .npy or a safetensors file. No code in a pickle is run."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..errors import InputError, first_line
from .edits import as_vectors


def read_array(path: Path) -> np.ndarray:
    from safetensors.torch import load_file

    path = path.expanduser()
    try:
        with path.open("rb") as file:
            is_numpy = file.read(6) == b"\x93NUMPY"
        found = {"": np.load(path)} if is_numpy else load_file(path)
    except Exception as error:
        raise InputError(
            f"{path} is no .npy or safetensors file of numbers ({first_line(error)}). Save the "
            "vector with numpy.save."
        ) from None
    if len(found) != 1:
        raise InputError(f"{path} holds {len(found)} arrays. Save the vector alone.")
    return as_vectors(*found.values())
