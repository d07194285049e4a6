"""Any operation on many prompts: checking each, leaving bad ones out, and running in windows."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic

import torch

from ..backends.base import Returned
from ..context import warn
from ..errors import InputError
from ..resolving.prompts import listed_prompts, naming_origin
from ..support.progress import SECONDS_BETWEEN_LINES, duration_text
from ..text.positions import common_start
from . import runner
from .operation import Entry, Given, Operation, Options, Result

# A window is run before the next is begun. A remote one is a request, with its own upload.
WINDOW_PROMPTS = {"local": 64, "remote": 512}
WINDOW_TOKENS = {"local": 1024, "remote": 16_384}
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

    def stream(self, start: int) -> Iterator[Result]:
        """The results from prompt number ``start`` on. A list is checked whole, at once."""
        if not isinstance(self.prompts, Sequence):
            return self._results(start, None)
        total = sum(1 for _ in self.checked())
        if self.prompts and not total:
            raise InputError(ALL_SKIPPED)
        return self._results(start, total)

    def _results(self, start: int, total: int | None) -> Iterator[Result]:
        """Windows do not depend on ``start``, so neither do results."""
        began = said = time.monotonic()
        done = 0
        for window in self._windows(entry for _, entry in self.checked(tells=total is None)):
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

    def _windows(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        place = "remote" if self.backend.is_remote else "local"
        window: list[Entry] = []
        tokens = numbers = 0
        for entry in entries:
            ids = entry.resolved.ids
            # What a prompt shares with the one before costs little, but still travels and is held.
            shared = common_start(ids, window[-1].resolved.ids) * 7 // 8 if window else 0
            window.append(entry)
            tokens += len(ids) - shared
            numbers += entry.numbers
            is_full = len(window) >= WINDOW_PROMPTS[place] or tokens >= WINDOW_TOKENS[place]
            if is_full or numbers >= self.operation.window_numbers[place]:
                yield window
                window, tokens, numbers = [], 0, 0
        if window:
            yield window
