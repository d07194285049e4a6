"""Carry out an operation: supply its maps, run it now or as a job, and assemble its results."""

from __future__ import annotations

from typing import Any

import torch

from ..backends.base import Returned, Task, task
from ..backends.hosted import RemoteBackend
from ..engine.programs.directions import check_derivatives
from ..engine.programs.spelling import spelling_odds
from ..errors import InputError, LexFrameError, RemoteError
from ..fitting.settings import MethodNotes
from ..fitting.supply import Supplier
from ..methods import needs_calibration
from .jobs import Job, record_job
from .large_lenses import without_large_lenses
from .operation import Compound, Entry, Given, Operation, Options, Result
from .plan import Outcome, Plan
from .spelling import without_spelling

# A server has a time limit, so a long list goes in several requests.
TOKENS_PER_REQUEST = 32_768


def run(
    operation: Operation[Options, Given, Entry, Returned, Result],
    entries: list[Entry],
    is_many: bool = False,
    means: dict[str, torch.Tensor] | None = None,
) -> list[Result]:
    """``means`` holds the values of mean ablations from earlier runs, and gets this one's."""
    if not entries:
        return []
    if isinstance(operation, Compound):
        return operation.combined(entries)
    with operation.backend.turn():
        outcome = operation.backend.within_memory(
            lambda: _outcome(operation, entries, is_many, means)
        )
    return operation.assemble(outcome)


def _outcome(
    operation: Operation[Options, Given, Entry, Returned, Result],
    entries: list[Entry],
    is_many: bool,
    means: dict[str, torch.Tensor] | None,
) -> Outcome[Returned]:
    supplier, backend = operation.supplier, operation.backend
    plan = operation.plan(entries)
    backend.require(plan.needs)
    _refuse_before_calibrating(plan, supplier)
    supplies, notes = supplier.supply(plan.settings, plan.layers)
    requests = _requests(plan) if backend.is_remote else [_tasks(plan)]
    if means is None and len(requests) > 1:
        means = {}
    answers = []
    for tasks in requests:
        sent = without_large_lenses(plan.needs, tasks, {**supplies, "means": means}, supplier)
        try:
            reply = backend.run(tasks, sent, operation.title)
        except RemoteError as error:
            if len(requests) > 1 or not isinstance(backend, RemoteBackend):
                raise
            kind = _job_kind(operation.kind, is_many)
            raise _recoverable(error, kind, plan, backend, notes) from None
        answers += reply["results"]
        if means is not None and reply.get("means"):
            means.clear()
            means.update(reply["means"])
    answers = without_spelling(answers, plan.spelling, backend.vocabulary)
    if plan.keep is not None:
        plan.keep(answers)
    return Outcome(answers, plan.facts, backend.vocabulary, backend.info(reply["dtype"]), notes)


def submit(
    operation: Operation[Options, Given, Entry, Returned, Result],
    entries: list[Entry],
    is_many: bool,
) -> Job:
    supplier, backend = operation.supplier, operation.backend
    if not isinstance(backend, RemoteBackend):
        raise InputError("Only a server takes jobs. Make the frame with remote=True.")
    if isinstance(operation, Compound):
        raise InputError(
            f"A {operation.kind} takes several requests in turn, so it is no job. Call it directly."
        )
    if not entries:
        raise InputError("There is no prompt to submit. Give at least one.")
    plan = operation.plan(entries)
    backend.require(plan.needs)
    supplies, notes = supplier.supply(plan.settings, plan.layers)
    tasks = _tasks(plan)
    request = backend.request(tasks, without_large_lenses(plan.needs, tasks, supplies, supplier))
    kind = _job_kind(operation.kind, is_many)
    return record_job(backend, kind, plan, notes, lambda: backend.submit(request))


def _job_kind(kind: str, is_many: bool) -> str:
    return f"{kind}_many" if is_many else kind


def _refuse_before_calibrating(plan: Plan[Returned], supplier: Supplier) -> None:
    is_calibrated = any(map(needs_calibration, plan.settings.methods))
    if is_calibrated and supplier.calibration is None and "derivatives" in plan.needs:
        supplier.backend.run([task(check_derivatives)])


def _tasks(plan: Plan[Returned]) -> list[Task[Any]]:
    return [*plan.tasks, *(task(spelling_odds, **check) for check in plan.spelling)]


def _requests(plan: Plan[Returned]) -> list[list[Task[Any]]]:
    requests: list[list[Task[Any]]] = [[]]
    tokens = 0
    for each in _tasks(plan):
        if each.work and tokens >= TOKENS_PER_REQUEST:
            requests.append([])
            tokens = 0
        requests[-1].append(each)
        tokens += each.work
    return requests


def _recoverable(
    error: RemoteError,
    kind: str,
    plan: Plan[Returned],
    backend: RemoteBackend,
    notes: dict[str, MethodNotes],
) -> RemoteError:
    """Record a job that the server may still finish, so that its result can be fetched."""
    if error.job_id is None:
        return error
    try:
        record_job(backend, kind, plan, notes, lambda: str(error.job_id))
    except LexFrameError:  # it holds a function, which no file can, or the cache is full
        return error
    hint = f"`lexframe jobs fetch {error.job_id}` gets the result once the server has it."
    return RemoteError(f"{error} {hint}", job_id=error.job_id)
