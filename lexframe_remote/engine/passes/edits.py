"""What the edits of one layer do to its writes and its state. Tensors are [..., N, d].

The client puts edits in the order in which they apply.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..rows import Rows

if TYPE_CHECKING:
    from .steps import EditStep, SetStep, StepAt, UnitPart, UnreadStep, WritePart


def edited_positions(step: StepAt, start: int, stop: int) -> list[int]:
    onward = () if step["onward"] is None else range(max(step["onward"], start), stop)
    return [t for t in (*step["positions"], *onward) if start <= t < stop]


def by_layer(steps: list[EditStep]) -> dict[int, list[EditStep]]:
    found: dict[int, list[EditStep]] = {}
    for step in steps:
        found.setdefault(step["place"]["layer"], []).append(step)
    return found


def for_sequence(steps: list[EditStep], sequence: int) -> list[EditStep]:
    copies = [step.copy() for step in steps]
    for step in copies:
        step["sequence"] = sequence
    return copies


def still_seen(visible: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
    """[..., source]. A reader that a mask would leave with nothing reads as before."""
    seen = visible & ~hidden
    return torch.where(seen.any(-1, keepdim=True), seen, visible)


class LayerEdits:
    """``lengths`` are those of the sequences, past which a row is padding."""

    def __init__(self, steps: list[EditStep], rows: Rows, lengths: list[int]) -> None:
        self.steps, self.rows, self.lengths = steps, rows, lengths
        self.unreads = [step for step in steps if step["kind"] == "unread"]

    def of_write(self, part: WritePart) -> list[SetStep | UnreadStep]:
        settings = [
            step for step in self.steps if step["kind"] == "set" and step["place"]["part"] == part
        ]
        return [*self.unreads, *settings] if part == "attention" else list(settings)

    def heads(self) -> list[int]:
        """Those whose writes are set."""
        named = (step["place"]["head"] for step in self.steps)
        return sorted({head for head in named if head is not None})

    def has(self, part: str) -> bool:
        return any(step["place"]["part"] == part for step in self.steps)

    def rows_with_set_heads(self) -> list[int]:
        steps = (step for step in self.steps if step["place"]["head"] is not None)
        return sorted({row for step in steps for row in self._rows_of(step)[0]})

    def hidden(self, heads: int, length: int) -> torch.Tensor | None:
        """[N, H or 1, source]: what the masks hide from each row."""
        if not (masks := [step for step in self.steps if step["kind"] == "mask"]):
            return None
        heads = heads if any(step["heads"] for step in masks) else 1
        hidden = torch.zeros(self.rows.count, heads, length, dtype=torch.bool, device="cpu")
        for step in masks:
            links = torch.zeros_like(hidden[0])
            links[:, [source for source in step["read_at"] if source < length]] = True
            links[[head for head in range(heads) if head not in (step["heads"] or [head])]] = False
            hidden[self._rows_of(step)[0]] |= links
        return hidden

    def masked_rows(self) -> list[int]:
        steps = (step for step in self.steps if step["kind"] == "mask")
        return sorted({row for step in steps for row in self._rows_of(step)[0]})

    def must_read(self) -> list[int]:
        """The rows that the masks may not leave without a source. Others then read as before."""
        rows: set[int] = set()
        for step in (each for each in self.steps if each["kind"] == "mask"):
            last = [] if step["onward"] is None else [step["last"]]
            named = [t for t in (*step["positions"], *last) if t < self.lengths[step["sequence"]]]
            rows.update(self.rows.at(step["sequence"], named)[0])
        return sorted(rows)

    def at_rows(self, rows: list[int]) -> LayerEdits:
        """The same edits, for some of the rows alone. They ascend."""
        owners, positions = (
            self.rows.index(name, torch.zeros(0, device="cpu"))[rows].tolist()
            for name in ("source", "position")
        )
        by_owner: dict[int, list[int]] = {}
        for owner, position in zip(owners, positions, strict=True):
            by_owner.setdefault(owner, []).append(position)
        return LayerEdits(self.steps, Rows(list(by_owner.values()), list(by_owner)), self.lengths)

    def units(self, part: UnitPart, inputs: torch.Tensor) -> torch.Tensor:
        """What a projection takes, with some heads or neurons set."""
        inputs = inputs.clone() if self.has(part) else inputs
        for step in self.steps:
            if step["kind"] == "set" and step["place"]["part"] == part:
                at, positions = self._rows_of(step)
                units = _by_position(step["units"].to(inputs.device), step, positions)
                is_set = units.repeat_interleave(inputs.shape[-1] // units.shape[-1], dim=-1)
                value = _value(step, positions, inputs)
                inputs[..., at, :] = torch.where(is_set, value, inputs[..., at, :])
        return inputs

    def head_writes(self, writes: torch.Tensor, heads: list[int]) -> torch.Tensor:
        """[heads, N, d], in place. Where attention's whole write is set, no head has a share."""
        for step in (each for each in self.of_write("attention") if each["kind"] == "set"):
            at, positions = self._rows_of(step)
            if (head := step["place"]["head"]) is None:
                writes[:, at] = 0
            elif head in heads:
                writes[heads.index(head), at] = _value(step, positions, writes)
        return writes

    def surviving(self, change: torch.Tensor) -> torch.Tensor:
        """What is left of a change to the state, once the edits of the state have acted."""
        if not self.has("state"):
            return change
        return self.state(change.clone()) - self.state(torch.zeros_like(change))

    def state(self, x: torch.Tensor) -> torch.Tensor:
        """Changes ``x`` in place."""
        for step in (each for each in self.steps if each["place"]["part"] == "state"):
            at, positions = self._rows_of(step)
            if step["kind"] == "set":
                x[..., at, :] = _value(step, positions, x)
            elif step["kind"] == "add":
                x[..., at, :] += _by_position(step["value"].to(x), step, positions)
            elif step["kind"] == "project":
                states = x[..., at, :].float()
                wanted = step["coordinates"].to(states)[positions] if step["swaps"] else 0
                change = (wanted - states @ step["dual"].to(states)) @ step["basis"].to(states)
                x[..., at, :] = (states + change).to(x)
        return x

    def write(
        self,
        part: WritePart,
        write: torch.Tensor,
        head_writes: dict[int, torch.Tensor],
        rewrite: Callable[[list[UnreadStep]], torch.Tensor] | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The write that the rest of the layer sees, and the one that stays in the stream.

        ``rewrite`` gives the attention's write without what some steps take out of it.
        """
        steps = self.of_write(part)
        seen = self._assigned(
            [step for step in steps if step["propagate"]], write, head_writes, rewrite
        )
        if all(step["propagate"] for step in steps):
            return seen, seen
        return seen, self._assigned(steps, write, head_writes, rewrite)

    def without(self, a: torch.Tensor, steps: list[UnreadStep]) -> torch.Tensor:
        """The mixer's output, less what it read at the steps' sources."""
        a = a.clone()
        for step in steps:
            at, positions = self._rows_of(step)
            a[..., at, :] -= step["value"][positions].to(a)
        return a

    def _assigned(
        self,
        steps: list[SetStep | UnreadStep],
        write: torch.Tensor,
        head_writes: dict[int, torch.Tensor],
        rewrite: Callable[[list[UnreadStep]], torch.Tensor] | None,
    ) -> torch.Tensor:
        """Edits assign, so two that overlap never remove a write twice."""
        unreads = [step for step in steps if step["kind"] == "unread"]
        write = rewrite(unreads).to(write) if unreads and rewrite else write.clone()
        current = {head: share.clone() for head, share in head_writes.items()}
        for step in (each for each in steps if each["kind"] == "set"):
            at, positions = self._rows_of(step)
            value, head = _value(step, positions, write), step["place"]["head"]
            if head is None:
                write[..., at, :] = value
                for share in current.values():
                    share[..., at, :] = 0
            else:
                write[..., at, :] += value - current[head][..., at, :]
                current[head][..., at, :] = value
        return write

    def _rows_of(self, step: StepAt) -> tuple[list[int], list[int]]:
        """The rows that a step changes, and the position of each."""
        positions = edited_positions(step, 0, self.lengths[step["sequence"]])
        return self.rows.at(step["sequence"], positions)


def _value(step: SetStep, positions: list[int], like: torch.Tensor) -> torch.Tensor:
    if "value" not in step:
        return like.new_zeros(())
    return _by_position(step["value"].to(like), step, positions)


def _by_position(values: torch.Tensor, step: StepAt, positions: list[int]) -> torch.Tensor:
    """One for all of these positions, or one for each."""
    if values.dim() == 1 or len(values) == 1:
        return values
    slots = {position: slot for slot, position in enumerate(step["positions"])}
    return values[[slots[position] for position in positions]]
