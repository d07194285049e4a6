"""A model on this machine."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..context import current, warn
from ..engine.compare import SHARDED, check_ids
from ..engine.finite import NOT_FINITE
from ..engine.nnsight_internals import is_wrapped, module_of, stored_edits
from ..engine.protocols import Reply, Request
from ..engine.torch_internals import is_sharded
from ..engine.types import Architecture, Feature
from ..errors import InputError, LexFrameError, first_line, is_out_of_memory
from ..models import hub, limits, loading
from ..models.adapters import active_adapters
from ..models.architecture import describe
from ..models.caches import reliable_cache
from ..models.identity import Identity, first_broken_weight
from ..models.routes import route_of
from ..models.structure import unreadable
from ..models.watch import Watch
from ..support.progress import Reporter
from ..support.selection import size_text
from . import trace
from .base import Backend, FrameOptions, Returned
from .faults import engine_verdict

OUT_OF_MEMORY = (
    "The device ran out of memory, even for the smallest pieces of this work. Free some, give a "
    "shorter prompt or a smaller --dtype, or use --remote."
)
# A budget for the states of fewer tokens cuts the work no finer.
LEAST_TOKENS = 16


class LocalBackend(Backend):
    counts_adapters = True  # toward its identity

    def __init__(self, model: Any, options: FrameOptions, reporter: Reporter) -> None:
        self._given: Any = None
        self._turns = 0
        self._has_looked = False
        self._devices: set[torch.device] = set()  # of the weights, when the budget was planned
        self._cache: tuple[int, str | None] = (-1, None)
        if isinstance(model, str | os.PathLike):
            source = hub.locate(os.fspath(model), options.revision)
            config = source.config()
            architecture = describe(
                config, lambda: loading.skeleton(config), options.route, options.structure
            )
            super().__init__(source, config, architecture, options, reporter)
            self._placement = loading.place(
                source,
                config,
                architecture,
                device=options.device,
                dtype=options.dtype,
                budget=self.memory_budget,
                force=options.force,
                reporter=reporter,
            )
            is_on_gpu = self._placement.device != "cpu"
            self._plan_memory(self._placement.spare_bytes if is_on_gpu else None)
            return
        if options.tokenizer is None:
            options = replace(options, tokenizer=getattr(model, "tokenizer", None))
        self._given = loading.unwrapped(model)
        module = _causal_model(self._given, options)
        super().__init__(None, module.config, _describe_loaded(module, options), options, reporter)
        self._plan_memory(self._spare_beside(module))

    @property
    def model(self) -> Any:
        with self.turn():
            self._look()
        return self._model

    @property
    def dtype(self) -> str:
        return str(self._watch.module.dtype).removeprefix("torch.")

    def title(self) -> str:
        is_loaded = "_watch" in vars(self)
        model = self._model if is_loaded else self._given
        if model is None or not (names := active_adapters(module_of(model))):
            return self.model_name()
        adapter = "its adapter" if names == ["default"] else f"the adapter {', '.join(names)}"
        return f"{self.model_name()} with {adapter}"

    def held_weights(self) -> Iterator[torch.Tensor]:
        """The weights of a model that the caller loaded."""
        return module_of(self._given).parameters() if self._given else iter(())

    def cache_name(self) -> str | None:
        watch = self._watch
        if self._cache[0] != watch.changes:
            with self.turn():
                self._cache = watch.changes, reliable_cache(watch.module, self.architecture)
        return self._cache[1]

    def changes(self) -> int:
        with self.turn():
            self._look()
        return self._watch.changes

    def is_on_own_cpu(self) -> bool:
        return bool(self._watch.module.device.type == "cpu")

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Tensors made in inference mode could never enter a derivative, so it is switched off."""
        with trace.turn(), torch.inference_mode(False):
            self._turns += 1
            try:
                yield
            except Exception as error:
                if self._turns > 1 or not is_out_of_memory(error):
                    raise
                raise LexFrameError(OUT_OF_MEMORY) from None
            finally:
                self._turns -= 1
                self._has_looked = self._has_looked and self._turns > 0

    def within_memory(self, work: Callable[[], Returned]) -> Returned:
        """The budget is halved until the work fits, and later calls keep the one that did."""
        before, least = None, self.budget().state_bytes(LEAST_TOKENS)
        try:
            while True:
                try:
                    done = work()
                    break
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                if self.memory_budget <= least:
                    raise LexFrameError(OUT_OF_MEMORY)
                before = before or self.memory_budget
                self._use_memory(self.memory_budget // 2)
                gc.collect()  # the failed trace holds its tensors in cycles
                torch.cuda.empty_cache()
        except BaseException:
            self._use_memory(before or self.memory_budget)
            raise
        if before is not None:
            warn(
                f"The device ran out of memory with a budget of {size_text(before)}, so the work "
                f"went on in smaller pieces, with {size_text(self.memory_budget)}. To start with "
                "that, give --memory-budget (memory_budget=)."
            )
        return done

    def growth(self) -> int:
        if not self._watch.changes:  # a GPU's budget is known once the weights are there
            self.changes()
        return self.budget().growth

    def identity(self) -> Identity:
        """Follows the model if it changes, after which it is no longer that of its files."""
        with self.turn():
            self._look()
        identity = replace(super().identity(), weights=self._watch.weights)
        is_as_loaded = self.source and self._watch.weights == self._weights_when_loaded
        return identity if is_as_loaded else replace(identity, files=None)

    def require_made_for_it(self, made_for: Identity, what: str) -> None:
        identity = self.identity()
        if made_for.weights == self._watch.weights_in_memory != identity.weights:
            warn(f"The {what} names no offloaded or quantised weights, so they cannot be compared.")
            identity = replace(identity, weights=made_for.weights)
        identity.require_same(made_for, what)

    def require(self, features: Iterable[Feature] = ()) -> None:
        with self.turn():
            self._look()
            super().require(features)

    def execute(self, request: Request, title: str = "") -> Reply[Any]:
        model, context = self.model, current()
        request["on_layer"] = context.check
        try:
            with self.reporter.bar_if_slow(title) as request["on_progress"], context.in_layers():
                return trace.run_here(model, request)
        except RuntimeError as error:
            broken = first_broken_weight(self._watch.module) if NOT_FINITE in str(error) else None
            if (verdict := engine_verdict(str(error), broken)) is None:
                raise
            raise verdict from None

    def crash_of(self, error: Exception) -> str | None:
        return (
            None
            if isinstance(error, LexFrameError) or is_out_of_memory(error)
            else f"{type(error).__name__}: {first_line(error)}"
        )

    @cached_property
    def _watch(self) -> Watch:
        """The weights are loaded here."""
        with self.turn():
            model = self._given
            if self.source:
                model = loading.load(self.source, self._placement, self.reporter)
            if not is_wrapped(model):
                model = loading.wrap(model, self.vocabulary.copy_of_tokenizer())
            elif not getattr(model, "dispatched", True):
                model.dispatch()
        trace.require_known_wrapper(model)
        self._model = model
        probe_ids = check_ids(self.architecture["vocabulary"], self.max_length)
        watch = Watch(module_of(model), probe_ids, self.counts_adapters)
        self._wrapped_modules = watch.modules
        return watch

    def _look(self) -> None:
        """Once in a turn. A model that has changed is described, wrapped and checked anew."""
        if self._has_looked:
            return
        watch, changes = self._watch, self._watch.changes
        watch.look(stored_edits(self._model))
        if watch.changes != changes:
            architecture = _describe_loaded(watch.module, self.options)
            if _sizes(architecture) != _sizes(self.architecture):
                raise InputError("The model's size has changed. Make a new LexFrame for it.")
            self.architecture, self.checked = architecture, None
            if (devices := {each.device for each in watch.module.parameters()}) != self._devices:
                self._plan_memory(self._spare_beside(watch.module))
                self._devices = devices
        if watch.modules != self._wrapped_modules:
            self._model = loading.wrap(watch.module, self.vocabulary.copy_of_tokenizer())
            self._wrapped_modules = watch.modules
        if changes == 0:
            self._weights_when_loaded = watch.weights
        self._has_looked = True

    def _spare_beside(self, module: Any) -> int | None:
        free = loading.free_beside(module)
        return None if free is None else free - limits.calibration_bytes(self.architecture)

    def _plan_memory(self, spare: int | None) -> None:
        """``spare`` is what a GPU has free. On a CPU, larger pieces of work are no quicker."""
        default = limits.DEFAULT_MEMORY if spare is None else limits.device_budget(spare)
        self._use_memory(self.options.memory_budget or default)

    def _use_memory(self, budget: int) -> None:
        self.memory_budget = self.call_budget = budget


def _sizes(architecture: Architecture) -> tuple[int, ...]:
    return architecture["depth"], architecture["width"], architecture["vocabulary"]


def _describe_loaded(module: Any, options: FrameOptions) -> Architecture:
    architecture = describe(module.config, lambda: module, options.route, options.structure)
    if route_of(architecture).is_known:
        paths = {each: path for path, each in module.named_modules()}
        if architecture["blocks"] not in paths.values():
            return describe(module.config, lambda: module, "general")
        architecture["head"] = paths[module.get_output_embeddings()]  # its name varies by version
    return architecture


def _causal_model(model: Any, options: FrameOptions) -> Any:
    module = module_of(model)
    if not all(hasattr(module, name) for name in ("config", "get_output_embeddings")):
        raise InputError(
            f"A model cannot be {type(model).__name__}. Give an alias, a Hub id, a folder, "
            "or a loaded transformers or nnsight model."
        )
    if module.get_output_embeddings() is None and not (
        options.structure and options.structure.head
    ):
        raise InputError(
            f"This {type(module).__name__} has no language head. Load it with AutoModelForCausalLM."
        )
    if is_sharded(module):
        raise unreadable(SHARDED, 'Load it without tp_plan; device_map="auto" spreads its layers.')
    dtype = str(module.dtype).removeprefix("torch.")
    device = None if options.device in (None, "auto") else loading.choose_device(options.device)
    moves = device is not None and not str(module.device).startswith(device)
    if options.dtype not in (None, dtype) or moves or options.revision is not None:
        raise InputError(
            f"A loaded model keeps its own dtype ({dtype}), device ({module.device}) and revision. "
            "Leave those options out, or give the model's name."
        )
    return module
