"""Any operation on many prompts: checking each, leaving bad ones out, and running in windows."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby, islice
from typing import Generic

import torch

from ..backends.base import Returned
from ..context import warn
from ..errors import InputError
from ..resolving.prompts import listed_prompts, naming_origin
from ..support.progress import SECONDS_BETWEEN_LINES, duration_text
from . import runner
from .operation import Entry, Given, Operation, Options, Result
from .windows import FULL_LOAD, Loads, equal_parts, even_windows

ALL_SKIPPED = "Every prompt was skipped. Mend the causes above."


class Prompts(Generic[Options, Given, Entry, Returned, Result]):
    """The prompts of one call. With ``skips``, a bad one gets a warning and is left out."""

    def __init__(
        self,
        operation: Operation[Options, Given, Entry, Returned, Result],
        prompts: Iterable[Given],
        skips: bool = False,
    ) -> None:
        self.operation, self.prompts, self.skips = operation, listed_prompts(prompts), skips
        self.backend = operation.backend
        # Shared by the windows, so that each is made once for as long as the model stays the same.
        self._means: dict[str, torch.Tensor] = {}
        self._changes: int | None = None

    def checked(self, tells: bool = True) -> Iterator[tuple[Given, Entry]]:
        """With ``tells``, it warns of each skipped prompt and says how many answers got a space."""
        answers = spaced = 0
        for index, prompt in enumerate(self.prompts):
            try:
                with naming_origin(prompt, f"Prompt {index + 1}"):
                    entry = self.operation.check_nth(prompt, index)
            except InputError as error:
                if not self.skips:
                    raise
                if tells:
                    warn(f"Skipped {error}")
                continue
            spaces = [token.got_space for token in entry.tokens if token.got_space is not None]
            answers += len(spaces)
            spaced += spaces.count(True)
            yield prompt, entry
        if spaced and tells:
            self.backend.reporter.say_once(
                f"{spaced} of {answers} answers got a space in front, as in running text. "
                "--answers as-typed adds none."
            )

    def entries(self) -> list[Entry]:
        return [entry for _, entry in self.checked()]

    def usable(self) -> list[Given]:
        if not (kept := [prompt for prompt, _ in self.checked()]):
            raise InputError(ALL_SKIPPED)
        return kept

    def stream(self, start: int, shard: tuple[int, int] = (0, 1)) -> Iterator[Result]:
        """A shard's results, from its prompt number ``start`` on. A list is checked at once."""
        self.operation.is_streamed = True
        if shard[1] > 1:  # the shares depend on all prompts
            self.prompts = list(self.prompts)
        if not isinstance(self.prompts, Sequence):
            return self._results(self._full_windows(tells=True), start, None)
        of_prompts = Loads(self.operation)
        loads = [of_prompts.of(entry) for _, entry in self.checked()]
        if self.prompts and not loads:
            raise InputError(ALL_SKIPPED)
        is_own = [part == shard[0] for part in equal_parts(loads, shard[1])]
        if self.backend.is_remote and shard[1] == 1:  # in the fewest requests
            return self._results(self._full_windows(tells=False), start, len(loads))
        return self._results(self._even_windows(loads, is_own), start, sum(is_own))

    def _results(
        self, windows: Iterator[list[Entry]], start: int, total: int | None
    ) -> Iterator[Result]:
        began = said = time.monotonic()
        done = 0
        for window in windows:
            if done + len(window) > start:
                results = (
                    each for part in self.operation.in_turns(window) for each in self._run(part)
                )
                yield from islice(results, max(0, start - done) * self.operation.results_each, None)
            done += len(window)
            now = time.monotonic()
            if total and start < done < total and now - said > SECONDS_BETWEEN_LINES / 3:
                left = duration_text((now - began) * (total - done) / (done - start))
                self.backend.reporter.say(f"{done:,} of {total:,} prompts, about {left} left")
                said = now

    def _run(self, entries: list[Entry]) -> list[Result]:
        with self.backend.turn():
            if (changes := self.backend.changes()) != self._changes:
                self._means, self._changes = {}, changes
            return runner.run(self.operation, entries, is_many=True, means=self._means)

    def _even_windows(self, loads: list[int], is_own: list[bool]) -> Iterator[list[Entry]]:
        """Of the prompts that are this shard's own."""
        numbers = even_windows(loads, self.backend.growth())
        entries = (entry for _, entry in self.checked(tells=False))
        own = compress(zip(numbers, entries, strict=True), is_own)
        for _, window in groupby(own, key=lambda pair: pair[0]):
            yield [entry for _, entry in window]

    def _full_windows(self, tells: bool) -> Iterator[list[Entry]]:
        """Each is filled before the next is begun, so the prompts need not be known beforehand."""
        of_prompts = Loads(self.operation)
        window: list[Entry] = []
        load = 0
        for _, entry in self.checked(tells):
            window.append(entry)
            load += of_prompts.of(entry)
            if load >= self.backend.growth() * FULL_LOAD:
                yield window
                window, load = [], 0
        if window:
            yield window
