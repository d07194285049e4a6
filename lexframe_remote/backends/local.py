"""A model on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from ..engine.check import MISMATCH
from ..engine.finite import NOT_FINITE
from ..errors import InputError, LexFrameError, warn
from ..models import hub, loading
from ..models.families import describe
from ..models.identity import Identity, first_broken_weight
from ..models.watch import Watch
from ..support.progress import Reporter
from . import trace
from .base import Options, Programs, Subject
from .faults import mismatch_message, not_finite_message

SIZES = ("depth", "width", "heads", "vocabulary")


class LocalSubject(Subject):
    def __init__(self, model: Any, options: Options, reporter: Reporter) -> None:
        self._given: Any = None
        self._turns = 0
        self._has_looked = False
        if isinstance(model, str | os.PathLike):
            source = hub.locate(os.fspath(model), options.revision)
            super().__init__(source, source.config(), options, reporter)
            self._placement = loading.place(
                source,
                self.config,
                self.architecture,
                device=options.device,
                dtype=options.dtype,
                budget=self.memory_budget,
                force=options.force,
                reporter=reporter,
            )
            return
        model = loading.uncompiled(model)
        module = _causal_model(model, options)
        self._given = model
        if options.tokenizer is None:
            options = replace(options, tokenizer=getattr(model, "tokenizer", None))
        super().__init__(None, module.config, options, reporter)

    @property
    def model(self) -> Any:
        with self.turn():
            self._look()
        return self._model

    @property
    def dtype(self) -> str:
        return str(self._watch.module.dtype).removeprefix("torch.")

    def held_weights(self) -> Iterator[torch.Tensor]:
        """Those of a model that the caller loaded."""
        return (
            getattr(self._given, "_module", self._given).parameters() if self._given else iter(())
        )

    def is_on_own_cpu(self) -> bool:
        return bool(self._watch.module.device.type == "cpu")

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Tensors made in inference mode could never enter a derivative, so it is switched off."""
        with trace.TURN, torch.inference_mode(False):
            self._turns += 1
            try:
                yield
            finally:
                self._turns -= 1
                self._has_looked = self._has_looked and self._turns > 0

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
            warn(f"The {what} does not name the offloaded weights, so they cannot be compared.")
            identity = replace(identity, weights=made_for.weights)
        identity.require_same(made_for, what)

    def run(self, programs: Programs, maps: dict[str, Any]) -> dict[str, Any]:
        with self.turn():
            try:
                reply = trace.run_here(self.model, self.request(programs, maps))
            except torch.OutOfMemoryError:
                raise LexFrameError(
                    "The device ran out of memory. Lower --memory-budget (memory_budget=), "
                    "or use --remote."
                ) from None
            except RuntimeError as error:
                if MISMATCH in str(error):
                    raise LexFrameError(mismatch_message(str(error))) from None
                if NOT_FINITE not in str(error):
                    raise
                broken = first_broken_weight(self._watch.module)
                raise LexFrameError(not_finite_message(str(error), broken)) from None
            self.note_checked(reply)
        return reply

    @cached_property
    def _watch(self) -> Watch:
        """The weights are loaded here."""
        with self.turn():
            model = self._given
            if self.source:
                model = loading.load(self.source, self._placement, self.reporter)
            if not hasattr(model, "_module"):
                model = loading.wrap(model, self.vocabulary.copy_of_tokenizer())
            elif not getattr(model, "dispatched", True):
                model.dispatch()
        self._model = model
        watch = Watch(model._module)
        self._wrapped_modules = watch.modules
        return watch

    def _look(self) -> None:
        """Once in a turn. A model that has changed is described, wrapped and checked anew."""
        if self._has_looked:
            return
        watch, changes = self._watch, self._watch.changes
        watch.look(len(self._model._edits))
        if watch.changes != changes:
            architecture = describe(watch.module.config)
            if any(architecture[name] != self.architecture[name] for name in SIZES):
                raise InputError("The model's size has changed. Make a new LexFrame for it.")
            if hasattr(watch.module, "embed_out"):  # GPT-NeoX in earlier versions of transformers
                architecture["paths"]["head"] = "embed_out"
            self.architecture, self._learnt = architecture, {}
        if watch.modules != self._wrapped_modules:
            self._model = loading.wrap(watch.module, self.vocabulary.copy_of_tokenizer())
            self._wrapped_modules = watch.modules
        if changes == 0:
            self._weights_when_loaded = watch.weights
        self._has_looked = True


def _causal_model(model: Any, options: Options) -> Any:
    module = getattr(model, "_module", model)
    if not all(hasattr(module, name) for name in ("config", "get_output_embeddings")):
        raise InputError(
            f"A model cannot be {type(model).__name__}. Give an alias, a Hub id, a folder, "
            "or a loaded transformers or nnsight model."
        )
    blocks = describe(module.config)["paths"]["blocks"]
    if blocks not in dict(module.named_modules()) or module.get_output_embeddings() is None:
        raise InputError(
            f"This {type(module).__name__} is no plain causal language model. Load it with "
            "AutoModelForCausalLM, and merge any adapter."
        )
    dtype = str(module.dtype).removeprefix("torch.")
    device = None if options.device in (None, "auto") else loading.choose_device(options.device)
    moves = device is not None and not str(module.device).startswith(device)
    if options.dtype not in (None, dtype) or moves or options.revision is not None:
        raise InputError(
            f"A loaded model keeps its own dtype ({dtype}), device ({module.device}) and revision. "
            "Leave those options out, or give the model's name."
        )
    return module
