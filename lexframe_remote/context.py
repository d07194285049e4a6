"""What a caller hears of a call while it runs, and how to stop it."""

from __future__ import annotations

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, Self

from .errors import LexFrameWarning, Stopped

# Each thread has its own: the contexts that it has entered, the innermost last.
_ENTERED: ContextVar[tuple[Context, ...]] = ContextVar("contexts", default=())
SECONDS_BETWEEN_CHECKS = 0.05


class Notice(NamedTuple):
    """A "warning" says that a result may not mean what the caller thinks."""

    kind: Literal["warning", "note"]
    text: str


class Progress(NamedTuple):
    """``share`` runs from 0 to 1, and is None for a wait of unknown length."""

    title: str
    share: float | None


class Context:
    """Hears the calls that this thread makes within its ``with``. Any thread may ``stop`` them.

    Notices and progress go to the functions given, and otherwise to ``warnings`` and to standard
    error as usual. ``notices`` has each distinct one, and ``progress`` the latest.
    """

    def __init__(
        self,
        *,
        on_notice: Callable[[Notice], None] | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> None:
        self.on_notice, self.on_progress = on_notice, on_progress
        self.notices: list[Notice] = []
        self.progress: Progress | None = None
        self.is_in_layers = False  # whether the engine is at work, and so will soon see a stop
        self._stop = threading.Event()
        self._around: tuple[Context, ...] = ()  # whose stops count too

    def __enter__(self) -> Self:
        self._around = _ENTERED.get()
        _ENTERED.set((*self._around, self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    def stop(self) -> None:
        """The running call raises ``Stopped`` at its next layer, and so does every later one."""
        self._stop.set()

    def check(self) -> None:
        if any(each._stop.is_set() for each in (self, *self._around)):
            raise Stopped("The call was stopped. To run it again, use a new Context.")

    def tell(self, notice: Notice) -> bool:
        """Returns whether the caller has taken it. One that repeats is passed on only once."""
        if notice not in self.notices:
            self.notices.append(notice)
            if self.on_notice is not None:
                self.on_notice(notice)
        return self.on_notice is not None

    def report(self, title: str, share: float | None) -> None:
        self.progress = Progress(title, share)
        if self.on_progress is not None:
            self.on_progress(self.progress)

    @contextmanager
    def in_layers(self) -> Iterator[None]:
        self.check()
        self.is_in_layers = True
        try:
            yield
        finally:
            self.is_in_layers = False
        self.check()


def current() -> Context:
    """This thread's. Outside any, one that nobody hears or stops."""
    entered = _ENTERED.get()
    return entered[-1] if entered else Context()


def wait_for(acquire: Callable[[float], object]) -> None:
    """Take a lock, by a function that is given the seconds to try for, unless stopped first."""
    while not acquire(SECONDS_BETWEEN_CHECKS):
        current().check()


def warn(message: str) -> None:
    """Tell the context, or warn at the caller's own line, however deep the cause was found."""
    if current().tell(Notice("warning", message)):
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LexFrameWarning, stacklevel=level)
