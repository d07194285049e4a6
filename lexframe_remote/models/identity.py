"""Which model a calibration or a lens belongs to."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from ..errors import InputError, warn
from ..storage import digest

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
SAMPLES_PER_TENSOR = 16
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
            difference = "other weights" if self.weights != other.weights else ""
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


def weights_digest(module: Any) -> str:
    """Exact sums over each row's bits in bfloat16: the same on any device, and in float32."""
    import torch

    tensors = []
    for parameter in _held_parameters(module):
        rows = parameter.reshape(-1, parameter.shape[-1] if parameter.dim() > 1 else 1)
        own = hashlib.sha256()
        for chunk in rows.split(max(1, NUMBERS_PER_CHUNK // rows.shape[1])):
            bits = chunk.to(torch.bfloat16).view(torch.int16)
            own.update(bits.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
        tensors.append(own.hexdigest())
    return digest(tensors)


def weights_stamp(module: Any) -> list[Any]:
    """Cheap to take, and changes when weights are trained, replaced or rescaled."""
    stamp = []
    for parameter in _held_parameters(module):
        sample = parameter.reshape(-1)[:: max(1, parameter.numel() // SAMPLES_PER_TENSOR)]
        version = 0 if parameter.is_inference() else parameter._version
        stamp.append((version, sample.tolist()))
    return stamp


def _held_parameters(module: Any) -> list[Any]:
    """In the order of their names, which varies less between versions than that of the modules."""
    named = sorted(module.named_parameters())
    return [parameter.detach() for _, parameter in named if not parameter.is_meta]
