"""Which model a calibration or a lens belongs to."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Final

from ..context import warn
from ..errors import InputError
from ..support.storage import digest

if TYPE_CHECKING:
    import torch
    from transformers import PretrainedConfig, PreTrainedModel

    from ..engine.types import OpenedSettings

# Stored files hold a digest of these fields, so the list can never change.
IDENTIFYING_FIELDS: Final = (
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
INCIDENTAL_SETTINGS = re.compile(
    r"^_|^output_|_token_ids?$|drop|cache|dtype|version|architectures|initializer|label|return_dict"
    r"|auto_map|quantization|loss|^is_|^tie_"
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


def warn_of_other_model(named: str | None, ours: str, these_are: str) -> None:
    """For a file of another package, which knows its model by a name alone."""

    def short(name: str) -> str:
        """TransformerLens drops the owner, and calls GPT-2 gpt2-small."""
        return (
            name.rstrip("/").rpartition("/")[2].lower().removeprefix("meta-").removesuffix("-small")
        )

    if named and ours and short(named) != short(ours):
        warn(
            f"{these_are} of the model {named}, and this one is {ours}. Check that both are meant."
        )


def digest_of_family(architecture: OpenedSettings) -> str:
    rotary = {
        kind: {
            name: value if isinstance(value, str) else float(value)
            for name in IDENTIFYING_ROTARY_FIELDS
            if (value := settings.get(name)) is not None
        }
        for kind, settings in architecture["rotary_settings"].items()
    }
    layers = [[each["window"], each["scale"], each["rotary"]] for each in architecture["layers"]]
    mlp = [architecture["mlp"][name] for name in ("experts", "activation", "width")]
    return digest([[architecture[name] for name in IDENTIFYING_FIELDS], rotary, layers, mlp])


def digest_of_settings(config: PretrainedConfig, mixers: list[str | None]) -> str:
    """Of what differs from the defaults, so that a setting new to transformers changes nothing."""
    settings, defaults = config.to_dict(), {}
    with suppress(Exception):  # some configurations cannot be made without arguments
        defaults = type(config)().to_dict()
    telling = {
        name: value
        for name, value in settings.items()
        if value != defaults.get(name) and not INCIDENTAL_SETTINGS.search(name)
    }
    return digest([config.model_type, mixers, json.loads(json.dumps(telling, default=str))])


def weight_hashes(
    module: PreTrainedModel, left_out: Iterable[torch.Tensor] = ()
) -> list[tuple[str, bool]]:
    """Each weight's hash, and whether it is a parameter in memory.

    Exact sums over each row's bits in bfloat16: the same on any device, and in float32. They come
    in the order of the names, which varies less between versions than that of the modules.
    """
    import torch

    hashes, skipped = [], set(map(id, left_out))
    parameters = dict(module.named_parameters(remove_duplicate=False))
    # Quantised layers keep their weights, or their scales, outside the parameters.
    others = [
        (name, tensor)
        for name, value in sorted(module.state_dict().items(), key=lambda pair: pair[0])
        for tensor in (value if isinstance(value, tuple) else [value])
        if name not in parameters and isinstance(tensor, torch.Tensor) and tensor.numel()
    ]
    for name, parameter in _named_parameters(module) + others:
        if id(parameter) in skipped:
            continue
        tensor = _offloaded(module, name) if parameter.is_meta else parameter.detach()
        if tensor is None:
            continue
        if tensor.is_quantized or type(tensor) is not torch.Tensor:
            tensor = tensor.dequantize()
        rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1)
        content = hashlib.sha256()
        for chunk in rows.split(max(1, NUMBERS_PER_CHUNK // rows.shape[1])):
            bits = chunk.to(torch.bfloat16).view(torch.int16)
            content.update(bits.sum(1, dtype=torch.int32).cpu().numpy().tobytes())
        hashes.append((content.hexdigest(), name in parameters and not parameter.is_meta))
    return hashes


def first_broken_weight(module: PreTrainedModel) -> str | None:
    for name, parameter in _named_parameters(module):
        if not parameter.is_meta and not parameter.detach().float().isfinite().all():
            return name
    return None


def _named_parameters(module: PreTrainedModel) -> list[tuple[str, torch.Tensor]]:
    return sorted(module.named_parameters(), key=lambda pair: pair[0])


def _offloaded(module: PreTrainedModel, name: str) -> Any:
    from accelerate.utils import align_module_device

    path, _, attribute = name.rpartition(".")
    owner = module.get_submodule(path)
    with align_module_device(owner, "cpu"):
        tensor = getattr(owner, attribute).detach()
    return None if tensor.is_meta else tensor
