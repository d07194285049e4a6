"""Files: the cache folder, and the one stored format.

A stored file is safetensors. Its metadata hold "format" (``lexframe-remote/KIND``),
"format_version", a JSON "header" and a CRC-32 "checksum" of the header and the arrays.

Safetensors takes 100 MB of metadata, which some thousands of results pass. Such a file is "packed":
its two arrays hold the bytes of its header, and of its own arrays in NumPy's npz format.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ..errors import InputError, LexFrameError, first_line
from .files import PathLike, whole_file

FORMAT_PREFIX = "lexframe-remote/"
# The kinds whose format has changed. All others are at version 1.
FORMAT_VERSIONS = {"result": 8, "job": 8, "calibration": 2}
LARGEST_METADATA = 80 * 10**6
METADATA_OF_AN_ARRAY = 120


def format_version(kind: str) -> int:
    return FORMAT_VERSIONS.get(kind, 1)


def home() -> Path:
    chosen = os.environ.get("LEXFRAME_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("lexframe-remote")


def cache_folder(name: str) -> Path:
    folder = home() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LexFrameError(
            f"Cannot make the cache folder {folder}: {error.strerror}. "
            "Set LEXFRAME_HOME to a folder that you can write to."
        ) from None
    return folder


def digest(value: Any) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_file(path: PathLike, kind: str, header: Any, arrays: dict[str, np.ndarray]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    is_packed = len(json.dumps(text)) + METADATA_OF_AN_ARRAY * len(arrays) > LARGEST_METADATA
    if is_packed:
        text, arrays = "null", _packed(text, arrays)
    metadata = {
        **({"packed": "true"} if is_packed else {}),
        "format": FORMAT_PREFIX + kind,
        "format_version": str(format_version(kind)),
        "header": text,
        "checksum": _checksum(text, arrays),
    }
    with whole_file(path) as unfinished:
        try:
            save_file(arrays, unfinished, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from None


def read_file(path: PathLike, kind: str) -> tuple[Any, dict[str, np.ndarray]]:
    with _opened(path, kind) as file:
        metadata, names = file.metadata(), file.keys()
        arrays = {name: file.get_tensor(name) for name in names}
        if metadata["checksum"] != _checksum(metadata["header"], arrays):
            raise ValueError("its checksum does not match")
        if "packed" in metadata:
            return json.loads(arrays["header"].tobytes()), dict(np.load(io.BytesIO(arrays["npz"])))
        return json.loads(metadata["header"]), arrays


def read_header(path: PathLike, kind: str) -> Any:
    with _opened(path, kind) as file:
        return json.loads(file.metadata()["header"])


@contextmanager
def _opened(path: PathLike, kind: str) -> Iterator[Any]:
    path = Path(path).expanduser()
    if not os.path.isfile(path):
        raise InputError(f"There is no {kind} file at {path}. Check the path.")
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT_PREFIX + kind:
                raise InputError(f"{path} is not a lexframe-remote {kind}. Give a file that is.")
            if int(metadata["format_version"]) > format_version(kind):
                raise InputError(
                    f"{path} has format version {metadata['format_version']}, and this release "
                    f"reads up to {format_version(kind)}. Upgrade lexframe-remote."
                )
            yield file
    except InputError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a {kind} ({first_line(error)}). "
            "Copy it again, or make a new one."
        ) from None


def _packed(header: str, arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    npz = io.BytesIO()
    np.savez(npz, **arrays)
    parts = {"header": header.encode(), "npz": npz.getvalue()}
    return {name: np.frombuffer(content, np.uint8) for name, content in parts.items()}


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    total = zlib.crc32(header.encode())
    for name in sorted(arrays):
        layout = f"{name}{arrays[name].shape}{arrays[name].dtype}".encode()
        total = zlib.crc32(arrays[name].reshape(-1).data, zlib.crc32(layout, total))
    return f"{total:08x}"
