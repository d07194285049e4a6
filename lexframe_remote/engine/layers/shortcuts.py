"""Quicker forms of the same modules, for float32 weights that this process holds on a CPU.

A module's quicker form is None where it does not apply, and the module is then called as usual.
The check at first use covers these too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..nnsight_internals import module_of
from ..rows import spans
from ..torch_internals import has_onednn, is_hooked, onednn_product

if TYPE_CHECKING:
    from ..types import MlpSettings

# Sizes at which a product's operands stay in the processor's cache.
ROWS_IN_CACHE = 1536
OUTPUTS_IN_CACHE = 2048
# With fewer rows than this, BLAS is quicker with the weight on the left.
FEW_ROWS = 256
# Rows that lie a multiple of 4 kB apart compete for the same lines of the cache.
ROW_PADDING = 16
# oneDNN compiles for each new size and keeps half a megabyte of it, so it sees only multiples.
ROW_STEP = 32


def times_transposed(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """``x @ weight.T``, by oneDNN on x86. MKL runs at half its rate for some numbers of rows."""
    if len(x) < ROW_STEP or not has_onednn():
        return x @ weight.T
    return onednn_product(_padded(x), weight.contiguous())[: len(x)]


def quicker_part(role: str, envoy: Any, mlp: MlpSettings) -> Any:
    if role == "mlp":
        return gated_mlp(envoy, mlp)
    return rms_norm(envoy) if role.endswith("norm") else linear(envoy)


def rms_norm(envoy: Any) -> Any:
    """One new array for the module's three. Gemma's differs, and has no ``variance_epsilon``."""
    module = module_of(envoy)
    is_usual = _is_from_transformers(module) and type(module).__name__.endswith("RMSNorm")
    epsilon = getattr(module, "variance_epsilon", None)
    gain = _plain_weight(module) if is_usual and epsilon is not None else None
    if gain is None:
        return None

    def norm(x: torch.Tensor) -> torch.Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        return (x * (mean_square + epsilon).rsqrt()).mul_(gain)

    return norm


def linear(envoy: Any) -> Any:
    weight = _held_weight(module_of(envoy))
    if weight is None:
        return None

    def product(x: torch.Tensor) -> torch.Tensor:
        flat = x.reshape(-1, x.shape[-1])
        out = (weight @ flat.T).T.contiguous() if len(flat) < FEW_ROWS else flat @ weight.T
        return out.view(*x.shape[:-1], -1)

    return product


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
        if len(flat) < FEW_ROWS:
            hidden = torch.nn.functional.silu(gate @ flat.T, inplace=True).mul_(up @ flat.T)
            return (down @ hidden).T.contiguous().view(x.shape)
        out = torch.empty_like(flat)
        for at in spans(len(flat), ROWS_IN_CACHE):
            rows = _padded(flat[at])
            hidden = torch.nn.functional.silu(times_transposed(rows, gate), inplace=True)
            hidden *= times_transposed(rows, up)
            out[at] = times_transposed(hidden, down)[: at.stop - at.start]
        return out.view(x.shape)

    return mlp


def head(envoy: Any, x: torch.Tensor, buffers: dict[str, torch.Tensor] | None) -> Any:
    """With ``buffers``, each result overwrites the last, which spares the system a fresh array."""
    weight = None if x.requires_grad else _held_weight(module_of(envoy))
    if weight is None:
        return None
    flat, buffers = x.reshape(-1, x.shape[-1]), {} if buffers is None else buffers
    if len(buffers.get("logits", ())) < len(flat):
        buffers.pop("logits", None)
        buffers["logits"] = flat.new_empty(len(flat), len(weight) + ROW_PADDING)
    out = buffers["logits"][: len(flat), : len(weight)]
    rows = _padded(flat)
    for at in spans(len(weight), OUTPUTS_IN_CACHE):
        out[:, at] = times_transposed(rows, weight[at])[: len(flat)]
    return out.view(*x.shape[:-1], -1)


def _padded(x: torch.Tensor) -> torch.Tensor:
    """Rows that enter several products are padded beforehand, so that they are copied once."""
    missing = -len(x) % ROW_STEP if len(x) > ROW_STEP else 0
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x.contiguous()


def _held_weight(module: Any) -> torch.Tensor | None:
    is_bare_product = type(module) is torch.nn.Linear and module.bias is None
    return _plain_weight(module) if is_bare_product else None


def _plain_weight(module: Any) -> torch.Tensor | None:
    weight = module.weight
    is_plain = type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    is_usable = is_plain and weight.device.type == "cpu" and not is_hooked(module)
    return weight.detach() if is_usable else None


def _is_from_transformers(module: Any) -> bool:
    return type(module).__module__.startswith("transformers.")
