"""Readings of one prompt after another, in which only what is new runs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..backends.base import Task, task
from ..engine.programs.kept import Kept
from ..engine.programs.reading_on import read_on
from ..fitting.supply import Supplier
from ..resolving.prompts import naming_origin
from ..results.readings import Comparison, Reading
from ..text.prompts import PromptLike
from . import runner
from .batching import Batch
from .calls import Call
from .operation import Result
from .reading import Chosen, Compare, CompareOptions, Read, ReadOptions, ReadsPrompts

if TYPE_CHECKING:
    from ..engine.programs.reading import Readings

# Of the memory budget. The rest is for the work.
KEPT_SHARE = 0.5
# For the states and the KV cache of the edited pass and of the unedited one, over the states alone.
PASSES_OVER_STATES = 5


@dataclass
class Memory:
    """What is ``kept`` holds for one ``setting``: of the model, its maps, methods and layers."""

    setting: object = None
    kept: Kept = field(default_factory=Kept)
    other_bytes: int = 0

    def size(self) -> int:
        return self.other_bytes + self.kept.prefixes.bytes

    def forget(self) -> None:
        self.setting, self.kept, self.other_bytes = None, Kept(), 0


class Reader:
    """Called with a prompt, it gives what ``read`` does, or with ``methods=`` ``compare``.

    It keeps its last text's states, keys and values, and runs from the first token or edit that
    differs. Options given with a prompt hold for that prompt alone. It reads anew on a server, or
    under a function edit, or past half of the memory budget.
    """

    def __init__(self, supplier: Supplier, options: dict[str, Any]) -> None:
        self._supplier, self._options, self._memory = supplier, options, Memory()
        self._options = vars(self._operation({}).options)  # checked, and with iterators listed

    def __call__(self, prompt: PromptLike, **options: Any) -> Any:
        with self._supplier.backend.turn():
            operation = self._operation(options)
            with naming_origin(prompt):
                entry = operation.check(prompt)
            (result,) = runner.run(operation, [entry])
        return result

    @property
    def kept_bytes(self) -> int:
        return self._memory.size()

    def forget(self) -> None:
        """Free what is kept."""
        with self._supplier.backend.turn():
            self._memory.forget()

    def _operation(self, more: dict[str, Any]) -> ReadsOn[Any, Any]:
        options = self._options | more
        call = Call(ReadOn, ReadOptions, "prompt", is_many=False)
        if "methods" in options:
            call = Call(CompareOn, CompareOptions, "prompt", is_many=False)
        operation = call.opened("reader", self._supplier, options)
        assert isinstance(operation, ReadsOn)
        operation.memory = self._memory
        return operation


class ReadsOn(ReadsPrompts[Chosen, Result]):
    memory: Memory

    def task_of(
        self,
        batch: Batch,
        following: list[list[int]],
        tracked: list[list[list[int]]],
        judges: bool,
        size: tuple[int, int],
    ) -> Task[Readings]:
        backend, memory, layers = self.backend, self.memory, sorted(set(self.layers))
        (tokens, rows), room = size, int(KEPT_SHARE * backend.memory_budget)
        a_token = backend.budget().state_bytes(1)
        # A position has a final state, and a few numbers, for each method and layer.
        a_position = 4 * len(self.methods) * len(layers) * (backend.width + 2 * self.top_k)
        other_bytes = tokens * (PASSES_OVER_STATES * a_token + a_position)
        if (
            (changes := backend.changes()) is None
            or batch["edits"]["functions"]
            or other_bytes > room
        ):
            memory.forget()
            return super().task_of(batch, following, tracked, judges, size)
        notes = self.supplier.supply(self.settings, layers)[1]
        setting = (
            changes,
            notes,
            self.settings.methods,
            layers,
            bool(batch["edits"]["steps"]),
            self.through_edits,
        )
        prefixes = memory.kept.prefixes
        if setting != memory.setting or prefixes.is_full or prefixes.bytes + other_bytes > room:
            memory.forget()
        memory.setting, memory.other_bytes = setting, other_bytes
        memory.kept.prefixes.most_bytes = room - other_bytes
        return task(
            read_on,
            kept=memory.kept,
            ids=batch["sequences"][0],
            positions=batch["positions"][0],
            following=following,
            tracked=tracked[0],
            layers=layers,
            methods=self.methods,
            top_k=self.top_k,
            edits=batch["edits"],
            is_listed=self.is_listed,
            judges=judges,
            through_edits=self.through_edits,
        ).sized(room // a_token, rows)


class ReadOn(ReadsOn[ReadOptions, Reading], Read):
    pass


class CompareOn(ReadsOn[CompareOptions, Comparison], Compare):
    pass
