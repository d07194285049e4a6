"""Notices, progress bars and the status line. All of them go to standard error."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Where no bar can be drawn, as in a log file, a line says how far a task is.
SECONDS_BETWEEN_LINES = 30
SECONDS_BEFORE_A_BAR = 3


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Reporter:
    _display: Progress | None = None

    def __init__(self, enabled: bool = True) -> None:
        self.console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self._last_notice = ""

    def say(self, message: str) -> None:
        self.console.print(message, style="dim", soft_wrap=True, emoji=False)

    def say_once(self, message: str) -> None:
        """Not twice in a row, as when the same prompts are read before and after an edit."""
        if message != self._last_notice:
            self.say(message)
        self._last_notice = message

    @contextmanager
    def bar(self, title: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes how much is done."""
        began = last_line = time.monotonic()
        if not self._is_live():
            self.say(title)
        with self._task(title, total, done) as update:

            def reach(count: int) -> None:
                nonlocal last_line
                update(completed=count)
                now = time.monotonic()
                if not self._is_live() and now - last_line > SECONDS_BETWEEN_LINES and count > done:
                    left = (now - began) * (total - count) / (count - done)
                    self.say(f"{title}: {count} of {total}, about {duration_text(left)} left")
                    last_line = now

            yield reach

    @contextmanager
    def bar_if_slow(self, title: str) -> Iterator[Callable[[float], None] | None]:
        """Yields a function that takes the share done. Quick work shows nothing.

        The pace counts from the first report, since what precedes it is done only once.
        """
        first, reach = None, None

        def report(share: float) -> None:
            nonlocal first, reach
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
            yield report if title and not self.console.quiet else None

    @contextmanager
    def status(self) -> Iterator[Callable[[str], None]]:
        """Yields a function that sets the text of one live line."""
        with self._task("", None, 0) as update:
            yield lambda text: update(description=text)

    def _is_live(self) -> bool:
        has_widgets = self.console.is_jupyter and find_spec("ipywidgets") is not None
        return not self.console.quiet and (self.console.is_terminal or has_widgets)

    @contextmanager
    def _task(self, title: str, total: int | None, done: int) -> Iterator[Callable[..., None]]:
        """Nested tasks share one display, since a terminal can hold only one."""
        if not self._is_live():
            yield lambda **_: None
            return
        outer = Reporter._display
        display = Reporter._display = outer or Progress(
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
        try:
            display.start()
            yield lambda **changes: display.update(task, **changes)
        finally:
            display.remove_task(task)
            if outer is None:
                display.stop()
                Reporter._display = None
