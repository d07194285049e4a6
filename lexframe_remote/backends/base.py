"""What local and remote models share. Weights are loaded when they are first needed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ..engine.budget import Budget
from ..engine.checks.wiring import learn_wiring
from ..engine.network import Network
from ..engine.passes.sources import values_of_steps
from ..engine.programs.calibration import UnderWay
from ..engine.protocols import Reply, Request, Supplies, Work
from ..engine.types import Allowance, Architecture, Feature, SentStep
from ..errors import InputError, RemoteError
from ..models import hub, limits
from ..models.identity import Identity
from ..models.routes import CHECKS, route_of
from ..models.structure import HOW_TO_DESCRIBE, Structure, unreadable
from ..results.base import Info
from ..support.graph import EdgeGraph
from ..support.progress import Reporter
from ..text.prompts import PromptLike, Tokenized, tokenize
from ..text.tokens import Vocabulary
from .borrowing import steps_by_lender, without_lender

if TYPE_CHECKING:
    from transformers import PretrainedConfig

LACKING: dict[Feature, str] = {
    "writes": "writes to attribute, ablate or patch",
    "heads": "heads to attribute, ablate or patch",
    "neurons": "neurons to attribute, ablate or patch",
    "direct": "direct attribution",
}


Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Task(Generic[Returned]):
    """One run of a program. ``task`` makes one, and has mypy check its arguments."""

    program: Callable[..., Work[Returned]]
    arguments: Mapping[str, Any]
    tokens: int = 0
    rows: int = 1
    work: int = 0
    wants_eager: bool = False  # attention, which alone gives out its weights

    def sized(self, tokens: int, rows: int = 1, work: int = 0) -> Task[Returned]:
        """It keeps the states of ``tokens`` positions in all layers, and reads ``rows`` in each.

        ``work`` is the tokens that it runs through the model, where those are more.
        """
        return replace(self, tokens=tokens, rows=rows, work=max(work, tokens))


def task(
    program: Callable[Concatenate[Network, Arguments], Work[Returned]],
    *unnamed: Arguments.args,
    **arguments: Arguments.kwargs,
) -> Task[Returned]:
    assert not unnamed, "a program's arguments travel by name"
    return Task(program, arguments)


@dataclass(frozen=True)
class FrameOptions:
    """What the caller chose for a frame. None leaves the choice to us."""

    tokenizer: PreTrainedTokenizerBase | None = None
    revision: str | None = None
    dtype: str | None = None
    device: str | int | torch.device | None = None
    memory_budget: int | None = None
    force: bool = False
    route: str = "auto"
    structure: Structure | None = None


# A graph works out its tables once, and every edit of every prompt asks for them.
_graph_of = lru_cache(maxsize=4)(EdgeGraph)


def no_supplies() -> Supplies:
    return {"methods": {}, "typical": {}, "means": None}


class Backend:
    """The model under study. ``source`` is None for one handed over loaded."""

    is_remote = False

    def __init__(
        self,
        source: hub.Source | None,
        config: PretrainedConfig,
        architecture: Architecture,
        options: FrameOptions,
        reporter: Reporter,
    ) -> None:
        self.source, self.options, self.reporter = source, options, reporter
        self.architecture = architecture
        self.depth, self.width = architecture["depth"], architecture["width"]
        self.name: str = source.name if source else config.name_or_path
        self.revision = source.commit if source else getattr(config, "_commit_hash", None)
        self.memory_budget = options.memory_budget or limits.DEFAULT_MEMORY
        self.call_budget = self.memory_budget  # for what the model's own modules make
        self.gram_inverse: dict[str, torch.Tensor] = {}  # by the key of the weights
        self.stopped_sweep: dict[str, UnderWay] = {}  # of a calibration, by what it is for
        self.checked: Architecture | None = None  # with what the engine's check has learnt

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = copy.deepcopy(self.options.tokenizer)
        if tokenizer is None and self.source:
            tokenizer = self.source.tokenizer()
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise InputError("A loaded model needs its tokenizer. Pass it as tokenizer=.")
        return Vocabulary(tokenizer, self.architecture["vocabulary"])

    @property
    def max_length(self) -> int:
        return self.architecture["max_length"]

    @property
    def model(self) -> Any:
        raise NotImplementedError

    def turn(self) -> AbstractContextManager[None]:
        """One call's hold on the model, during which it is taken not to change."""
        return nullcontext()

    def within_memory(self, work: Callable[[], Returned]) -> Returned:
        """Do work that plans by the budget. A device that runs out of memory gets it in pieces."""
        return work()

    def growth(self) -> int:
        """How many times their usual size a stream's windows have. A request's size is fixed."""
        return 1

    def identity(self) -> Identity:
        files = self.source.files_digest() if self.source else None
        return Identity(self.name, self.revision, self.architecture["configuration"], None, files)

    def require_made_for_it(self, made_for: Identity, what: str) -> None:
        self.identity().require_same(made_for, what)

    def require(self, features: Iterable[Feature] = ()) -> None:
        """Refuse what this model cannot have. On the general route only its check can tell."""
        if self.checked is None and not route_of(self.architecture).is_known:
            self._survey()
        lacks = (self.checked or self.architecture)["lacks"]
        for feature in features:
            if feature in lacks:
                raise InputError(
                    f"This model has no {LACKING[feature]}: {lacks[feature]}. Its readings, and "
                    "edits and patches of whole states, work."
                )

    def graph(self) -> EdgeGraph:
        """Of its edges. On the general route only a check can tell which mixers open."""
        if (opened := self.architecture["opened"]) is not None:
            return _graph_of((opened["heads"],) * self.depth, (opened["parallel"],) * self.depth)
        with self.turn():
            self.require(["writes"])
            assert self.checked is not None
            if "wiring" not in self.checked:
                (wiring,) = self.run([task(learn_wiring)])["results"]
                self.checked["wiring"] = wiring
            layers = list(zip(self.checked["layers"], self.checked["wiring"], strict=True))
        heads = (shape["mixer"] and shape["heads"] * is_open for shape, (is_open, _) in layers)
        return _graph_of(tuple(heads), tuple(is_parallel for _, (_, is_parallel) in layers))

    def run(
        self, tasks: Sequence[Task[Returned]], supplies: Supplies | None = None, title: str = ""
    ) -> Reply[Returned]:
        """With a ``title``, long work shows its progress where that can be seen."""
        with self.turn():
            self.require()
            reply = self.execute(self.request(tasks, supplies), title)
            self.checked = reply.get("architecture", self.checked)
        return reply

    def execute(self, request: Request, title: str = "") -> Reply[Any]:
        raise NotImplementedError

    def crash_of(self, error: Exception) -> str | None:
        """The cause, if this is an error of the model's own code and not one of ours."""
        raise NotImplementedError

    def request(self, tasks: Sequence[Task[Returned]], supplies: Supplies | None = None) -> Request:
        for lender, steps in steps_by_lender([each.arguments for each in tasks]).items():
            lender.lend(steps)
        return {
            **(supplies or no_supplies()),
            "route": route_of(self.architecture),
            "architecture": self.checked or copy.deepcopy(self.architecture),
            "memory": self._memory(
                max((each.tokens for each in tasks), default=0), self.is_on_own_cpu()
            ),
            "check": None if self.checked else CHECKS[self.architecture["route"]],
            "programs": [(each.program, dict(each.arguments)) for each in tasks],
            "on_layer": None,
            "cache_name": self.cache_name(),
            "wants_eager": any(each.wants_eager for each in tasks),
            "on_progress": None,
            "after_pass": None,
        }

    def lend(self, steps: list[SentStep]) -> None:
        """Give another model's patches the values that this one has at their places.

        That is done for a whole request at once, and not while prompts are only being checked.
        """
        own = [(kind, without_lender(fields)) for kind, fields in steps]
        longest = max(len(ids) for _, fields in own for ids in fields["source"]["ids"])
        work = task(values_of_steps, steps=own).sized(longest)
        try:
            with self.turn():
                self.require({need for kind, fields in own for need in kind(**fields).needs()})
                (values,) = self.within_memory(lambda: self.run([work]))["results"]
        except RemoteError as error:
            error.job_id = None  # it is no job of the call that borrows
            raise
        for index, (_, fields) in enumerate(steps):
            fields.update(own[index][1], value=values[index])

    def tokenize(self, prompt: PromptLike) -> Tokenized:
        return tokenize(prompt, self)

    def model_name(self) -> str:
        return self.name or f"{self.architecture['family']} in memory"

    def title(self) -> str:
        """Its name beside another model, which may differ from it only by an adapter."""
        return self.model_name()

    def info(self, dtype: str) -> Info:
        name = self.model_name()
        route = self.architecture["route"]
        cap = (self.checked or self.architecture)["logit_cap"]
        return Info(name, self.revision, dtype, remote=self.is_remote, route=route, logit_cap=cap)

    def stop_ids(self) -> list[int]:
        ends = getattr(self.generation_config(), "eos_token_id", None)
        own = [] if ends is None else list(ends) if isinstance(ends, list) else [ends]
        return list(dict.fromkeys(own + self.vocabulary.turn_ends))

    def generation_config(self) -> GenerationConfig | None:
        return getattr(self.model, "generation_config", None)

    def cache_name(self) -> str | None:
        """A server's sandbox silently drops from a cache each layer whose input is read."""
        return None

    def changes(self) -> int | None:
        """How often the model has changed, or None where nothing can be kept beside it."""
        return None

    def is_on_own_cpu(self) -> bool:
        return False

    def budget(self, on_own_cpu: bool = False) -> Budget:
        """The engine's, for planning batches. It needs no weights."""
        runs_whole_layers = route_of(self.architecture).runs_whole_layers
        return Budget(self._memory(0, on_own_cpu), self.architecture, runs_whole_layers)

    def _memory(self, kept_tokens: int, on_own_cpu: bool) -> Allowance:
        return {
            "own": self.memory_budget,
            "calls": self.call_budget,
            "kept_tokens": kept_tokens,
            "on_own_cpu": on_own_cpu,
        }

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array)

    def _survey(self) -> None:
        """A sandbox cannot catch a module's error, so a check that crashes is tried with less."""
        for has_pairs, has_heads in ((True, True), (False, True), (False, False)):
            request = self.request([])
            for shape in request["architecture"]["layers"]:
                shape["side_by_side"] &= has_pairs
                if not has_heads:
                    shape["projection"], shape["heads"] = None, 0
                    request["architecture"]["lacks"]["heads"] = (
                        "its output projection is not called"
                    )
            try:
                self.checked = self.execute(request)["architecture"]
                return
            except Exception as error:
                if (crash := self.crash_of(error)) is None:
                    raise
        raise unreadable(
            f"its layers cannot run one at a time ({crash}), as with keys shared between layers, "
            "looped layers or several streams",
            HOW_TO_DESCRIBE,
        )
