"""One model, so one question at a time. The others wait in a queue."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from fastapi import HTTPException

from ..context import Context, current, wait_for
from ..support.records import JsonObject

MOST_QUESTIONS = 32
Answer = TypeVar("Answer")


class Worker:
    """A question of the page has a name, and one of a program has none."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "lexframe")
        self._questions: dict[Context, str | None] = {}  # the first is the one that runs
        self._withdrawn: deque[str] = deque(maxlen=MOST_QUESTIONS)
        self._page_lock = threading.Lock()
        self._of_page: Context | None = None  # the question that holds that lock

    def submit(
        self, work: Callable[[], Answer], context: Context, name: str | None = None
    ) -> Future[Answer]:
        """Cancelling the future takes it from the queue, and stopping the context ends its run."""
        if len(self._questions) >= MOST_QUESTIONS:
            raise HTTPException(
                429,
                f"{MOST_QUESTIONS} questions are waiting, which is the limit. Ask again later.",
                {"Retry-After": "1"},
            )

        def run() -> Answer:
            with context, self._pages_turn() if name else nullcontext():
                context.check()
                return work()

        if name in self._withdrawn:
            context.stop()
        self._questions[context] = name
        future = self._thread.submit(run)
        future.add_done_callback(lambda _: self._questions.pop(context))
        return future

    def withdraw(self, name: str) -> None:
        """A proxy may not pass on that the page has left, and may pass this on first."""
        self._withdrawn.append(name)
        for context, own in self._questions.copy().items():
            if own == name:
                context.stop()

    @contextmanager
    def page_paused(self) -> Iterator[None]:
        """Stops a question of the page that runs, which then asks again. Its next ones wait."""

        def acquire(seconds: float) -> bool:
            if (running := self._of_page) is not None:
                running.stop()
            return self._page_lock.acquire(timeout=seconds)

        wait_for(acquire)
        try:
            yield
        finally:
            self._page_lock.release()

    def status(self) -> JsonObject:
        """How many questions there are, and how far the first one is."""
        questions = list(self._questions.copy())
        progress = questions[0].progress if questions else None
        title, share = progress or (None, None)
        return {"questions": len(questions), "title": title, "share": share}

    def close(self) -> None:
        for context in self._questions.copy():
            context.stop()
        self._thread.shutdown(wait=False, cancel_futures=True)

    @contextmanager
    def _pages_turn(self) -> Iterator[None]:
        context = current()
        context.report("Waiting for the notebook's cell", None)
        with self.page_paused():
            context.progress, self._of_page = None, context
            try:
                yield
            finally:
                self._of_page = None
