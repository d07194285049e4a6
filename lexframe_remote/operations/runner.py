"""Carry out plans: supply their maps, run them now or as a job, and assemble their results."""

from __future__ import annotations

from typing import Any

from ..backends.base import Task
from ..backends.hosted import RemoteSubject
from ..engine.programs.spelling import spelling_odds
from ..engine.types import Answer
from ..errors import InputError, LexFrameError, RemoteError
from ..fitting.supply import Fitted
from .jobs import Job, record_job
from .large_lenses import without_large_lenses
from .plan import Outcome, Plan, Result
from .table import OPERATIONS, assemble

# A server has a time limit, so a long list goes in several requests.
TOKENS_PER_REQUEST = 32_768


def run(plan: Plan[Result], fitted: Fitted) -> Result:
    subject = fitted.subject
    if not plan.tasks:
        return []  # type: ignore[return-value]
    with subject.turn():
        subject.require(plan.needs)
        supplies, notes = fitted.supply(plan.methods, plan.layers, plan.settings)
        requests = _requests(plan) if subject.is_remote else [_tasks(plan)]
        answers: list[Answer] = []
        for tasks in requests:
            try:
                reply = subject.run(
                    tasks,
                    without_large_lenses(plan, tasks, supplies, fitted),
                    OPERATIONS[plan.kind].title,
                )
            except RemoteError as error:
                raise (
                    _recoverable(error, plan, subject, notes) if len(requests) == 1 else error
                ) from None
            answers += reply["results"]
        if plan.keep is not None:
            plan.keep(answers)
    outcome = Outcome(
        answers, plan.context, subject.vocabulary, subject.info(reply["dtype"]), notes
    )
    return assemble(plan.kind, outcome, plan.doubts)


def submit(plan: Plan[Any], fitted: Fitted) -> Job:
    subject = fitted.subject
    if not isinstance(subject, RemoteSubject):
        raise InputError("Only a server takes jobs. Make the frame with remote=True.")
    if not plan.tasks:
        raise InputError("There is no prompt to submit. Give at least one.")
    subject.require(plan.needs)
    supplies, notes = fitted.supply(plan.methods, plan.layers, plan.settings)
    request = subject.request(
        _tasks(plan), without_large_lenses(plan, _tasks(plan), supplies, fitted)
    )
    return record_job(subject, plan, notes, lambda: subject.submit(request))


def _tasks(plan: Plan[Any]) -> list[Task]:
    return plan.tasks + [Task(spelling_odds, doubt) for doubt in plan.doubts]


def _requests(plan: Plan[Any]) -> list[list[Task]]:
    requests: list[list[Task]] = [[]]
    tokens = 0
    for task in _tasks(plan):
        if task.tokens and tokens >= TOKENS_PER_REQUEST:
            requests.append([])
            tokens = 0
        requests[-1].append(task)
        tokens += task.tokens
    return requests


def _recoverable(
    error: RemoteError, plan: Plan[Any], subject: Any, notes: dict[str, Any]
) -> RemoteError:
    if error.job_id is None:
        return error
    try:
        record_job(subject, plan, notes, lambda: str(error.job_id))
    except LexFrameError:  # it holds a function, which no file can, or the cache is full
        return error
    hint = f"`lexframe jobs fetch {error.job_id}` gets the result once the server has it."
    return RemoteError(f"{error} {hint}", job_id=error.job_id)
