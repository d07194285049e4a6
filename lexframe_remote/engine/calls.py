"""A module's arguments and results, in whatever form it takes and gives them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .nnsight_internals import is_wrapped


def call(module: Any, x: torch.Tensor) -> torch.Tensor:
    """Call a module on ``x`` alone."""
    return module(compact(x) if is_wrapped(module) else x).to(x.device, x.dtype)


def compact(x: torch.Tensor) -> torch.Tensor:
    """A view would cross the sandbox with its whole storage."""
    is_view = not x.requires_grad and x.untyped_storage().nbytes() > x.numel() * x.element_size()
    return x.clone() if is_view else x


def first(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def with_first(output: Any, tensor: torch.Tensor) -> Any:
    return tensor if isinstance(output, torch.Tensor) else (tensor, *output[1:])


def length_of(output: Any) -> int:
    return 0 if isinstance(output, torch.Tensor) else len(output)


def shaped(tensor: torch.Tensor, length: int) -> Any:
    """An output of the ``length_of`` a module's own."""
    return (tensor, *[None] * (length - 1)) if length else tensor


def as_table(inputs: Any) -> dict[Any, Any]:
    """Positional arguments by their index, and the others by name."""
    return dict(enumerate(inputs[0])) | inputs[1]


def from_table(table: dict[Any, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    named = {key: value for key, value in table.items() if isinstance(key, str)}
    return tuple(table[index] for index in range(len(table) - len(named))), named


def state_key(table: dict[Any, Any]) -> Any:
    """Which argument is the stream's."""
    return "hidden_states" if "hidden_states" in table else next(iter(table))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
