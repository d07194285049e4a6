"""What local and remote models share. Weights are loaded when they are first needed."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import InputError
from ..models import budget, hub
from ..models.families import describe
from ..models.identity import Identity, configuration_digest
from ..results.base import Info
from ..support.progress import Reporter
from ..text.prompts import Tokenized, tokenize
from ..text.tokens import Vocabulary

Programs = list[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Options:
    """What the caller chose for a frame. None leaves the choice to us."""

    tokenizer: Any = None
    revision: str | None = None
    dtype: str | None = None
    device: Any = None
    memory_budget: int | None = None
    force: bool = False


class Subject:
    """``source`` is None for a model handed over loaded."""

    is_remote = False

    def __init__(
        self, source: hub.Source | None, config: Any, options: Options, reporter: Reporter
    ) -> None:
        self.source, self.config, self.options, self.reporter = source, config, options, reporter
        self.architecture = describe(config)
        self.depth: int = self.architecture["depth"]
        self.width: int = self.architecture["width"]
        self.name: str = source.name if source else config.name_or_path
        self.revision = source.commit if source else getattr(config, "_commit_hash", None)
        self.memory_budget = options.memory_budget or budget.DEFAULT_MEMORY
        self.gram_inverse: dict[str, Any] = {}  # under the key of the weights that it is of
        self._learnt: dict[str, Any] = {}  # filled once the engine has checked itself

    @cached_property
    def vocabulary(self) -> Vocabulary:
        tokenizer = copy.deepcopy(self.options.tokenizer)
        if tokenizer is None and self.source:
            tokenizer = self.source.tokenizer()
        if not hasattr(tokenizer, "convert_ids_to_tokens"):
            raise InputError("A loaded model needs its tokenizer. Pass it as tokenizer=.")
        return Vocabulary(tokenizer, self.architecture["vocabulary"])

    @property
    def model(self) -> Any:
        raise NotImplementedError

    def turn(self) -> AbstractContextManager[None]:
        """One call's hold on the model, during which it is taken not to change."""
        return nullcontext()

    def require_made_for_it(self, made_for: Identity, what: str) -> None:
        self.identity().require_same(made_for, what)

    def identity(self) -> Identity:
        files = self.source.files_digest() if self.source else None
        configuration = configuration_digest(self.architecture)
        return Identity(self.name, self.revision, configuration, None, files)

    def run(self, programs: Programs, maps: dict[str, Any]) -> dict[str, Any]:
        """The engine's reply. ``maps`` holds the request's "typical" and "lenses"."""
        raise NotImplementedError

    @property
    def max_length(self) -> int:
        return int(self.architecture["max_length"])

    def tokenize(self, prompt: Any) -> Tokenized:
        return tokenize(prompt, self)

    def info(self, dtype: str) -> Info:
        name = self.name or f"{self.architecture['family']} in memory"
        return Info(name, self.revision, dtype, remote=self.is_remote)

    def stop_ids(self) -> list[int]:
        ends = self.generation_config().eos_token_id
        return [] if ends is None else list(ends) if isinstance(ends, list) else [ends]

    def generation_config(self) -> Any:
        return self.model._module.generation_config

    def is_on_own_cpu(self) -> bool:
        return False

    def limits(self, tokens: int) -> dict[str, int]:
        """The engine's chunk sizes, beside the states of this many tokens."""
        return budget.plan_limits(
            self.architecture, self.memory_budget, tokens, self.is_on_own_cpu()
        )

    def request(self, programs: Programs, maps: dict[str, Any]) -> dict[str, Any]:
        architecture = self.architecture | self._learnt
        tokens = max(_tokens_kept(name, arguments) for name, arguments in programs)
        return {
            "architecture": architecture,
            "limits": self.limits(tokens),
            "check": not self._learnt,
            "programs": programs,
            **maps,
        }

    def note_checked(self, reply: dict[str, Any]) -> None:
        self._learnt = {"score_cap": reply["score_cap"]}


def _tokens_kept(name: str, arguments: dict[str, Any]) -> int:
    """How many positions' states a program keeps for every layer. Writes count as two more."""
    if name == "calibrate":
        return 0
    sequences = arguments.get("sequences") or [arguments["ids"]]
    copies = {"attribute": 4, "patch": 8}.get(name, 1)
    return copies * len(sequences) * max(map(len, sequences))
