"""A loaded model with its adapters switched off: a second model, on the first one's weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..engine.nnsight_internals import module_of
from ..engine.protocols import Reply, Request
from ..errors import InputError
from ..models import adapters, loading
from ..models.identity import warn_of_other_model
from .base import Backend
from .local import LocalBackend


class UnadaptedBackend(LocalBackend):
    """They are off only while it runs the model, so each of the two can lend to the other."""

    counts_adapters = False

    def __init__(self, adapted: Backend) -> None:
        if adapted.is_remote or not adapters.adapter_layers(module_of(adapted.model)):
            raise InputError(
                f"{adapted.title()} has no adapter on this machine. Make the frame from a "
                "PeftModel, or from a model to which one was added."
            )
        adapters.require_separable(module_of(adapted.model))
        tokenizer = adapted.vocabulary.tokenizer
        options = replace(
            adapted.options, tokenizer=tokenizer, revision=None, dtype=None, device=None
        )
        super().__init__(adapted.model, options, adapted.reporter)
        self.name, self.revision = adapted.name, adapted.revision

    def model_name(self) -> str:
        return f"{super().model_name()} without its adapter"

    def title(self) -> str:
        return self.model_name()

    def execute(self, request: Request, title: str = "") -> Reply[Any]:
        with adapters.switched_off(self._watch.module):
            return super().execute(request, title)

    def _look(self) -> None:
        if not self._has_looked:
            with adapters.switched_off(self._watch.module):
                super()._look()


def add_adapter(backend: Backend, path: str) -> None:
    """To a model on this machine, from a folder or the Hub."""
    with backend.turn():
        adapted, trained_on = adapters.load_adapter(module_of(backend.model), path)
    loading.unwrapped(adapted)  # it refuses one that acts outside the layers
    warn_of_other_model(trained_on, backend.name, "This adapter is")
