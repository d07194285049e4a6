"""The private parts of torch that we lean on. A test fails when one moves."""

from __future__ import annotations

import torch

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def hook_tables(module: torch.nn.Module) -> list[dict[int, object]]:
    return [getattr(module, name) for name in HOOK_TABLES]


def global_hook_tables() -> list[dict[int, object]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


def is_hooked(module: torch.nn.Module) -> bool:
    """By torch, or by accelerate."""
    return any(hook_tables(module)) or hasattr(module, "_hf_hook")


def is_sharded(module: torch.nn.Module) -> bool:
    """By tensor parallelism, whose weights are DTensors or are marked by transformers."""
    is_marked = any(getattr(each, "_hf_tp_plan", None) for each in module.modules())
    return is_marked or any(hasattr(weight, "placements") for weight in module.parameters())


def uncompiled(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module inside a ``torch.compile``, or None."""
    return getattr(module, "_orig_mod", None)


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_x86 and is_on and hasattr(torch.ops.mkldnn, "_linear_pointwise"))


def prefers_mkl() -> bool:
    """oneDNN is quicker only with AMD's AVX-512. An older torch does not say whose it is."""
    can_say = hasattr(torch.cpu, "get_capabilities")
    is_intel = can_say and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_intel or torch.backends.cpu.get_cpu_capability() != "AVX512"


def onednn_product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
