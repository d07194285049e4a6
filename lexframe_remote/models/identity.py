"""Which model a calibration or a lens belongs to."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, warn
from ..support.storage import digest

# Stored files hold a digest of these fields, so the list can never change.
IDENTIFYING_FIELDS = (
    "family",
    "width",
    "depth",
    "heads",
    "key_heads",
    "head_width",
    "vocabulary",
    "parallel",
    "epsilon",
    "score_cap",
    "rotary_pairs",
)
IDENTIFYING_ROTARY_FIELDS = (
    "rope_type",
    "rope_theta",
    "factor",
    "partial_rotary_factor",
    "original_max_position_embeddings",
    "attention_factor",
    "beta_fast",
    "beta_slow",
    "low_freq_factor",
    "high_freq_factor",
    "mscale",
    "mscale_all_dim",
    "truncate",
)
NUMBERS_PER_CHUNK = 1 << 22


@dataclass(frozen=True)
class Identity:
    """``weights`` digests the loaded tensors. ``files`` names the files that they came from."""

    name: str
    revision: str | None
    configuration: str
    weights: str | None
    files: str | None

    def key(self) -> str:
        return digest([self.configuration, self.weights or self.files or self.name])

    def require_same(self, other: Identity, what: str) -> None:
        """Refuse something that was made for ``other``, or warn where that cannot be told."""
        if self.configuration != other.configuration:
            difference = "another configuration"
        elif self.weights and other.weights:
            difference = "other weights, adapters or hooks" if self.weights != other.weights else ""
        elif self.files and other.files:
            difference = "another revision or other weights" if self.files != other.files else ""
        elif self.revision and other.revision and self.revision != other.revision:
            difference = "another revision"
        elif self.name and other.name and self.name != other.name:
            difference = "another name"
        else:
            difference = ""
            warn(f"The {what} fits this model's configuration, but its weights cannot be compared.")
        if difference:
            raise InputError(
                f"The {what} was made for {other.name or 'a model in memory'}, with {difference}. "
                f"Make one for {self.name or 'this model'}."
            )


def configuration_digest(architecture: dict[str, Any]) -> str:
    rotary = {
        kind: {
            name: value if isinstance(value, str) else float(value)
            for name in IDENTIFYING_ROTARY_FIELDS
            if (value := settings.get(name)) is not None
        }
        for kind, settings in architecture["rotary_settings"].items()
    }
    layers = [[own["window"], own["scale"], own["rotary"]] for own in architecture["layers"]]
    mlp = [architecture["mlp"][name] for name in ("experts", "activation", "width")]
    return digest([[architecture[name] for name in IDENTIFYING_FIELDS], rotary, layers, mlp])


def weight_hashes(module: Any) -> list[tuple[str, bool]]:
    """Each parameter's hash, and whether it is in memory and not offloaded.

    Exact sums over each row's bits in bfloat16: the same on any device, and in float32. They come
    in the order of the names, which varies less between versions than that of the modules.
    """
    import torch

    hashes = []
    for name, parameter in _named_parameters(module):
        tensor = _offloaded(module, name) if parameter.is_meta else parameter.detach()
        if tensor is None:
            continue
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
        content = hashlib.sha256()
        for chunk in rows.split(max(1, NUMBERS_PER_CHUNK // rows.shape[1])):
            bits = chunk.to(torch.bfloat16).view(torch.int16)
            content.update(bits.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
        hashes.append((content.hexdigest(), not parameter.is_meta))
    return hashes


def first_broken_weight(module: Any) -> str | None:
    for name, parameter in _named_parameters(module):
        if not parameter.is_meta and not parameter.detach().float().isfinite().all():
            return name
    return None


def _named_parameters(module: Any) -> list[tuple[str, Any]]:
    return sorted(module.named_parameters(), key=lambda pair: pair[0])


def _offloaded(module: Any, name: str) -> Any:
    from accelerate.utils import align_module_device

    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    with align_module_device(owner, "cpu"):
        tensor = getattr(owner, attribute).detach()
    return None if tensor.is_meta else tensor
