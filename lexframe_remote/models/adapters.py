"""PEFT's adapters, which sit in a model's own layers. Only loading one needs that package."""

from __future__ import annotations

import math
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..errors import InputError, first_line, import_extra

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel


def adapter_layers(module: PreTrainedModel) -> dict[str, Any]:
    named = module.named_modules()
    return {name: layer for name, layer in named if hasattr(layer, "adapter_layer_names")}


def active_adapters(module: PreTrainedModel) -> list[str]:
    layers = (each for each in adapter_layers(module).values() if not each.disable_adapters)
    return sorted({name for layer in layers for name in layer.active_adapters})


def adapter_weights(module: PreTrainedModel) -> list[torch.Tensor]:
    layers = adapter_layers(module).values()
    parts = (getattr(layer, name, None) for layer in layers for name in layer.adapter_layer_names)
    return [weight for part in parts if part is not None for weight in part.parameters()]


def unusual_adapters(module: PreTrainedModel) -> list[Any]:
    """The layers whose adapters are not all on at their own scale. Usually none."""
    found = []
    for name, layer in adapter_layers(module).items():
        scales = getattr(layer, "scaling", None)
        present = {key for each in layer.adapter_layer_names for key in getattr(layer, each, ())}
        active = set() if layer.disable_adapters else present & set(layer.active_adapters)
        rescaled = {
            key: scale
            for key, scale in (scales.items() if isinstance(scales, dict) else ())
            if hasattr(layer, "lora_alpha")
            and scale
            not in [layer.lora_alpha[key] / r for r in (layer.r[key], math.sqrt(layer.r[key]))]
        }
        if active != present or rescaled:
            found.append([name, sorted(active), rescaled])
    return found


def require_separable(module: PreTrainedModel) -> None:
    """Refuse where switching the adapters off would not give the model that they were added to."""
    if any(getattr(layer, "merged", False) for layer in adapter_layers(module).values()):
        raise InputError(
            "The adapter is merged into the model's weights. Call unmerge_adapter() first."
        )
    for name, config in getattr(module, "peft_config", {}).items():
        start = str(getattr(config, "init_lora_weights", ""))
        if getattr(config, "bias", "none") != "none" or re.match("pissa|olora|corda|loftq", start):
            raise InputError(
                f"The adapter {name!r} also changes the model's own weights or biases, so that "
                "model cannot be had by switching it off. Load it as a second LexFrame."
            )


@contextmanager
def switched_off(module: PreTrainedModel) -> Iterator[None]:
    """PEFT's switch also sets which weights are trained, so that is put back too."""
    require_separable(module)
    layers = [each for each in adapter_layers(module).values() if not each.disable_adapters]
    trained = [(weight, weight.requires_grad) for each in layers for weight in each.parameters()]
    try:
        for layer in layers:
            layer.enable_adapters(False)
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
        for weight, is_trained in trained:
            weight.requires_grad_(is_trained)


def load_adapter(module: PreTrainedModel, path: str) -> tuple[Any, str | None]:
    """Add one from a folder or the Hub. Gives the ``PeftModel``, and what it was trained on."""
    peft = import_extra("peft", "adapters")
    path = os.path.expanduser(path)
    name = re.sub(r"[^\w-]", "_", os.path.basename(os.path.abspath(path)))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            adapted = peft.PeftModel.from_pretrained(module, path, adapter_name=name)
            return adapted, adapted.active_peft_config.base_model_name_or_path
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)[:200]}"
        raise InputError(
            f"Cannot load the adapter {path} ({cause}). Give a folder or a Hub id with the "
            "adapter_config.json and the weights that PEFT saved for this model."
        ) from None
