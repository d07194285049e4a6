"""The processes that a launcher has started on one command. They meet in the cache folder.

Each leaves a mark when it starts and another when its share is done, and the last to finish writes
the files. So none holds a GPU while it waits, and none hangs when another is killed.
"""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lexframe_remote.context import warn
from lexframe_remote.support import cache, storage
from lexframe_remote.support.files import whole_file
from lexframe_remote.support.launcher import Process
from lexframe_remote.support.progress import Reporter

SECONDS_TO_GATHER = 60.0
SECONDS_BETWEEN_LOOKS = 0.1


class Team:
    """``command`` is all that the processes must have in common to share their work."""

    def __init__(self, process: Process, command: Any, reporter: Reporter) -> None:
        self.process = process
        self.reporter = reporter
        self.folder = cache.place("runs", storage.digest([command, process.total]))

    def gathers(self) -> bool:
        """Whether all have come. They may not: a script can give each a command of its own."""
        rank, total = self.process.rank, self.process.total
        self.folder.mkdir(parents=True, exist_ok=True)
        self._mark(rank, "done").unlink(missing_ok=True)
        self._mark(rank, "started").touch()
        deadline = time.monotonic() + SECONDS_TO_GATHER
        while absent := self._without("started"):
            if time.monotonic() > deadline:
                cache.discard(self._mark(rank, "started"))
                warn(
                    f"Process {absent[0]} of {total} has not started this command within "
                    f"{SECONDS_TO_GATHER:.0f} s, so process {rank} does all of it. To share the "
                    "work, set LEXFRAME_HOME to a folder that all can reach. --shard 0/1 runs "
                    "alone at once."
                )
                return False
            time.sleep(SECONDS_BETWEEN_LOOKS)
        return True

    @contextmanager
    def finishing(self, count: int) -> Iterator[list[int] | None]:
        """Say that this one has done ``count`` prompts. The last is given every process's count."""
        rank, total = self.process.rank, self.process.total
        with cache.locked(self.folder, Reporter(enabled=False)):
            with whole_file(self._mark(rank, "done")) as unfinished:
                unfinished.write_text(str(count))
            if busy := self._without("done"):
                self.reporter.say(
                    f"Process {rank} has done its share, and {len(busy)} of {total} have not. The "
                    "last to finish writes the results. If one is killed, run again with --resume."
                )
                yield None
                return
            yield [int(self._mark(each, "done").read_text()) for each in range(total)]
            shutil.rmtree(self.folder, ignore_errors=True)

    def place_of_texts(self, rank: int, settings: Any) -> Path:
        """Named by all that decides them, since a stopped run may have left others."""
        return self._mark(rank, f"{storage.digest(settings)}.texts")

    def _without(self, state: str) -> list[int]:
        """The folder is listed, since a network file system remembers that a name was absent."""
        marks = set(self.folder.glob(f"*.{state}"))
        return [rank for rank in range(self.process.total) if self._mark(rank, state) not in marks]

    def _mark(self, rank: int, state: str) -> Path:
        return self.folder / f"{rank}.{state}"
