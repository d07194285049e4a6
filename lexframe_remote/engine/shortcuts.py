"""Quicker forms of the same products, for float32 weights that this process holds on a CPU.

Every function returns None where it does not apply, and the module is then called as usual.
The check at first use covers these too.
"""

from __future__ import annotations

from typing import Any

import torch

from .rows import spans

# Sizes at which a product's operands stay in the processor's cache.
ROWS_IN_CACHE = 1536
OUTPUTS_IN_CACHE = 2048
# With fewer rows than this, BLAS is quicker with the weight on the left.
FEW_ROWS = 256
# Rows that lie a multiple of 4 kB apart compete for the same lines of the cache.
ROW_PADDING = 16


def linear(envoy: Any) -> Any:
    weight = _held_weight(envoy._module)
    if weight is None:
        return None

    def product(x: torch.Tensor) -> torch.Tensor:
        flat = x.reshape(-1, x.shape[-1])
        out = (weight @ flat.T).T.contiguous() if len(flat) < FEW_ROWS else flat @ weight.T
        return out.view(*x.shape[:-1], -1)

    return product


def gated_mlp(envoy: Any, settings: dict[str, Any]) -> Any:
    module = envoy._module
    is_usual = type(module).__module__.startswith("transformers.") and not settings["experts"]
    if not is_usual or settings["activation"] != "silu" or any(map(_is_hooked, module.modules())):
        return None
    weights: list[Any] = [_held_weight(getattr(module, name)) for name in settings["parts"]]
    if len(weights) != 3 or any(weight is None for weight in weights):
        return None
    gate, up, down = weights

    def mlp(x: torch.Tensor) -> torch.Tensor:
        flat = x.reshape(-1, x.shape[-1])
        out = torch.empty_like(flat)
        for at in spans(len(flat), ROWS_IN_CACHE):
            hidden = torch.nn.functional.silu(gate @ flat[at].T, inplace=True)
            hidden *= up @ flat[at].T
            if len(flat) < FEW_ROWS:
                out[at] = (down @ hidden).T
            else:
                torch.mm(hidden.T, down.T, out=out[at])
        return out.view(x.shape)

    return mlp


def head(envoy: Any, x: torch.Tensor, buffers: dict[str, torch.Tensor] | None) -> Any:
    """With ``buffers``, each result overwrites the last, which spares the system a fresh array."""
    weight = None if x.requires_grad else _held_weight(envoy._module)
    if weight is None:
        return None
    flat, buffers = x.reshape(-1, x.shape[-1]), {} if buffers is None else buffers
    if len(buffers.get("logits", ())) < len(flat):
        buffers.pop("logits", None)
        buffers["logits"] = flat.new_empty(len(flat), len(weight) + ROW_PADDING)
    out = buffers["logits"][: len(flat), : len(weight)]
    for at in spans(len(weight), OUTPUTS_IN_CACHE):
        if len(flat) < FEW_ROWS:
            out[:, at] = (weight[at] @ flat.T).T
        else:
            torch.mm(flat, weight[at].T, out=out[:, at])
    return out.view(*x.shape[:-1], -1)


def _held_weight(module: Any) -> torch.Tensor | None:
    if type(module) is not torch.nn.Linear or module.bias is not None or _is_hooked(module):
        return None
    weight = module.weight
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    return weight.detach() if is_plain and weight.device.type == "cpu" else None


def _is_hooked(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_hf_hook"))
