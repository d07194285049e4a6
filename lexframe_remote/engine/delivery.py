"""Results leave the device together, since the host waits for each copy."""

from __future__ import annotations

from typing import Any

import torch

from .finite import require_finite

# Tensors go in parcels of this size at most. A larger one goes alone, and is not copied twice.
PARCEL_BYTES = 2**24


def delivered(value: object, model_dtype: torch.dtype) -> Any:
    """The value, with each of its tensors finite and on the CPU.

    Each gets a storage of its own, since a view would travel with the whole of one.
    """
    copies = {}
    for parcel in _parcels(_tensors_of(value)):
        flat = [each.detach().reshape(-1) for each in parcel]
        is_alone = len(flat) == 1
        together = (flat[0] if is_alone else torch.cat(flat)).to("cpu", copy=is_alone)
        require_finite(together, model_dtype)
        for tensor, piece in zip(parcel, together.split(list(map(len, flat))), strict=True):
            copies[id(tensor)] = (piece if is_alone else piece.clone()).view(tensor.shape)
    return _with_copies(value, copies)


def _tensors_of(value: object) -> list[torch.Tensor]:
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in _tensors_of(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _parcels(tensors: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Each is of one device and dtype."""
    parcels: list[list[torch.Tensor]] = []
    last_kind, size = None, 0
    for tensor in sorted(tensors, key=_kind):
        size += tensor.nbytes
        if _kind(tensor) != last_kind or size > PARCEL_BYTES or tensor.is_cpu:
            parcels.append([])
            last_kind, size = _kind(tensor), tensor.nbytes
        parcels[-1].append(tensor)
    return parcels


def _kind(tensor: torch.Tensor) -> tuple[str, str]:
    return str(tensor.device), str(tensor.dtype)


def _with_copies(value: object, copies: dict[int, torch.Tensor]) -> object:
    if isinstance(value, dict):
        return {key: _with_copies(item, copies) for key, item in value.items()}
    return copies[id(value)] if isinstance(value, torch.Tensor) else value
