"""What every operation on many prompts shares: checking each, and taking them in windows."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ..errors import InputError, warn
from ..fitting.supply import Fitted
from ..support.progress import SECONDS_BETWEEN_LINES, duration_text
from ..text.places import common_start
from ..text.resolving import Resolved, Spelt, listed_prompts, naming_origin
from .plan import Plan

# A window is run before the next is begun. A remote one is a request, with its own upload.
WINDOW_PROMPTS = {"local": 64, "remote": 512}
WINDOW_TOKENS = {"local": 1024, "remote": 16_384}


@dataclass(frozen=True)
class Entry:
    """A checked prompt, with the tokens that it tracks or targets. Its result has ``numbers``."""

    resolved: Resolved
    tokens: list[Spelt]
    numbers: int

    def sets(self) -> list[list[int]]:
        return [list(token.ids) for token in self.tokens]

    def context(self) -> dict[str, Any]:
        return {"first_of": tuple(token.first_of for token in self.tokens)}


Checked = TypeVar("Checked", bound=Entry)


class Many(Generic[Checked]):
    """One call's options, checked once, for any number of prompts. ``kind`` gives a list."""

    kind: str
    window_numbers: ClassVar = {"local": 10**7, "remote": 10**7}

    def __init__(self, fitted: Fitted) -> None:
        self.fitted, self.subject = fitted, fitted.subject

    def entry(self, prompt: Any) -> Checked:
        raise NotImplementedError

    def plan(self, kind: str, entries: list[Checked]) -> Plan[Any]:
        raise NotImplementedError

    def plan_one(self, prompt: Any) -> Plan[Any]:
        with naming_origin(prompt):
            return self.plan(self.kind.removesuffix("_many"), [self.entry(prompt)])

    def plan_all(self, prompts: Iterable[Any]) -> Plan[Any]:
        return self.plan(self.kind, list(self.entries(listed_prompts(prompts))))

    def entries(
        self, prompts: Iterable[Any], skips: bool = False, tells: bool = True
    ) -> Iterator[Checked]:
        """With ``tells``, it warns of each skipped prompt and says how many answers got a space."""
        answers = spaced = 0
        for index, prompt in enumerate(prompts):
            try:
                with naming_origin(prompt, f"Prompt {index + 1}"):
                    entry = self.entry(prompt)
            except InputError as error:
                if not skips:
                    raise
                if tells:
                    warn(f"Skipped {error}")
                continue
            answers += sum(token.got_space is not None for token in entry.tokens)
            spaced += sum(bool(token.got_space) for token in entry.tokens)
            yield entry
        if spaced and tells:
            self.subject.reporter.say_once(
                f"{spaced} of {answers} answers got a space in front, as in running text. "
                "--answers as-typed adds none."
            )

    def plans(
        self, prompts: Iterable[Any], start: int, skips: bool
    ) -> Iterator[tuple[Plan[Any], int]]:
        """Each window's plan, and how many of its results come before ``start``.

        A list is checked whole at once. Windows do not depend on ``start``, so neither do results.
        """
        total = None
        if isinstance(listed_prompts(prompts), Sequence):
            total = sum(1 for _ in self.entries(prompts, skips))
            if prompts and not total:
                raise InputError("Every prompt was skipped. Mend the causes above.")
        return self._plans(self.entries(prompts, skips, tells=total is None), start, total)

    def _plans(
        self, entries: Iterator[Checked], start: int, total: int | None
    ) -> Iterator[tuple[Plan[Any], int]]:
        began = said = time.monotonic()
        done = 0
        for window in self._windows(entries):
            if done + len(window) > start:
                yield self.plan(self.kind, window), max(0, start - done)
            done += len(window)
            now = time.monotonic()
            if total and start < done < total and now - said > SECONDS_BETWEEN_LINES / 3:
                left = duration_text((now - began) * (total - done) / (done - start))
                self.subject.reporter.say(f"{done:,} of {total:,} prompts, about {left} left")
                said = now

    def _windows(self, entries: Iterable[Checked]) -> Iterator[list[Checked]]:
        place = "remote" if self.subject.is_remote else "local"
        window: list[Checked] = []
        tokens = numbers = 0
        for entry in entries:
            ids = entry.resolved.ids
            # What a prompt shares with the one before costs little, but still travels and is held.
            shared = common_start(ids, window[-1].resolved.ids) * 7 // 8 if window else 0
            window.append(entry)
            tokens, numbers = tokens + len(ids) - shared, numbers + entry.numbers
            is_full = len(window) >= WINDOW_PROMPTS[place] or tokens >= WINDOW_TOKENS[place]
            if is_full or numbers >= self.window_numbers[place]:
                yield window
                window, tokens, numbers = [], 0, 0
        if window:
            yield window


def fixed(option: Any) -> Any:
    """An iterator would serve only the first prompt."""
    return list(option) if isinstance(option, Iterator) else option
