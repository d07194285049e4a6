"""Affine maps of a state: typical attention, and the fitted lenses.

A map is a dict. It has a "bias", and either a "matrix", or the two int8 factors "down" and
"up" with a "scale" for each component, or neither (a constant). Typical attention may also
have "head_shares", which the layer applies: see ``regression``. A matrix in half precision acts on
what its input differs by from a "centre".
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .cpu import linear
from .products import float32_product

if TYPE_CHECKING:
    from .types import Affine

INT8_LIMIT = 127


def place(affine: dict[str, torch.Tensor], device: torch.device) -> None:
    """Move a map in place, so that a local model's next call finds it on the device."""
    for name, tensor in affine.items():
        affine[name] = tensor.to(device)


def apply_map(affine: dict[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The map of [..., d]. Without a centre it is in float32, as its bias cancels huge numbers."""
    place(affine, x.device)
    if "centre" in affine:
        centred, matrix = x - affine["centre"], affine["matrix"]
        if centred.dtype == matrix.dtype:
            return torch.nn.functional.linear(centred, matrix, affine["bias"])
        return float32_product(centred, matrix, len(matrix)) + affine["bias"]
    x, bias = x.float(), affine["bias"].float()
    if "matrix" in affine:
        return linear(x, affine["matrix"].float(), bias)
    if "down" in affine:
        components = linear(x, affine["down"].float()) * affine["scale"]
        return components @ affine["up"].float() + bias
    return bias.expand_as(x).clone()


def for_dtype(affine: Affine, dtype: torch.dtype, device: torch.device) -> Affine:
    """Typical attention for a model of this dtype: in half precision, centred on its mean input.

    That form is kept in the map, for a local model's next call. The float32 matrix stays behind.
    """
    if dtype.itemsize > 2 or "y_mean" not in affine:
        return affine
    names = {part: f"{part} in half precision" for part in ("centre", "matrix", "bias")}
    kept = affine.get(names["matrix"])
    if kept is None or (kept.dtype, kept.device) != (dtype, device):
        matrix = affine["matrix"].to(device)
        centre = affine["y_mean"].to(device, dtype)
        at_centre = torch.addmv(affine["bias"].to(device), matrix, centre.float())
        made = (centre, matrix.to(dtype), at_centre.to(dtype))
        affine.update(zip(names.values(), made, strict=True))
    return {part: affine[name] for part, name in names.items()}


def quantise(components: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[r, d] -> int8 [r, d] and the scale of each component."""
    scale = components.abs().amax(1).clamp_min(torch.finfo(torch.float32).tiny) / INT8_LIMIT
    return (components / scale[:, None]).round().to(torch.int8).contiguous(), scale
