"""A model on this machine."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from .. import execution
from ..engine.check import MISMATCH
from ..errors import InputError, LexFrameError
from ..models import hub, loading
from ..models.families import describe
from ..models.identity import Identity, weights_digest, weights_stamp
from ..progress import Reporter
from ..remote.faults import mismatch_message
from .base import Options, Programs, Subject


class LocalSubject(Subject):
    def __init__(self, model: Any, options: Options, reporter: Reporter) -> None:
        self._given: Any = None
        self._stamp: Any = None
        self._digest = ""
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
        module = _causal_model(model, options)
        self._given = model
        if options.tokenizer is None:
            options = replace(options, tokenizer=getattr(model, "tokenizer", None))
        super().__init__(None, module.config, options, reporter)

    @cached_property
    def model(self) -> Any:
        model = self._given
        if self.source:
            model = loading.load(self.source, self._placement, self.reporter)
        if not hasattr(model, "_module"):
            model = loading.wrap(model, self.vocabulary.copy_of_tokenizer())
        elif not getattr(model, "dispatched", True):
            model.dispatch()
        if self.source:
            self._stamp_when_loaded = weights_stamp(model._module)
        if hasattr(model._module, "embed_out"):  # GPT-NeoX in earlier versions of transformers
            self.architecture["paths"]["head"] = "embed_out"
        return model

    @property
    def dtype(self) -> str:
        return str(self.model._module.dtype).removeprefix("torch.")

    def is_on_own_cpu(self) -> bool:
        return bool(self.model._module.device.type == "cpu")

    def identity(self) -> Identity:
        """Follows the weights if they change, after which they are no longer the files'."""
        stamp = weights_stamp(self.model._module)
        if stamp != self._stamp:
            self._stamp, self._digest = stamp, weights_digest(self.model._module)
        identity = replace(super().identity(), weights=self._digest)
        is_as_loaded = self.source and stamp == self._stamp_when_loaded
        return identity if is_as_loaded else replace(identity, files=None)

    def run(self, programs: Programs, maps: dict[str, Any]) -> dict[str, Any]:
        try:
            reply = execution.run_here(self.model, self.request(programs, maps))
        except torch.OutOfMemoryError:
            raise LexFrameError(
                "The device ran out of memory. Lower --memory-budget (memory_budget=), "
                "or use --remote."
            ) from None
        except RuntimeError as error:
            if MISMATCH not in str(error):
                raise
            raise LexFrameError(mismatch_message(str(error))) from None
        self.note_checked(reply)
        return reply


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
