"""The private parts of nnsight's model wrappers that we lean on. A test fails when one moves."""

from __future__ import annotations

from typing import Any


def is_wrapped(model: object) -> bool:
    return hasattr(model, "_module")


def module_of(model: Any) -> Any:
    """The torch module inside a wrapper, or the module itself."""
    return getattr(model, "_module", model)


def stored_edits(model: Any) -> int:
    """How many interventions ``model.edit`` has made part of every pass."""
    return len(model._edits)
