"""Extra rows for an attention that we cannot open, each under a mask of its own.

The pass itself runs the mixer on them, since a call of the mixer would hide its heads. It does so
once, on a batch of *lines*:

    a prefix of T rows | the reference token | extra rows, each at the position that it stands for

The reference token is like no real one, and only a row whose mask says so sees it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from .mixing import Mixer

if TYPE_CHECKING:
    # Some rows: the prefix that each follows [n], its position [n], and the mixer's input [n, d].
    Copies = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


class ExtraRows:
    """After the ``prefixes`` [P, T, d], whose own mask ``causal`` is [H or 1, T, T].

    Masks are numbers that are added to the scores.
    """

    def __init__(self, mixer: Mixer, prefixes: torch.Tensor, causal: torch.Tensor) -> None:
        self.mixer = mixer
        self.prefixes = prefixes
        self.causal = causal
        self.hidden = torch.finfo(prefixes.dtype).min
        self._added: list[tuple[torch.Tensor, ...]] = []

    def add(
        self, owners: torch.Tensor, positions: torch.Tensor, y: torch.Tensor, masks: torch.Tensor
    ) -> slice:
        """Rows y [n, d] after the prefixes ``owners``. Returns their place among the outputs.

        ``masks`` [n, H or 1, T + 1] ends with the reference token. At its own position, a row
        sees itself and not the prefix.
        """
        first = sum(len(each[0]) for each in self._added)
        self._added.append((owners, positions, y, masks))
        return slice(first, first + len(y))

    def arrange(self) -> bool:
        """Give each row its line and its slot. Returns whether the mixer has room for them."""
        owners, positions = (torch.cat([each[i] for each in self._added]) for i in (0, 1))
        self._in_like_lines(owners, positions)
        if not self.mixer.has_room(len(self.positions)):
            self._in_full_lines(owners, positions)
        return self.mixer.has_room(self.positions.shape[-1]) and self.mixer.takes(self.positions)

    def run(
        self, before_projection: Callable[[], None] | None = None, is_guarded: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The heads' outputs, of the prefixes [P, T, H * D] and of the rows [n, H * D].

        See ``Mixer.run_in_pass``. The caller must then give the mixer its output.
        """
        length = self.prefixes.shape[1]
        size = self.positions.shape[-1]
        count = len(self.prefixes) * self.lines_each
        positions = self.positions.expand(count, size)
        owners = torch.arange(count, device=positions.device) // self.lines_each
        lines = self.prefixes[owners[:, None], positions]  # an empty slot repeats the prefix's row
        lines[:, length] = -lines[:, 0].flip(-1)
        lines[self.lines, self.slots] = torch.cat([each[2] for each in self._added])

        heads = max(len(self.causal), *(each[3].shape[1] for each in self._added))
        masks = torch.cat([each[3].expand(-1, heads, -1) for each in self._added])
        own = positions[self.lines, self.slots].view(-1, 1, 1).expand(-1, heads, 1)
        mask = lines.new_full((len(lines), heads, size, size), self.hidden)
        mask.diagonal(dim1=2, dim2=3).fill_(0)
        mask[:, :, :length, :length] = self.causal
        mask[self.lines, :, self.slots, : length + 1] = masks.scatter(-1, own, self.hidden)
        mask[self.lines, :, self.slots, self.slots] = masks.gather(-1, own)[..., 0]

        mixed = self.mixer.run_in_pass(lines, self.positions, mask, before_projection, is_guarded)
        return mixed[:: self.lines_each, :length], mixed[self.lines, self.slots]

    def _in_like_lines(self, owners: torch.Tensor, positions: torch.Tensor) -> None:
        """All lines have the same ``positions`` [slot], so the mixer gets one table of those."""
        count, length = self.prefixes.shape[:2]
        places = owners * length + positions
        ranks = _ranks_among_equals(places)
        needed = places.bincount(minlength=count * length).view(count, length).amax(0)
        room = self.mixer.room_in_a_line(length + int(needed.count_nonzero()), length)
        self.lines_each = min(-(-int(needed.sum()) // max(room, 1)), int(needed.max()))
        each = -(-needed // self.lines_each)
        self.lines = owners * self.lines_each + ranks // each[positions]
        self.slots = length + 1 + (each.cumsum(0) - each)[positions] + ranks % each[positions]
        prefix = torch.arange(length, device=places.device)
        self.positions = torch.cat([prefix, prefix[:1], prefix.repeat_interleave(each)])

    def _in_full_lines(self, owners: torch.Tensor, positions: torch.Tensor) -> None:
        """Where no line has room for every position, each has its own: [line, slot]."""
        count, length = self.prefixes.shape[:2]
        room = max(self.mixer.room_in_a_line(length, length), 1)
        ranks = _ranks_among_equals(owners)
        self.lines_each = int(ranks.max()) // room + 1
        self.lines = owners * self.lines_each + ranks // room
        self.slots = length + 1 + ranks % room
        self.positions = positions.new_zeros(count * self.lines_each, length + 1 + room)
        self.positions[:, :length] = torch.arange(length, device=positions.device)
        self.positions[self.lines, self.slots] = positions


def _ranks_among_equals(values: torch.Tensor) -> torch.Tensor:
    """For each of the values [n], how many equal ones come before it."""
    ordered, order = values.sort(stable=True)
    ranks = torch.arange(len(values), device=values.device) - torch.searchsorted(ordered, ordered)
    return ranks[order.argsort()]
