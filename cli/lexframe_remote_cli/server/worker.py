"""One model, so one question at a time. The others wait in a queue."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastapi import HTTPException

from lexframe_remote.context import Context
from lexframe_remote.support.records import JsonObject

MOST_QUESTIONS = 32
Answer = TypeVar("Answer")


class Worker:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "lexframe")
        self._questions: list[Context] = []  # the first is the one that runs

    def submit(self, work: Callable[[], Answer], context: Context) -> Future[Answer]:
        """Cancelling the future takes it from the queue, and stopping the context ends its run."""
        if len(self._questions) >= MOST_QUESTIONS:
            raise HTTPException(
                429,
                f"{MOST_QUESTIONS} questions are waiting, which is the limit. Ask again later.",
                {"Retry-After": "1"},
            )

        def run() -> Answer:
            with context:
                context.check()
                return work()

        self._questions.append(context)
        future = self._thread.submit(run)
        future.add_done_callback(lambda _: self._questions.remove(context))
        return future

    def status(self) -> JsonObject:
        """How many questions there are, and how far the first one is."""
        questions = self._questions.copy()
        progress = questions[0].progress if questions else None
        title, share = progress or (None, None)
        return {"questions": len(questions), "title": title, "share": share}

    def close(self) -> None:
        for context in self._questions.copy():
            context.stop()
        self._thread.shutdown(wait=False, cancel_futures=True)
