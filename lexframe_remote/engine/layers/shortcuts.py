"""Quicker forms of the same modules, for weights that this process holds on a CPU.

A module's quicker form is None where it does not apply, and the module is then called as usual.
The check at first use covers these too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..nnsight_internals import module_of
from ..products import linear, padded
from ..rows import spans
from ..torch_internals import is_hooked

if TYPE_CHECKING:
    from ..types import MlpSettings

# Sizes at which a product's operands stay in the processor's cache.
ROWS_IN_CACHE = 1536
OUTPUTS_IN_CACHE = 2048
# Rows that lie a multiple of 4 kB apart compete for the same lines of the cache.
ROW_PADDING = 16
DTYPES = (torch.float32, torch.bfloat16)


def quicker_part(role: str, envoy: Any, mlp: MlpSettings) -> Any:
    if role == "mlp":
        return gated_mlp(envoy, mlp)
    return rms_norm(envoy) if role.endswith("norm") else projection(envoy)


def rms_norm(envoy: Any) -> Any:
    """One new array for the module's three. Gemma's differs, and has no ``variance_epsilon``."""
    module = module_of(envoy)
    is_usual = _is_from_transformers(module) and type(module).__name__.endswith("RMSNorm")
    epsilon = getattr(module, "variance_epsilon", None)
    gain = _plain_weight(module) if is_usual and epsilon is not None else None
    if gain is None:
        return None
    rounds_last = type(module).__name__.startswith("Olmo")

    def norm(x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
        scale = (mean_square + epsilon).rsqrt()
        scaled = wide * scale if wide is x or x.requires_grad else wide.mul_(scale)
        return scaled.mul_(gain).to(x.dtype) if rounds_last else scaled.to(x.dtype).mul_(gain)

    return norm


def projection(envoy: Any) -> Any:
    module = module_of(envoy)
    weight = _plain_weight(module) if type(module) is torch.nn.Linear else None
    return None if weight is None else lambda x: linear(x, weight, module.bias)


def gated_mlp(envoy: Any, settings: MlpSettings) -> Any:
    module = module_of(envoy)
    is_usual = _is_from_transformers(module) and not settings["experts"]
    if not is_usual or settings["activation"] != "silu" or any(map(is_hooked, module.modules())):
        return None
    weights: list[Any] = [_held_weight(getattr(module, name)) for name in settings["parts"]]
    if len(weights) != 3 or any(weight is None for weight in weights):
        return None
    gate, up, down = weights

    def mlp(x: torch.Tensor) -> torch.Tensor:
        flat = x.reshape(-1, x.shape[-1])
        pieces = []
        for at in spans(len(flat), ROWS_IN_CACHE):
            rows = padded(flat[at])
            hidden = torch.nn.functional.silu(linear(rows, gate), inplace=True)
            pieces.append(linear(hidden.mul_(linear(rows, up)), down)[: at.stop - at.start])
        return (torch.cat(pieces) if len(pieces) > 1 else pieces[0]).view(x.shape)

    return mlp


def head(envoy: Any, x: torch.Tensor, buffers: dict[str, torch.Tensor] | None) -> Any:
    """With ``buffers``, each result overwrites the last, which spares the system a fresh array."""
    weight = None if x.requires_grad else _held_weight(module_of(envoy))
    if weight is None:
        return None
    flat, buffers = x.reshape(-1, x.shape[-1]), {} if buffers is None else buffers
    if len(buffers.get("logits", ())) < len(flat):
        buffers.pop("logits", None)
        buffers["logits"] = flat.new_empty(
            len(flat), len(weight) + ROW_PADDING, dtype=torch.float32
        )
    out = buffers["logits"][: len(flat), : len(weight)]
    rows = padded(flat)
    for at in spans(len(weight), OUTPUTS_IN_CACHE):
        out[:, at] = linear(rows, weight[at])[: len(flat)]
    return out.view(*x.shape[:-1], -1)


def _held_weight(module: Any) -> torch.Tensor | None:
    is_bare_product = type(module) is torch.nn.Linear and module.bias is None
    return _plain_weight(module) if is_bare_product else None


def _plain_weight(module: Any) -> torch.Tensor | None:
    weight = module.weight
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype in DTYPES
    is_usable = is_plain and weight.device.type == "cpu" and not is_hooked(module)
    return weight.detach() if is_usable else None


def _is_from_transformers(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.")
