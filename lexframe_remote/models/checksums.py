"""Exact sums over tensors' bits, since a write through ``.data`` shows nowhere else.

They stay on their device and are compared there, so that the host waits for it once.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

# A prime, so that swapped rows or columns show, unless they are a multiple of it apart.
SUMS_PER_TENSOR = 1021


class Checksums:
    """Of some groups of tensors. Whatever holds no plain numbers counts by its place alone."""

    def __init__(self, *groups: Iterable[Any]) -> None:
        self.forms: list[list[Any]] = []
        self.sums: list[dict[torch.device, torch.Tensor]] = []
        for group in groups:
            tensors = list(group)
            distinct = {id(each): each for each in tensors}  # a tied weight is read once
            order = {key: index for index, key in enumerate(distinct)}
            form: list[Any] = [order[id(each)] for each in tensors]
            pieces: dict[torch.device, list[torch.Tensor]] = {}
            for tensor in distinct.values():
                raw = _bytes_of(tensor)
                form.append(None if raw is None else (tensor.dtype, tensor.shape, raw.device))
                if raw is not None:
                    pieces.setdefault(raw.device, []).extend(_pieces_of(raw))
            self.forms.append(form)
            self.sums.append({device: torch.cat(each) for device, each in pieces.items()})

    def equal(self, other: Checksums | None) -> list[bool]:
        """For each group, whether its tensors are as they were for the ``other``."""
        if other is None:
            return [False] * len(self.forms)
        are_equal = [mine == theirs for mine, theirs in zip(self.forms, other.forms, strict=True)]
        verdicts: dict[torch.device, dict[int, torch.Tensor]] = {}
        for group, by_device in enumerate(self.sums):
            for device, sums in by_device.items() if are_equal[group] else ():
                if sums.shape == (theirs := other.sums[group][device]).shape:
                    verdicts.setdefault(device, {})[group] = (sums == theirs).all()
                else:
                    are_equal[group] = False
        for by_group in verdicts.values():
            answers = torch.stack(list(by_group.values())).tolist()
            for group, answer in zip(by_group, answers, strict=True):
                are_equal[group] &= answer
        return are_equal


def _bytes_of(tensor: Any) -> torch.Tensor | None:
    tensor = tensor.detach() if isinstance(tensor, torch.Tensor) else tensor
    if type(tensor) is not torch.Tensor or tensor.is_meta or tensor.is_quantized:
        return None
    return tensor.reshape(-1).view(torch.uint8)


def _pieces_of(raw: torch.Tensor) -> list[torch.Tensor]:
    """The sums of its words by column, and the bytes that fill no row, all as bytes."""
    row = 8 * SUMS_PER_TENSOR
    whole = len(raw) // row * row
    if whole < 2 * row:
        return [raw]
    words = (raw[:whole].clone() if raw.storage_offset() % 8 else raw[:whole]).view(torch.int64)
    sums = words.view(-1, SUMS_PER_TENSOR).sum(0)
    return [sums.view(torch.uint8), raw[whole:]]
