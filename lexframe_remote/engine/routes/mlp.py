"""A known family's MLP, cut at its neurons."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..compare import MISMATCH

if TYPE_CHECKING:
    from ..types import Envoy, Function, OpenedSettings

    # From a linear module and its number of inputs, the function that stands for it.
    AsFunction = Callable[[Envoy, int], Function]

TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
PLAIN_ACTIVATIONS = ("silu", "gelu", "relu")


def mlp_halves(
    envoy: Envoy, settings: OpenedSettings, as_function: AsFunction
) -> tuple[Function, Function]:
    """From its input to its neurons, and from those to its output."""
    activation = _activation(settings["mlp"]["activation"])
    *first, last = (envoy.get(path) for path in settings["mlp"]["parts"])
    ups = [as_function(part, settings["width"]) for part in first]
    down = as_function(last, settings["mlp"]["width"])
    if len(ups) == 1:
        return lambda x: activation(ups[0](x)), down
    return lambda x: activation(ups[0](x)) * ups[1](x), down


def _activation(name: str) -> Function:
    if name in TANH_GELUS:
        return lambda x: torch.nn.functional.gelu(x, approximate="tanh")
    if name in PLAIN_ACTIVATIONS:
        return getattr(torch.nn.functional, name)
    raise RuntimeError(f"{MISMATCH} it has no copy of the activation {name}")
