"""A table before it is drawn, so that a terminal and a notebook show the same one."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

POSITIVE, NEGATIVE = (0, 94, 170), (190, 80, 0)  # blue and orange, safe for colour-blind readers
PALEST = (240, 244, 248)


@dataclass(frozen=True)
class Cell:
    """``shade`` runs from -1 to 1. The text may be in ``parts``, each with a shade of its own."""

    text: str
    shade: float | None = None
    strong: bool = False
    parts: tuple[Cell, ...] = ()

    @staticmethod
    def of_parts(parts: list[Cell]) -> Cell:
        return Cell("".join(part.text for part in parts), parts=tuple(parts))

    def colours(self) -> tuple[str, str] | None:
        """Of the text and its background."""
        if self.shade is None or math.isnan(self.shade):
            return None
        depth, full = min(abs(self.shade), 1), POSITIVE if self.shade >= 0 else NEGATIVE
        mixed = (
            round(pale + depth * (each - pale)) for pale, each in zip(PALEST, full, strict=True)
        )
        return "#ffffff" if depth > 0.7 else "#000000", "#" + bytes(mixed).hex()


@dataclass(frozen=True)
class Sheet:
    """Columns whose index is in ``left`` are aligned left, and the others right."""

    above: list[str]
    header: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    below: list[str] = field(default_factory=list)
    left: tuple[int, ...] = ()


def full_scale(values: np.ndarray) -> float:
    """The size that gets the deepest shade or the longest bar."""
    return float(np.abs(np.nan_to_num(values)).max()) or 1.0


def pages(count: int, per_page: int) -> list[range]:
    step = max(1, per_page)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]
