"""Affine maps of a state: typical attention, and the fitted lenses.

A map is a dict. It has a "bias", and either a "matrix", or the two int8 factors "down" and
"up" with a "scale" for each component, or neither (a constant). Typical attention may also
have "head_shares", which the layer applies: see ``regression``.
"""

from __future__ import annotations

import torch

from .cpu import linear

INT8_LIMIT = 127


def place(affine: dict[str, torch.Tensor], device: torch.device) -> None:
    """Move a map in place, so that a local model's next call finds it on the device."""
    for name, tensor in affine.items():
        affine[name] = tensor.to(device)


def apply_map(affine: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The map of [..., d], in float32: the bias cancels coordinates that can be huge."""
    place(affine, x.device)
    x, bias = x.float(), affine["bias"].float()
    if "matrix" in affine:
        return linear(x, affine["matrix"].float(), bias)
    if "down" in affine:
        components = linear(x, affine["down"].float()) * affine["scale"]
        return components @ affine["up"].float() + bias
    return bias.expand_as(x).clone()


def quantise(components: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[r, d] -> int8 [r, d] and the scale of each component."""
    scale = components.abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny) / INT8_LIMIT
    return (components / scale[:, None]).round().to(torch.int8).contiguous(), scale
