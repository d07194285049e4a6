"""Ways in which a command is cut short: signals, and a reader of its output that leaves."""

from __future__ import annotations

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lexframe_remote.context import Context
from lexframe_remote.errors import Stopped

SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Interrupted(KeyboardInterrupt):
    """Any signal to stop unwinds as Ctrl-C does, so that finished work is written."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextmanager
def stoppable(context: Context) -> Iterator[None]:
    """A signal stops the engine between two layers, and anything else at once, as a second does."""
    heard: list[int] = []

    def stop(number: int) -> None:
        if heard or not context.is_in_layers:
            raise Interrupted(number)
        heard.append(number)
        context.stop()

    try:
        with _handling(stop), context:
            yield
    except Stopped:
        raise Interrupted(heard[0]) from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal waits until the end. A second one does not, in case a pipe is blocked."""
    waiting: list[int] = []

    def wait(number: int) -> None:
        if waiting:
            raise Interrupted(number)
        waiting.append(number)

    with _handling(wait):
        yield
    if waiting:
        raise Interrupted(waiting[0])


@contextmanager
def _handling(handle: Callable[[int], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    heard = [each for each in SIGNALS if is_main and signal.getsignal(each) != signal.SIG_IGN]
    usual = {each: signal.signal(each, lambda number, _: handle(number)) for each in heard}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


class _Pipe(io.FileIO):
    """Swallows what is written after its reader has gone, or after it has failed once."""

    is_abandoned = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self.is_abandoned else super().write(data)
        except OSError as error:
            self.is_abandoned = True
            if isinstance(error, BrokenPipeError):
                return len(data)
            raise


def outlive_readers() -> None:
    """So that ``| head`` does not end a command that has files to finish."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):
            if not stream.isatty():
                pipe = io.BufferedWriter(_Pipe(stream.fileno(), "w", closefd=False))
                stream = io.TextIOWrapper(pipe, stream.encoding, line_buffering=True)
                setattr(sys, name, stream)
            stream.reconfigure(errors="backslashreplace")


def reader_has_left() -> bool:
    raw = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    return isinstance(raw, _Pipe) and raw.is_abandoned
