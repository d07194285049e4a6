"""Every shortcut for a CPU. Each gives what the plain call beside it gives, up to rounding.

On AMD's processors with AVX-512, oneDNN runs at up to twice the rate of MKL, torch's default. On
others, MKL is the quicker by a tenth or more. A module's quicker form is None where it does not
apply, and the module is then called as usual. The check at first use covers these too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from .calls import is_from_transformers
from .nnsight_internals import module_of
from .rows import spans
from .torch_internals import has_onednn, is_hooked, onednn_product, prefers_mkl

if TYPE_CHECKING:
    from .types import Envoy, Function, MlpSettings

# With fewer rows than this, a product is quicker with the weight on the left.
FEW_ROWS = 64
# The same for MKL, which has a better way of its own for the fewest.
FEW_MKL_ROWS = range(12, 49)
# oneDNN compiles for each new size and keeps half a megabyte of it, so it sees only multiples.
ROW_STEP, SMALL_ROW_STEP = 32, 8
# A smaller weight saves less than the call costs.
LEAST_WEIGHTS = 2**16
# Sizes at which a product's operands stay in the processor's cache.
ROWS_IN_CACHE = 1536
OUTPUTS_IN_CACHE = 2048
# Rows that lie a multiple of 4 kB apart compete for the same lines of the cache.
ROW_PADDING = 16
DTYPES = (torch.float32, torch.bfloat16)
NUMBERS_IN_CACHE = 800_000
BLOCK = 128


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """As ``torch.nn.functional.linear``, up to rounding."""
    if not _is_plain_product(input, weight, bias):
        return torch.nn.functional.linear(input, weight, bias)
    flat = input.reshape(-1, input.shape[-1])
    if prefers_mkl():
        out = (weight @ flat.T).T.contiguous() if len(flat) in FEW_MKL_ROWS else flat @ weight.T
    elif len(flat) < FEW_ROWS:
        out = onednn_product(weight, padded(flat)).T[: len(flat)].contiguous()
    else:
        out = onednn_product(padded(flat), weight)[: len(flat)]
    return (out if bias is None else out.add_(bias)).view(*input.shape[:-1], -1)


def padded(x: torch.Tensor) -> torch.Tensor:
    """Rows that enter several products are padded beforehand, so that they are copied once."""
    step = ROW_STEP if len(x) > ROW_STEP else SMALL_ROW_STEP if len(x) > 1 else 1
    missing = 0 if prefers_mkl() else -len(x) % step
    return torch.nn.functional.pad(x, (0, 0, 0, missing)) if missing else x.contiguous()


def _is_plain_product(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """oneDNN's product knows no derivative of either kind, and no autocast."""
    if (
        weight.numel() < LEAST_WEIGHTS
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
    ):
        return False
    are_plain = all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.dtype == torch.float32
        and each.is_cpu
        and each.layout == torch.strided
        and torch.autograd.forward_ad.unpack_dual(each).tangent is None
        for each in ((x, weight) if bias is None else (x, weight, bias))
    )
    is_matrix = are_plain and weight.dim() == 2 and weight.is_contiguous()
    return is_matrix and x.numel() > 0 and has_onednn()


def rms_norm(x: torch.Tensor, gain: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    """As torch's own, which on a CPU makes three new arrays for this one."""
    wide = x.float()
    mean_square = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1]
    scale = (mean_square + epsilon).rsqrt()
    scaled = wide * scale if wide is x or x.requires_grad else wide.mul_(scale)
    return (scaled if gain is None else scaled.mul_(gain)).to(x.dtype)


def projection(envoy: Envoy) -> Function | None:
    module = module_of(envoy)
    if type(module) is not torch.nn.Linear or (weight := _plain_weight(module)) is None:
        return None
    return lambda x: linear(x, weight, module.bias)


def gated_mlp(envoy: Envoy, settings: MlpSettings) -> Function | None:
    module = module_of(envoy)
    is_usual = is_from_transformers(module) and not settings["experts"]
    if not is_usual or settings["activation"] != "silu" or any(map(is_hooked, module.modules())):
        return None
    held = [_held_weight(getattr(module, name)) for name in settings["parts"]]
    weights = [weight for weight in held if weight is not None]
    if len(weights) != 3:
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


def head(
    envoy: Envoy, x: torch.Tensor, buffers: dict[str, torch.Tensor] | None
) -> torch.Tensor | None:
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
        out[:, at] = linear(rows, weight[at].to(rows.dtype))[: len(flat)]
    return out.view(*x.shape[:-1], -1)


def _held_weight(module: torch.nn.Module) -> torch.Tensor | None:
    is_bare_product = type(module) is torch.nn.Linear and module.bias is None
    return _plain_weight(module) if is_bare_product else None


def _plain_weight(module: torch.nn.Module) -> torch.Tensor | None:
    weight = module.weight
    if type(weight) is not torch.nn.Parameter or weight.dtype not in DTYPES:
        return None
    return weight.detach() if weight.device.type == "cpu" and not is_hooked(module) else None


def gains_from_our_product(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and not prefers_mkl()


class QuickProducts(torch.overrides.TorchFunctionMode):
    """Gives the model's own layers our product, in this thread and without changing a module."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Any = None,
    ) -> object:
        chosen: Callable[..., object] = linear if func is torch.nn.functional.linear else func
        return chosen(*args, **(kwargs or {}))


class Paused:
    """A mode costs each operation some microseconds, which the engine's many small ones feel."""

    def __init__(self, mode: QuickProducts) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        self.mode.__exit__(None, None, None)

    def __exit__(self, *_: object) -> None:
        self.mode.__enter__()


def rows_in_cache(logits: torch.Tensor) -> int:
    """How many rows of logits to take at once, so that many passes over them stay in the cache."""
    return NUMBERS_IN_CACHE // logits.shape[-1] if logits.device.type == "cpu" else logits.numel()


def largest(values: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """``topk``, but quicker: the k largest lie in the k blocks with the largest maxima."""
    if values.shape[-1] % BLOCK or values.shape[-1] < 8 * k * BLOCK:
        return values.topk(k)
    blocks = values.unflatten(-1, (-1, BLOCK)).amax(-1).topk(k).indices
    candidates = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=values.device)).flatten(-2)
    top, among = values.gather(-1, candidates).topk(k)
    return top, candidates.gather(-1, among)
