"""The model's own mixer on [the prefix before t, a row at t], in two equal ways.

Row by row, each row gets a sequence to itself: right for any causal mixer, at T tokens a row.
Side by side, the rows follow the prefix in one sequence, and a mask shows each its own past: for
attention, at about two tokens a row.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..calls import (
    as_table,
    call,
    compact,
    first,
    from_table,
    map_tensors,
    shaped,
    state_key,
    tensors_in,
)
from ..compare import cannot, is_close, is_unchanged
from ..network import Network
from ..passes.masking import MASK, TAKE_MASKS, additive
from ..rows import Rows, spans

if TYPE_CHECKING:
    from ..types import Arguments

TIME_AXES = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1}
# Beside a short prefix, more rows than this would make the mask cost more than the projections.
ROWS_BESIDE = 256
LEAST_ROWS_IN_A_LINE = 512


def rows_in_a_line(length: int) -> int:
    """Extra rows after a prefix. They grow with it, so that a long prompt needs no more lines."""
    return max(LEAST_ROWS_IN_A_LINE, length // 2)


class Mixer:
    """Made while the pass waits at the mixer, with arguments for one sequence of ``length``."""

    def __init__(self, network: Network, number: int, length: int) -> None:
        self.network = network
        self.number = number
        self.length = length
        self.shape = network.shape(number)
        self.module = network.layer(number, self.shape["mixer"])
        self.has_run = False
        self.arguments = as_table(self.module.inputs)
        self.key = state_key(self.arguments)
        self.y = self.arguments[self.key]
        self.arguments[self.key] = None
        self.is_understood = all(self._understands(*pair) for pair in self.arguments.items())

    def of_sequences(self, sequences: torch.Tensor, rows: Rows) -> torch.Tensor:
        """[S, B, T, d] -> the output at the rows, [S, N, d]."""
        flat = sequences.flatten(0, 1)
        pieces = [self._causal(flat[at]) for at in spans(len(flat), self._batch(flat.shape[1]))]
        output = torch.cat(pieces).unflatten(0, sequences.shape[:2])
        return output[:, rows.index("sequence", output), rows.index("position", output)]

    def row_by_row(self, y: torch.Tensor, prefix: torch.Tensor, rows: Rows) -> torch.Tensor:
        """y [S, N, d] after the prefix [S or 1, B, T, d]. Rows of like length go together."""
        positions = rows.index("position", y).repeat(len(y))
        sequences = rows.index("sequence", y).repeat(len(y))
        # Known on the host, which would otherwise wait for each length.
        lengths = sorted([t + 1 for each in rows.positions for t in each] * len(y))
        starts = torch.arange(len(y), device=y.device).repeat_interleave(rows.count) % len(prefix)
        longest_first, pieces = positions.argsort(descending=True), []
        left = longest_first
        while len(left):
            length = lengths[len(left) - 1]
            chosen, left = left[: self._batch(length)], left[self._batch(length) :]
            batch = prefix[:, :, :length][starts[chosen], sequences[chosen]]
            places = (torch.arange(len(chosen), device=y.device), positions[chosen])
            batch[places] = y.flatten(0, 1)[chosen]
            pieces.append(self._causal(batch)[places])
        return torch.cat(pieces)[longest_first.argsort()].view_as(y)

    def side_by_side(
        self, y: torch.Tensor, prefix: torch.Tensor, rows: Rows
    ) -> torch.Tensor | None:
        """What ``row_by_row`` gives, in fewer tokens, or None if the mixer does not bear it."""
        if not self.takes_masks():
            return None
        by_sequence = []
        parts = y.split([len(positions) for positions in rows.positions], dim=1)
        for index, (part, positions) in enumerate(zip(parts, rows.positions, strict=True)):
            before = prefix[:, index, : max(positions) + 1]
            folded = part.reshape(len(before), -1, y.shape[-1])  # starts that share one prefix
            where = positions * (len(part) // len(before))
            room = self._room_beside(before.shape[1])
            if room < 1:
                return None
            pieces = []
            for at in spans(len(where), room):
                if (piece := self._beside(folded[:, at], before, where[at])) is None:
                    return None
                pieces.append(piece)
            by_sequence.append(torch.cat(pieces, dim=1).view_as(part))
        return torch.cat(by_sequence, dim=1)

    def takes_masks(self) -> bool:
        """Flash attention would read a mask of four axes as indices, and run out of bounds."""
        if self.network.architecture["attention"] not in TAKE_MASKS:
            return False
        mask = self.arguments.get(MASK)
        return self.is_understood and MASK in self.arguments and (mask is None or mask.dim() == 4)

    def has_room(self, tokens: int) -> bool:
        """A mixer that is given no rotary tables may have its own, of the model's length."""
        is_bounded = "position_embeddings" not in self.arguments
        return not is_bounded or tokens <= self.network.architecture["max_length"]

    def takes(self, slots: torch.Tensor) -> bool:
        """Positions that differ among the sequences need tables with an axis for those."""
        tables = ((self.arguments.get(key), axis) for key, axis in TIME_AXES.items())
        has_axis = (each.dim() > -axis for table, axis in tables for each in tensors_in(table))
        return slots.dim() == 1 or all(has_axis)

    def causal_mask(self) -> torch.Tensor:
        """The model's own mask, as numbers to add to the scores: [H or 1, T, T]."""
        slots = torch.arange(self.length, device=self.y.device)
        return additive(self._masked(slots, slots <= slots[:, None], self.y.dtype)[0], self.y.dtype)

    def room_in_a_line(self, taken: int, length: int) -> int:
        """How many extra rows may follow a prefix of ``length``, with ``taken`` slots filled."""
        room = rows_in_a_line(length)
        spare = self.network.architecture["max_length"] - taken - 1
        return room if self.has_room(taken + 1 + room) else spare

    def bears(self, prefix: torch.Tensor, positions: list[int]) -> bool:
        """Whether rows at these positions can go side by side after a prefix [1, T, d]."""
        return self._beside(prefix[:, positions], prefix, positions) is not None

    def run_in_pass(
        self,
        y: torch.Tensor,
        slots: torch.Tensor | None,
        mask: torch.Tensor | None,
        before_projection: Callable[[], None] | None = None,
        is_guarded: bool = False,
    ) -> torch.Tensor:
        """The pass itself runs the mixer on y. Gives its heads' outputs, or without any its own.

        ``before_projection`` may set what is on the way there. ``is_guarded`` refuses a user's
        function on that way, which would take our rows for the prompt's.
        """
        self.has_run = True
        self.module.inputs = self._arguments_for(y, slots, mask)
        if before_projection is not None:
            before_projection()
        if not self.network.has_heads(self.number):
            return first(self.module.output)
        projection = self.network.layer(self.number, self.shape["projection"])
        mixed = projection.input.reshape(*y.shape[:2], -1)
        if is_guarded and not is_unchanged(call(projection, mixed), self._call(y, slots, mask)):
            raise cannot(
                f"a function acts within the attention of layer {self.number}, whose sources are "
                "ablated. Keep one of the two."
            )
        return mixed

    def give(self, output: torch.Tensor) -> None:
        """Have the layer go on with this as the mixer's output."""
        shaped_output = shaped(output, self.shape["mixer_outputs"])
        if self.has_run:
            self.module.output = shaped_output
        else:
            self.module.skip(shaped_output)

    def _beside(
        self, y: torch.Tensor, prefix: torch.Tensor, positions: list[int]
    ) -> torch.Tensor | None:
        """Two of the prefix's own rows go last as controls, and must get their own outputs.

        They would not from a mixer that counts positions itself, or reads past its mask.
        """
        length = prefix.shape[1]
        controls = [min([t for t in positions if t] or [0]), max(positions)]
        slots = torch.tensor([*range(length), *positions, *controls], device=y.device)
        line = torch.cat([prefix, y, prefix[:, controls]], dim=1)
        mask = self._mask_beside(slots, length, y.dtype)
        pieces = [
            self._call(line[at], slots, mask) for at in spans(len(line), self._batch(len(slots)))
        ]
        output = torch.cat(pieces)
        if is_close(output[:, -2:].detach(), output[:, controls].detach()):
            return output[:, length:-2]
        return None

    def _mask_beside(self, slots: torch.Tensor, length: int, dtype: torch.dtype) -> torch.Tensor:
        """The model's own mask at these positions, over the earlier prefix and the row itself."""
        index = torch.arange(len(slots), device=slots.device)
        seen = ((slots < slots[:, None]) & (index < length)) | (index == index[:, None])
        return self._masked(slots, seen, dtype)

    def _masked(self, slots: torch.Tensor, seen: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        true = self.arguments[MASK]
        if true is None:
            true = torch.zeros(1, 1, 1, 1, dtype=dtype, device=slots.device)
        else:
            true = true[:1].to(slots.device)[:, :, slots][..., slots]
        if true.dtype == torch.bool:
            return true & seen
        return torch.where(seen, true, torch.finfo(true.dtype).min)

    def _room_beside(self, length: int) -> int:
        wanted, most = max(length, ROWS_BESIDE), self.network.architecture["max_length"]
        return wanted if self.has_room(length + wanted + 2) else most - length - 2

    def _causal(self, sequences: torch.Tensor) -> torch.Tensor:
        length, mask = sequences.shape[1], self.arguments.get(MASK)
        if not self.is_understood or length == self.length:
            padded = torch.nn.functional.pad(sequences, (0, 0, 0, self.length - length))
            return self._call(padded, None, mask)[:, :length]
        if mask is not None:
            mask = mask[..., :length, :length] if mask.dim() == 4 else mask[:, :length]
        slots = torch.arange(length, device=sequences.device)
        return self._call(sequences, slots, None if mask is None else mask.contiguous())

    def _call(
        self, y: torch.Tensor, slots: torch.Tensor | None, mask: torch.Tensor | None
    ) -> torch.Tensor:
        positional, named = self._arguments_for(y, slots, mask)
        return first(self.module(*positional, **named)).to(y)

    def _arguments_for(
        self, y: torch.Tensor, slots: torch.Tensor | None, mask: torch.Tensor | None
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        arguments: Arguments = {}
        for key, value in self.arguments.items():
            value = mask if key == MASK else value
            if slots is not None and isinstance(key, str) and key in TIME_AXES:
                value = _at_slots(value, TIME_AXES[key], slots)
            if isinstance(value, torch.Tensor) and value.dim() > 1 and len(value) == 1:
                value = value.expand(len(y), *value.shape[1:])
            # A mapping is a place for one layer to leave things for another.
            arguments[key] = type(value)() if hasattr(value, "keys") and not value else value
        return from_table(arguments | {self.key: compact(y)})

    def _batch(self, length: int) -> int:
        """How many sequences of this length the mixer may take at once."""
        return self.network.budget.mixer_sequences(
            self.shape, length if self.is_understood else self.length
        )

    def _understands(self, key: int | str, value: object) -> bool:
        """Whether we know how the argument changes with the positions."""
        tensors = tensors_in(value)
        if isinstance(key, str) and key in TIME_AXES and tensors:
            axis = TIME_AXES[key]
            return all(each.dim() >= -axis and each.shape[axis] == self.length for each in tensors)
        if key == MASK and isinstance(value, torch.Tensor):
            return value.dim() in (2, 4) and set(value.shape[value.dim() // 2 :]) == {self.length}
        return (
            value is None
            or isinstance(value, bool | int | float | str)
            or (hasattr(value, "keys") and not value)
        )


def _at_slots(value: object, axis: int, slots: torch.Tensor) -> object:
    """A table of positions at the slots [T] of every sequence, or [sequence, T] of each."""

    def chosen(table: torch.Tensor) -> torch.Tensor:
        table = table.narrow(axis - 1, 0, 1) if table.dim() > -axis else table
        at_slots = table.index_select(axis, slots.flatten().to(table.device))
        if slots.dim() == 1:
            return at_slots
        return at_slots.unflatten(axis, slots.shape).squeeze(axis - 2)

    return map_tensors(value, chosen)
