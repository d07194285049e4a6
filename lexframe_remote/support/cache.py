"""The cache folder and its locks. Only files with our own names are listed or deleted."""

from __future__ import annotations

import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout

from ..context import wait_for, warn
from ..errors import InputError, LexFrameError, Stopped, first_line
from .progress import Reporter
from .storage import home, read_file, read_header, write_file

Stored = TypeVar("Stored")

REMAKEABLE = ("calibrations", "lenses", "studies", "runs")
KINDS = (*REMAKEABLE, "jobs")
OWN_NAME = re.compile(
    r"\.?(?P<stem>(\w+-)?[0-9a-f]{16}(-v\d+)?)(\.(safetensors|partial|states|result))?(\.\w+\.tmp)?"
    r"|[\w-]+\.(job|result)"
)


@dataclass(frozen=True)
class Entry:
    kind: str
    path: Path
    size: int
    model: str | None
    about: str


def entries(kinds: Iterable[str]) -> list[Entry]:
    paths = [(kind, path) for kind in kinds for path in sorted((home() / kind).glob("*"))]
    return [_entry(kind, path) for kind, path in paths if OWN_NAME.fullmatch(path.name)]


def clear(kinds: Iterable[str]) -> list[Entry]:
    """Returns what was removed. An entry that another process has locked stays."""
    removed = []
    for entry in entries(kinds):
        name = OWN_NAME.fullmatch(entry.path.name)
        lock = entry.path.with_name(f"{(name and name['stem']) or 'clear'}.lock")
        try:
            with suppress(Timeout), FileLock(lock, timeout=0):
                if entry.path.is_dir():
                    shutil.rmtree(entry.path)
                else:
                    entry.path.unlink(missing_ok=True)
                removed.append(entry)
        except OSError as error:
            raise LexFrameError(
                f"Cannot remove {entry.path}: {first_line(error)}. Check the folder's permissions."
            ) from None
    return removed


def place(kind: str, name: str) -> Path:
    return home() / kind / name


@contextmanager
def locked(path: Path, reporter: Reporter) -> Iterator[None]:
    """The system frees the lock if its process is killed. What that process left is swept up."""
    lock = FileLock(path.with_suffix(".lock"))
    with if_writable():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not acquired(lock, 0.5):
            reporter.say("Waiting for another process that is doing the same work.")
            wait_for(partial(acquired, lock))
        for leftover in path.parent.glob(f".{path.stem}*.tmp"):
            leftover.unlink(missing_ok=True)
    try:
        yield
    finally:
        lock.release()


def acquired(lock: BaseFileLock, seconds: float) -> bool:
    with suppress(Timeout):
        lock.acquire(timeout=seconds)
    return lock.is_locked


@contextmanager
def if_writable() -> Iterator[None]:
    """Around a write to the cache, whose failure must not cost the caller their result."""
    try:
        yield
    except Stopped:
        raise
    except (OSError, LexFrameError):
        warn(
            f"The cache {home()} is full or read-only, so new work is not kept. "
            "Free some space, or set LEXFRAME_HOME to another folder."
        )


def recall(path: Path, load: Callable[[Path], Stored]) -> Stored | None:
    """None where the work must be done, or done again."""
    if not os.path.exists(path):
        return None
    with suppress(InputError):
        return load(path)
    warn(f"The cached file {path} is damaged, so it is made again.")
    return None


class Resumable(Generic[Stored]):
    """What long work has done so far, in a file of the cache, so that it can resume.

    Without a ``path`` nothing is kept. ``seconds`` is the time between two saves that are due.
    """

    def __init__(
        self,
        path: Path | None,
        read: Callable[[Path], Stored],
        write: Callable[[Stored, Path], None],
        seconds: float = 0.0,
    ) -> None:
        self.path = path
        self._read = read
        self._write = write
        self._seconds = seconds
        self._saved_at = time.monotonic()

    def recall(self) -> Stored | None:
        """None where the work must begin anew."""
        return None if self.path is None else recall(self.path, self._read)

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds

    def save(self, done: Stored) -> None:
        if self.path is not None:
            with if_writable():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._write(done, self.path)
        self._saved_at = time.monotonic()


def resumable_arrays(
    path: Path | None, kind: str, seconds: float = 0.0
) -> Resumable[tuple[Any, dict[str, np.ndarray]]]:
    """For work whose state is a JSON header and some arrays."""
    return Resumable(
        path, lambda at: read_file(at, kind), lambda done, at: write_file(at, kind, *done), seconds
    )


def discard(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _entry(kind: str, path: Path) -> Entry:
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    if kind == "jobs":
        return Entry(kind, path, size, None, path.name)
    if path.suffix != ".safetensors":
        return Entry(kind, path, size, None, "unfinished")
    try:
        header = read_header(path, "lens" if kind == "lenses" else "calibration")
    except InputError:
        return Entry(kind, path, size, None, "damaged")
    what = header["kind"] if kind == "lenses" else f"rank {header['rank']}"
    tokens = header.get("settings", header)["tokens"]
    return Entry(kind, path, size, header["model"]["name"], f"{what}, {tokens:,} tokens")
