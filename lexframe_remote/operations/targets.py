"""What attribution and patching share."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.base import Subject
from ..text.edits import Contrast


def tokens_of(target: Any) -> list[Any]:
    if isinstance(target, Contrast):
        return [target.token, target.against]
    return [] if target is None else [target]


def absent_heads(subject: Subject, layers: list[int]) -> np.ndarray:
    """[layer, head]: in a hybrid, layers differ in how many heads they have."""
    counts = [0, *(shape["heads"] for shape in subject.architecture["layers"])]
    return np.arange(subject.architecture["heads"]) >= np.array(counts)[layers, None]
