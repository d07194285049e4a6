"""Every expected failure. A message names the cause, then the fix."""

from __future__ import annotations

import importlib
import re
from types import ModuleType

WITHIN_A_CALL = (
    "A frame was called from within another call, as from on_progress or an edit function. Call it "
    "once that has returned, or from another thread."
)
MEMORY_SIGNS = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can't allocate memory|STATUS_ALLOC_FAILED", re.I
)


class LexFrameError(Exception):
    """The base of this package's errors. Its message names the cause and the fix."""


class InputError(LexFrameError, ValueError):
    """An argument or a file that cannot be used."""


class UnknownOption(InputError, TypeError):
    """A keyword that a call does not have."""


class RemoteError(LexFrameError):
    """A failure of an NDIF server, or on the way to it.

    ``job_id`` is set where the server may still finish the job, and ``time_limit`` (seconds)
    where it stopped the job for running too long. ``retry_after`` (seconds) is set where the
    account's quota of runtime is spent.
    """

    def __init__(
        self,
        message: str,
        *,
        job_id: str | None = None,
        time_limit: float | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.job_id = job_id
        self.time_limit = time_limit
        self.retry_after = retry_after


class Stopped(LexFrameError):
    """A call whose ``Context`` was stopped."""


class LexFrameWarning(UserWarning):
    """The result stands, but may not mean what the caller thinks."""


def first_line(error: BaseException) -> str:
    lines = str(getattr(error, "strerror", None) or error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it, but MPS and the CPU raise a plain RuntimeError."""
    is_of_torch = isinstance(error, RuntimeError | MemoryError)
    return is_of_torch and bool(MEMORY_SIGNS.search(f"{type(error).__name__}: {error}"))


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise LexFrameError(
            f"This needs {package}, which is optional. Run `pip install {package}`, "
            f"or `pip install '.[{extra}]'` in a clone of lexframe-remote."
        ) from None
