"""Carry out plans: supply their maps, run them, and assemble their results."""

from __future__ import annotations

from typing import Any

from ..backends.base import Programs
from ..backends.hosted import RemoteSubject
from ..errors import InputError, LexFrameError, RemoteError
from ..fitting.supply import Fitted
from .jobs import Job, record_job
from .plan import Outcome, Plan
from .reading import WINDOW_TOKENS
from .table import assemble

# Past this width, sending the Gram matrix's inverse costs more than the server's making it.
WIDEST_TRAVELLING_GRAM = 1024


class Runner:
    def __init__(self, fitted: Fitted) -> None:
        self.fitted, self.subject = fitted, fitted.subject

    def run(self, plan: Plan) -> Any:
        if not plan.programs:
            return []
        with self.subject.turn():
            return self._run(plan)

    def _run(self, plan: Plan) -> Any:
        maps, notes = self.fitted.supply(plan.methods, plan.layers)
        requests = self._requests(self._programs(plan))
        results: list[dict[str, Any]] = []
        for programs in requests:
            try:
                reply = self.subject.run(programs, maps)
            except RemoteError as error:
                raise (
                    self._recoverable(error, plan, notes) if len(requests) == 1 else error
                ) from None
            results += reply["results"]
        if "gram_inverse" in results[0]:
            inverse = results[0].pop("gram_inverse")
            self.subject.gram_inverse = {self.subject.identity().key(): inverse}
        info = self.subject.info(reply["dtype"])
        outcome = Outcome(results, plan.context, self.subject.vocabulary, info, notes)
        return assemble(plan.kind, outcome, plan.doubts)

    def _requests(self, programs: Programs) -> list[Programs]:
        """All in one locally. A server has a time limit, so long lists go in several."""
        requests: list[Programs] = [[]]
        tokens = 0
        for program in programs:
            if self.subject.is_remote and tokens >= 2 * WINDOW_TOKENS["remote"]:
                requests.append([])
                tokens = 0
            requests[-1].append(program)
            tokens += sum(map(len, program[1].get("sequences", [])))
        return requests

    def _programs(self, plan: Plan) -> Programs:
        return self._with_gram(plan.programs) + [("spelling_odds", each) for each in plan.doubts]

    def _with_gram(self, programs: Programs) -> Programs:
        name, arguments = programs[0]
        if "solver" not in arguments:
            return programs
        is_kept = not self.subject.is_remote or self.subject.width <= WIDEST_TRAVELLING_GRAM
        known = arguments["solver"] and self.subject.gram_inverse.get(self.subject.identity().key())
        return [(name, arguments | {"gram": {"inverse": known, "return": is_kept}})]

    def _recoverable(self, error: RemoteError, plan: Plan, notes: dict[str, Any]) -> RemoteError:
        if error.job_id is None or not isinstance(self.subject, RemoteSubject):
            return error
        try:
            record_job(self.subject, plan, notes, lambda: str(error.job_id))
        except LexFrameError:  # it holds a function, which no file can, or the cache is full
            return error
        hint = f"`lexframe jobs fetch {error.job_id}` gets the result once the server has it."
        return RemoteError(f"{error} {hint}", job_id=error.job_id)


class Submitter(Runner):
    """Returns a job in place of the result."""

    def run(self, plan: Plan) -> Job:
        subject = self.subject
        if not isinstance(subject, RemoteSubject):
            raise InputError("Only a server takes jobs. Make the frame with remote=True.")
        if not plan.programs:
            raise InputError("There is no prompt to submit. Give at least one.")
        maps, notes = self.fitted.supply(plan.methods, plan.layers)
        programs = self._programs(plan)
        return record_job(subject, plan, notes, lambda: subject.submit(programs, maps))
