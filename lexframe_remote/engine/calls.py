"""A module's arguments and results, in whatever form it takes and gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .nnsight_internals import is_wrapped, module_of
from .torch_internals import is_hooked

if TYPE_CHECKING:
    from .types import Arguments, Envoy, Function

    # A layer or a mixer gives its state bare, or first in a tuple.
    Output = torch.Tensor | Sequence[Any]


def call(module: Envoy | Function, x: torch.Tensor) -> torch.Tensor:
    """Call a module on ``x`` alone."""
    return module(compact(x) if is_wrapped(module) else x).to(x.device, x.dtype)


def is_readable(envoy: Envoy) -> bool:
    """Whether the module is a bare product with a weight that this process holds."""
    module = module_of(envoy)
    is_product = type(module).__name__ == "Conv1D" or type(module) is torch.nn.Linear
    if not is_product or is_hooked(module):
        return False
    return type(module.weight) is torch.nn.Parameter and not module.weight.is_meta


def is_from_transformers(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def compact(x: torch.Tensor) -> torch.Tensor:
    """A view would cross the sandbox with its whole storage."""
    is_view = not x.requires_grad and x.untyped_storage().nbytes() > x.numel() * x.element_size()
    return x.clone() if is_view else x


def first(output: Output) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]


def with_first(output: Output, tensor: torch.Tensor) -> Output:
    return tensor if isinstance(output, torch.Tensor) else (tensor, *output[1:])


def length_of(output: Output) -> int:
    return 0 if isinstance(output, torch.Tensor) else len(output)


def shaped(tensor: torch.Tensor, length: int) -> Output:
    """An output of the ``length_of`` a module's own."""
    return (tensor, *[None] * (length - 1)) if length else tensor


def as_table(inputs: tuple[tuple[object, ...], dict[str, object]]) -> Arguments:
    table: Arguments = dict(enumerate(inputs[0]))
    table.update(inputs[1].items())
    return table


def from_table(table: Arguments) -> tuple[tuple[object, ...], dict[str, object]]:
    named = {key: value for key, value in table.items() if isinstance(key, str)}
    return tuple(table[index] for index in range(len(table) - len(named))), named


def state_key(table: Arguments) -> int | str:
    """Which argument is the stream's."""
    return "hidden_states" if "hidden_states" in table else next(iter(table))


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def map_tensors(value: object, change: Function) -> object:
    if type(value) is list or type(value) is tuple:
        return type(value)(map_tensors(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value
