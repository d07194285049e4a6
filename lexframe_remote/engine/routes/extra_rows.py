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
        """Give each row its line and its slot. Returns whether the mixer has room for them.

        All lines have the same positions in their slots, since the mixer gets one table of those.
        """
        count, length = self.prefixes.shape[:2]
        owners, positions = (torch.cat([each[i] for each in self._added]) for i in (0, 1))
        places = owners * length + positions
        ordered, order = places.sort(stable=True)
        ranks = torch.empty_like(places)  # among the rows of one prefix and one position
        ranks[order] = torch.arange(len(places), device=places.device) - torch.searchsorted(
            ordered, ordered
        )
        needed = places.bincount(minlength=count * length).view(count, length).amax(0)
        room = self.mixer.room_in_a_line(length + int(needed.count_nonzero()), length)
        self.lines_each = min(-(-int(needed.sum()) // max(room, 1)), int(needed.max()))
        each = -(-needed // self.lines_each)
        self.lines = owners * self.lines_each + ranks // each[positions]
        self.slots = length + 1 + (each.cumsum(0) - each)[positions] + ranks % each[positions]
        prefix = torch.arange(length, device=places.device)
        self.positions = torch.cat([prefix, prefix[:1], prefix.repeat_interleave(each)])
        return self.mixer.has_room(len(self.positions))

    def run(
        self, before_projection: Callable[[], None] | None = None, is_guarded: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The heads' outputs, of the prefixes [P, T, H * D] and of the rows [n, H * D].

        See ``Mixer.run_in_pass``. The caller must then give the mixer its output.
        """
        length = self.prefixes.shape[1]
        size = len(self.positions)
        lines = self.prefixes[:, self.positions]  # a slot without a row repeats the prefix's
        lines[:, length] = -self.prefixes[:, 0].flip(-1)
        lines = lines.repeat_interleave(self.lines_each, dim=0)
        lines[self.lines, self.slots] = torch.cat([each[2] for each in self._added])

        heads = max(len(self.causal), *(each[3].shape[1] for each in self._added))
        masks = torch.cat([each[3].expand(-1, heads, -1) for each in self._added])
        own = self.positions[self.slots].view(-1, 1, 1).expand(-1, heads, 1)
        mask = lines.new_full((len(lines), heads, size, size), self.hidden)
        mask.diagonal(dim1=2, dim2=3).fill_(0)
        mask[:, :, :length, :length] = self.causal
        mask[self.lines, :, self.slots, : length + 1] = masks.scatter(-1, own, self.hidden)
        mask[self.lines, :, self.slots, self.slots] = masks.gather(-1, own)[..., 0]

        mixed = self.mixer.run_in_pass(lines, self.positions, mask, before_projection, is_guarded)
        return mixed[:: self.lines_each, :length], mixed[self.lines, self.slots]
