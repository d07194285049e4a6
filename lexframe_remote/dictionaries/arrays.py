"""Rows of an array in a .npy, .npz, safetensors or JSON file. No code in a pickle is run."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from safetensors import safe_open

from ..datasets.decoding import read_text
from ..errors import InputError, first_line

Shapes = dict[str, tuple[int, ...]]


def shapes_in(path: Path) -> Shapes:
    if _is_json(path):
        return {key: array.shape for key, array in _arrays_in_json(path).items()}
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
    if _is_json(path):
        return _arrays_in_json(path)[key][slice(None) if rows is None else rows]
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
    if columns is not None and not _is_json(path):
        with _opened(path) as file:
            if hasattr(file, "get_slice"):
                return [file.get_slice(key)[:, column] for column in columns]
    return read_rows(path, key, None).T[slice(None) if columns is None else columns]


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _arrays_in_json(path: Path) -> dict[str, np.ndarray]:
    """A list, or an object's lists of numbers by their keys."""
    return _parsed(read_text(path, None), str(path))


@lru_cache(1)  # a file is read once for each of its arrays
def _parsed(text: str, name: str) -> dict[str, np.ndarray]:
    fix = "Write a list of numbers, a list of such lists, or an object with one for each name."
    try:
        content = json.loads(text)
        named = content if isinstance(content, dict) else {"": content}
        arrays = {key: np.array(each) for key, each in named.items() if isinstance(each, list)}
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{name} is no JSON file of vectors ({first_line(error)}). {fix}"
        ) from None
    if not arrays or any(array.dtype.kind not in "if" for array in arrays.values()):
        raise InputError(f"{name} holds other things than lists of numbers. {fix}")
    return arrays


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
            "the vectors with numpy.save, or name a file of JSON .json."
        ) from None


def _header(member: IO[bytes]) -> Any:
    form = np.lib.format
    is_first_version = form.read_magic(member) == (1, 0)
    return (form.read_array_header_1_0 if is_first_version else form.read_array_header_2_0)(member)


def _with_numbers_by_value(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)
