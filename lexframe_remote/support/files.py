"""The one place that writes files: whole or not at all, and through links and pipes."""

from __future__ import annotations

import io
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from ..errors import InputError, LexFrameError, first_line

PathLike: TypeAlias = str | os.PathLike[str]

# Of a file's name, in its temporary one: 50 characters are 200 bytes at most, of the usual 255.
KEPT_CHARACTERS = 50


def regular_file_id(file: PathLike | int) -> tuple[int, int] | None:
    """An id that every name, link and descriptor of one regular file shares."""
    with suppress(OSError, ValueError):
        found = os.stat(file if isinstance(file, int) else os.path.expanduser(file))
        return (found.st_dev, found.st_ino) if stat.S_ISREG(found.st_mode) else None
    return None


def require_writable(path: PathLike) -> Path:
    """Fail before the work, not after it."""
    path = Path(path).expanduser()
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write {path}: {first_line(error)}. Choose another name."
        ) from None
    folder = path.resolve().parent
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Choose another name.")
    if not _is_stream(path) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"Cannot write {path}: {folder} is no writable folder. Choose one.")
    return path


@contextmanager
def whole_file(path: PathLike) -> Iterator[Path]:
    """Yields a file to write, which takes the place of ``path`` only once it is whole."""
    path = require_writable(path)
    target = path.resolve()
    folder = Path(tempfile.gettempdir()) if _is_stream(path) else target.parent
    unfinished = folder / f".{target.name[:KEPT_CHARACTERS]}.{uuid.uuid4().hex[:8]}.tmp"
    with _writing(path):
        try:
            unfinished.touch()
            mode = (target if target.is_file() else unfinished).stat().st_mode
            yield unfinished
            with unfinished.open("rb+") as file:
                if _is_stream(path):
                    with path.open("wb") as stream:
                        shutil.copyfileobj(file, stream)
                    return
                os.fsync(file.fileno())
            unfinished.chmod(mode)  # safetensors makes its files private
            unfinished.replace(target)
        finally:
            unfinished.unlink(missing_ok=True)


class GrowingFile:
    """Written piece by piece, each whole or not at all. The first replaces an existing file."""

    def __init__(self, path: PathLike) -> None:
        self.path = require_writable(path)
        self._file: io.FileIO | None = None
        self._whole_bytes = 0

    def append(self, piece: bytes) -> None:
        with _writing(self.path):
            self._file = self._file or io.FileIO(self.path, "w")
            left = memoryview(piece)
            try:
                while left:
                    left = left[self._file.write(left) :]
            except BaseException:
                with suppress(OSError):  # a pipe cannot take anything back
                    self._file.truncate(self._whole_bytes)
                raise
        self._whole_bytes += len(piece)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LexFrameError(
            f"Cannot write {path}: {first_line(error)}. Free some space, or choose another place."
        ) from None
