"""Jobs that run on a server while this process does something else, or has ended."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.base import Returned
from ..backends.hosted import RemoteBackend, collect, function_files
from ..backends.server import Server
from ..context import warn
from ..errors import InputError, LexFrameError
from ..fitting.settings import MethodNotes
from ..models import hub
from ..support.cache import if_writable, place
from ..support.files import require_writable
from ..support.progress import Reporter
from ..support.records import decode, encode, load, save_result
from ..support.storage import cache_folder, read_file, read_header, write_file
from ..text.tokens import Vocabulary
from .old_jobs import upgrade
from .operation import operation_of
from .plan import Outcome, Plan
from .spelling import SpellingCheck, without_spelling


@dataclass(frozen=True)
class Job:
    """A call that was sent to a server. Its record lies in the cache folder, and holds no key."""

    id: str
    host: str
    model: str
    kind: str
    submitted: str

    @classmethod
    def load(cls, job_id: str) -> Job:
        path = _path(job_id, "job")
        if not path.is_file():
            raise LexFrameError(
                f"The job {job_id} is unknown: {path.parent} has no record of it. "
                "`lexframe jobs list` shows the jobs submitted from this machine."
            )
        return cls(**read_header(path, "job")["job"])

    @classmethod
    def all(cls) -> list[Job]:
        """Oldest first."""
        jobs = []
        for path in place("jobs", "").glob("*.job"):
            try:
                jobs.append(cls.load(path.stem))
            except InputError as error:
                warn(str(error))
        return sorted(jobs, key=lambda job: job.submitted)

    def status(self, *, timeout: float | None = None) -> str:
        """One of "queued", "running", "completed" and "failed"."""
        if self.is_fetched():
            return "completed"
        server = Server(self.host, timeout)
        state = server.poll(self.id)[0]
        if state == "unknown" and not self._is_new(server):
            raise server.expired(self.id)
        return "queued" if state == "unknown" else state

    def is_fetched(self) -> bool:
        return _path(self.id, "result").exists()

    def result(self, *, timeout: float | None = None, progress: bool = True) -> Any:
        """Wait for what the call would have returned. It is kept, as the server's expires."""
        if self.is_fetched():
            kept = load(_path(self.id, "result"))
            return operation_of(self.kind).gathered(kept) if isinstance(kept, list) else kept
        header, arrays = read_file(_path(self.id, "job"), "job")
        state = decode(header["state"], arrays)
        server = Server(self.host, timeout)
        is_new = self._is_new(server)
        with Reporter(progress).status() as show:
            reply = collect(server, self.id, self.model, state["function_files"], show, is_new)
        if "lenses" in reply:
            raise LexFrameError(
                f"The job {self.id} is only the first half of a reading with a large lens, and "
                "holds no result. Run the reading again."
            )
        info = replace(state["info"], dtype=reply["dtype"])
        if state["info"].dtype not in ("", info.dtype):
            warn(f"{self.host} ran this job in {info.dtype}, not {state['info'].dtype}.")
        tokenizer = hub.locate(self.model, info.revision).tokenizer()
        vocabulary = Vocabulary(tokenizer, state["vocabulary"])
        outcome = Outcome(reply["results"], state["context"], vocabulary, info, state["notes"])
        result = assemble(self.kind, outcome, state.get("doubts", []))
        with if_writable():
            save_result(result, _path(self.id, "result"))
        return result

    def _is_new(self, server: Server) -> bool:
        """A server may take a moment to first write of a job."""
        return time.time() - datetime.fromisoformat(self.submitted).timestamp() < server.patience


def assemble(kind: str, outcome: Outcome[Any], spelling: list[SpellingCheck]) -> Any:
    """What the call that a job stands for would have returned."""
    answers = without_spelling(outcome.answers, spelling, outcome.vocabulary)
    upgrade(kind, outcome := replace(outcome, answers=answers))
    operation = operation_of(kind)
    results = operation.assemble(outcome)
    return operation.gathered(results) if kind.endswith("_many") else results[0]


def record_job(
    backend: RemoteBackend,
    kind: str,
    plan: Plan[Returned],
    notes: dict[str, MethodNotes],
    submit: Callable[[], str],
) -> Job:
    """``submit`` gives the id, and is called only once the record is known to be storable."""
    arrays: dict[str, np.ndarray] = {}
    state = {
        "context": plan.facts,
        "doubts": plan.spelling,
        "notes": notes,
        "info": backend.info(backend.options.dtype or ""),
        "vocabulary": backend.vocabulary.size,
        "function_files": function_files(task.arguments for task in plan.tasks),
    }
    encoded = encode(state, arrays)
    require_writable(cache_folder("jobs") / "new.job")
    submitted = datetime.now(UTC).isoformat(timespec="seconds")
    job = Job(submit(), backend.server.host, backend.name, kind, submitted)
    write_file(_path(job.id, "job"), "job", {"job": vars(job), "state": encoded}, arrays)
    return job


def _path(job_id: str, suffix: str) -> Path:
    if not re.fullmatch(r"[\w-]{1,100}", job_id):
        raise InputError(f"{job_id!r} is no job id. `lexframe jobs list` shows them.")
    return place("jobs", f"{job_id}.{suffix}")
