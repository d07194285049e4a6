"""Rows of an array in a .npy, .npz or safetensors file. No code in a pickle is run."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import safe_open

from ..errors import InputError, first_line

Shapes = dict[str, tuple[int, ...]]


def shapes_in(path: Path) -> Shapes:
    with _opened(path) as file:
        if isinstance(file, np.ndarray):
            return {"": file.shape}
        if not isinstance(file, zipfile.ZipFile):
            keys = sorted(file.keys(), key=_with_numbers_by_value)  # the file keeps no order
            return {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        members = [name for name in file.namelist() if name.endswith(".npy")]
        if not members:
            raise ValueError("it is an archive without arrays, such as a torch pickle")
        return {name.removesuffix(".npy"): _header(file.open(name))[0] for name in members}


def read_rows(path: Path, key: str, rows: list[int] | None) -> Any:
    """Without ``rows``, the whole array."""
    with _opened(path) as file:
        if isinstance(file, np.ndarray):
            return np.array(file if rows is None else file[rows])
        if not isinstance(file, zipfile.ZipFile):
            array = file.get_slice(key)
            return file.get_tensor(key) if rows is None else [array[row] for row in rows]
        with file.open(f"{key}.npy") as member:
            shape, is_by_column, dtype = _header(member)
            if rows is None or is_by_column:
                member.seek(0)
                return np.lib.format.read_array(member)[slice(None) if rows is None else rows]
            start, size, found = member.tell(), shape[1] * dtype.itemsize, {}
            for row in sorted(set(rows)):  # an archive seeks forward only
                member.seek(start + row * size)
                found[row] = np.frombuffer(member.read(size), dtype)
            return np.stack([found[row] for row in rows])


def read_columns(path: Path, key: str, columns: list[int] | None) -> Any:
    """Of a matrix [d, n], as rows."""
    with _opened(path) as file:
        if columns is not None and hasattr(file, "get_slice"):
            return [file.get_slice(key)[:, column] for column in columns]
    return read_rows(path, key, None).T[slice(None) if columns is None else columns]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            start = file.read(6)
        if start == b"\x93NUMPY":
            yield np.load(path, mmap_mode="r")
        else:
            with (
                zipfile.ZipFile(path)
                if start[:4] == b"PK\x03\x04"
                else safe_open(path, "pt") as opened
            ):
                yield opened
    except Exception as error:
        raise InputError(
            f"{path} is no .npy, .npz or safetensors file of numbers ({first_line(error)}). Save "
            "the vectors with numpy.save."
        ) from None


def _header(member: IO[bytes]) -> Any:
    form = np.lib.format
    is_first_version = form.read_magic(member) == (1, 0)
    return (form.read_array_header_1_0 if is_first_version else form.read_array_header_2_0)(member)


def _with_numbers_by_value(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
