"""Notices and progress: told to the call's context, and else shown on standard error."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ..context import Notice, current

# Where no bar can be drawn, as in a log file, a line says how far a task is.
SECONDS_BETWEEN_LINES = 30
SECONDS_BEFORE_A_BAR = 3


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Reporter:
    # A terminal can hold one live display, so all tasks of all threads share it.
    _display: Progress | None = None
    _display_lock = threading.Lock()

    def __init__(self, enabled: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self._last_notice = ""

    def say(self, message: str) -> None:
        if not self.console.quiet and not current().tell(Notice("note", message)):
            self.show(message)

    def show(self, message: str) -> None:
        self.console.print(message, style="dim", soft_wrap=True, emoji=False)

    def say_once(self, message: str) -> None:
        """Not twice in a row, as when the same prompts are read before and after an edit."""
        if message != self._last_notice:
            self.say(message)
        self._last_notice = message

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes how much is done."""
        began = last_line = time.monotonic()
        context = current()
        context.report(title, done / total)
        is_in_lines = not self._is_live() and context.on_progress is None
        if is_in_lines:
            self.say(title)
        with self._task(title, total, done) as update:

            def reach(count: float) -> None:
                nonlocal last_line
                context.report(title, count / total)
                update(completed=count)
                now = time.monotonic()
                if is_in_lines and now - last_line > SECONDS_BETWEEN_LINES and count > done:
                    left = (now - began) * (total - count) / (count - done)
                    self.say(f"{title}: {int(count)} of {total}, about {duration_text(left)} left")
                    last_line = now

            yield reach

    @contextmanager
    def bar_if_slow(self, title: str) -> Iterator[Callable[[float], None] | None]:
        """Yields a function that takes the share done. Quick work shows nothing.

        The pace counts from the first report, since what precedes it is done only once.
        """
        first, reach, context = None, None, current()

        def report(share: float) -> None:
            nonlocal first, reach
            context.report(title, share)
            if context.on_progress is not None:
                return
            first = first or (time.monotonic(), share)
            taken, gained = time.monotonic() - first[0], share - first[1]
            if reach is None and gained > 0 and taken > SECONDS_BEFORE_A_BAR:
                left = taken * (1 - share) / gained
                if left > SECONDS_BEFORE_A_BAR:
                    named = f"{title}, about {duration_text(left)} more"
                    reach = stack.enter_context(self.bar(named, 1000, int(1000 * share)))
            if reach is not None:
                reach(int(1000 * share))

        with ExitStack() as stack:
            yield report if title else None

    @contextmanager
    def status(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that sets the text of one live line."""
        context = current()
        with self._task("", None, 0) as update:

            def show(text: str) -> None:
                context.report(text, None)
                update(description=text)

            yield show

    def _is_live(self) -> bool:
        has_widgets = self.console.is_jupyter and find_spec("ipywidgets") is not None
        can_draw = self.console.is_terminal or has_widgets
        return can_draw and not self.console.quiet and current().on_progress is None

    @contextmanager
    def _task(self, title: str, total: int | None, done: int) -> Iterator[Callable[..., None]]:
        if not self._is_live():
            yield lambda **_: None
            return
        with Reporter._display_lock:
            display = Reporter._display = Reporter._display or Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(20),
                TaskProgressColumn(),
                TimeRemainingColumn(),
                console=self.console,
                transient=True,
                redirect_stdout=False,
                speed_estimate_period=600,
            )
            task = display.add_task(title, total=total, completed=done)
            display.start()
        try:
            yield lambda **changes: display.update(task, **changes)
        finally:
            with Reporter._display_lock:
                display.remove_task(task)
                if not display.tasks:
                    display.stop()
                    Reporter._display = None
