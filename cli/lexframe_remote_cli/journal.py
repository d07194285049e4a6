"""The finished results of a run, which stay in the cache until it ends, so that it can resume."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lexframe_remote.errors import InputError

from .interrupts import uninterrupted
from .output import Group

if TYPE_CHECKING:
    from lexframe_remote.support.cache import Resumable

# Results come in bursts, with long work between them. Those of a burst share a file.
SECONDS_BEFORE_A_SAVE = 0.2


class Journal:
    """``name`` tells a run by its files, and ``settings`` are all that decides its results.

    One that ``stays`` is kept when its run ends, for another process to read.
    """

    def __init__(
        self, name: list[str], settings: list[Any], resumes: bool, quiet: bool, stays: bool = False
    ) -> None:
        from lexframe_remote.support import cache, progress, storage

        self.folder = cache.place("runs", storage.digest(name))
        self.prefix, self.resumes = storage.digest([name[0], settings]), resumes
        self.reporter = progress.Reporter(not quiet)
        self.lock = cache.locked(self.folder, self.reporter)
        self.stays = stays
        self.count = 0
        self.unsaved: list[Group] = []
        self._saving = threading.Lock()
        self._timer: threading.Timer | None = None

    def __enter__(self) -> Journal:
        self.lock.__enter__()
        return self

    def __exit__(self, failure: type[BaseException] | None, *others: object) -> None:
        with uninterrupted():
            if self._timer:
                self._timer.cancel()
                self._timer.join()
            if failure is None and not self.stays:
                self.discard()
            else:
                self._save()
        self.lock.__exit__(None, None, None)

    def continued(self, groups_from: Callable[[int], Iterator[Group]]) -> Iterator[Group]:
        if self.resumes and not self._path().exists():
            self._take_over()
        if self.resumes and any(self.folder.glob("*.result")) and not self._path().exists():
            raise InputError(
                "The stopped run had other settings, prompts or weights. Give the same, or leave "
                "--resume out to start anew."
            )
        if not self.resumes:
            self.discard()
        if self.resumes:
            yield from self.stored()
            self.reporter.say(f"Resuming: {self.count:,} prompts are done.")
        for group in groups_from(self.count):
            self._keep(group)
            yield group

    def stored(self) -> Iterator[Group]:
        """What has been saved, from the first result on."""
        self.count = 0
        while groups := self._resumable().recall():
            self.count += len(groups)
            yield from (Group(*group) for group in groups)

    def _keep(self, group: Group) -> None:
        """Another thread saves it, since this one may by then be deep in the next prompts."""
        with self._saving:
            self.unsaved.append(group)
            is_first, begins_a_burst = not self.count, len(self.unsaved) == 1
        if is_first:  # so that a run that has written anything is known
            with uninterrupted():
                self._save()
        elif begins_a_burst:
            save = contextvars.copy_context().run  # so that its warnings are the command's
            self._timer = threading.Timer(SECONDS_BEFORE_A_SAVE, save, [self._save])
            self._timer.start()

    def _take_over(self) -> None:
        """The results of the same run toward other files, unless that is still going."""
        from filelock import FileLock

        from lexframe_remote.support.cache import if_writable

        for first in self.folder.parent.glob(f"*/{self._path().name}"):
            with (
                if_writable(),
                suppress(TimeoutError),
                FileLock(first.parent.with_suffix(".lock"), 0),
            ):
                self.folder.mkdir(exist_ok=True)
                for path in list(first.parent.glob(f"{self.prefix}-*.result")):
                    path.replace(self.folder / path.name)
                with suppress(OSError):
                    first.parent.rmdir()
                return

    def discard(self) -> None:
        """Its own results alone: a stopped run with other settings may still be resumed."""
        from lexframe_remote.support.cache import discard

        discard(*self.folder.glob(f"{self.prefix}-*.result"))
        with suppress(OSError):
            self.folder.rmdir()

    def _path(self) -> Path:
        return self.folder / f"{self.prefix}-{self.count}.result"

    def _resumable(self) -> Resumable[Any]:
        """The file of the results from ``count`` on."""
        from lexframe_remote.results import load, save_result
        from lexframe_remote.support.cache import Resumable

        return Resumable(self._path(), load, save_result)

    def _save(self) -> None:
        with self._saving:
            if self.unsaved:
                self._resumable().save(self.unsaved)
            self.count, self.unsaved = self.count + len(self.unsaved), []
