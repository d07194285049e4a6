"""Cut a data set into windows, which run one after another, and into shards for processes.

Both are consecutive runs of about equal load. Windows do not depend on where a run starts or on
how many shards there are, so a prompt has the same batch in any run that does not cut its window.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from ..errors import InputError
from ..support.selection import whole_number
from ..text.positions import common_start
from .operation import AnyOperation, Checked

# Under the usual budget. A remote window is a request, with its own upload.
WINDOW_PROMPTS = {"local": 64, "remote": 512}
WINDOW_TOKENS = {"local": 1024, "remote": 16_384}
# The load of a full window. Loads are whole numbers, so that every process cuts at the same places.
FULL_LOAD = 2**24
# A list's windows come in a number that 2, 4 and 8 processes can divide among them.
EVEN_SHARES = 8
MOST_SHARDS = 100_000


def resolve_shard(shard: object) -> tuple[int, int]:
    """Its number, from 0, and how many there are."""
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise InputError(f"The shard is {shard!r}. Give its number and their count, as in (2, 8).")
    total = whole_number(shard[1], "The number of shards", 1, MOST_SHARDS)
    return whole_number(shard[0], "A shard's number, which counts from 0,", 0, total - 1), total


class Loads:
    """Gives each prompt in turn its share of a window: by count, by tokens or by its numbers."""

    def __init__(self, operation: AnyOperation) -> None:
        place = "remote" if operation.backend.is_remote else "local"
        self.limits = (WINDOW_PROMPTS[place], WINDOW_TOKENS[place], operation.window_numbers[place])
        self._before: list[int] = []

    def of(self, entry: Checked) -> int:
        ids = entry.resolved.ids
        # What a prompt shares with the one before costs little, but still travels and is held.
        tokens = len(ids) - common_start(ids, self._before) * 7 // 8
        self._before = ids
        sizes = zip((1, tokens, entry.numbers), self.limits, strict=True)
        return max(-(-size * FULL_LOAD // limit) for size, limit in sizes)


def equal_parts(loads: Sequence[int], count: int) -> list[int]:
    """For each load, the number of the part that its middle falls in."""
    total = sum(loads)
    ends = accumulate(loads)
    return [(2 * end - load) * count // (2 * total) for load, end in zip(loads, ends, strict=True)]


def even_windows(loads: Sequence[int], growth: int) -> list[int]:
    """Each prompt's window, where all loads are known: 1, 2, 4, 8, 16, 24.. of equal load."""
    fewest = max(1, math.ceil(sum(loads) / (growth * FULL_LOAD)))
    step = min(EVEN_SHARES, 2 ** (fewest - 1).bit_length())
    return equal_parts(loads, step * math.ceil(fewest / step))
