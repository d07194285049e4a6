"""Packed rows: states of chosen positions, without padding, and where each one belongs."""

from __future__ import annotations

from collections.abc import Hashable

import torch


class Rows:
    """The sequence and position of each of N rows. Several rows may share a position.

    ``sources`` names the true sequence of which each sequence of rows is a variant.
    """

    def __init__(self, positions: list[list[int]], sources: list[int] | None = None) -> None:
        self.sources = list(range(len(positions))) if sources is None else sources
        self.positions = positions
        self.count = sum(len(places) for places in positions)
        self.most = max(len(places) for places in positions)
        self.length = max(max(places) for places in positions) + 1
        self.is_rectangular = self.count == self.most * len(positions)
        self.is_whole = all(places == list(range(len(places))) for places in positions)
        flat = [(b, slot, t) for b, each in enumerate(positions) for slot, t in enumerate(each)]
        table = torch.tensor(flat, device="cpu").T.contiguous()
        self._indices = {
            "sequence": table[0],
            "source": torch.tensor(self.sources, device="cpu")[table[0]],
            "slot": table[1],
            "position": table[2],
            "first": (table[2] == 0).nonzero()[:, 0],
        }
        self._placed: dict[torch.device, dict[str, torch.Tensor]] = {}
        # What every layer needs of these rows, such as a mask, and so is made once.
        self.made: dict[Hashable, tuple[torch.Tensor, ...]] = {}
        self._by_place: dict[tuple[int, int], list[int]] = {}
        self._with_prefixes: Rows | None = None
        self._groups: list[tuple[list[int], torch.Tensor, Rows]] = []

    def index(self, name: str, like: torch.Tensor) -> torch.Tensor:
        """Each row's "sequence", "slot" or "position", or the rows at the "first" position."""
        if like.device not in self._placed:
            self._placed[like.device] = uploaded(self._indices, like.device)
        return self._placed[like.device][name]

    def at(self, source: int, positions: list[int]) -> tuple[list[int], list[int]]:
        """The rows at these positions of a true sequence, and the position of each."""
        if not self._by_place:
            places = zip(
                self._indices["source"].tolist(), self._indices["position"].tolist(), strict=True
            )
            for row, place in enumerate(places):
                self._by_place.setdefault(place, []).append(row)
        found = [(row, t) for t in positions for row in self._by_place.get((source, t), ())]
        return [row for row, _ in found], [t for _, t in found]

    def subset(self, rows: list[int]) -> Rows:
        """Some of these rows, which ascend."""
        sequences = self._indices["sequence"][rows].tolist()
        by_sequence: dict[int, list[int]] = {}
        for sequence, position in zip(
            sequences, self._indices["position"][rows].tolist(), strict=True
        ):
            by_sequence.setdefault(sequence, []).append(position)
        return Rows(list(by_sequence.values()), [self.sources[each] for each in by_sequence])

    def take(self, batch: torch.Tensor) -> torch.Tensor:
        """[B, T, ...] -> [N, ...]"""
        return batch[self.index("source", batch), self.index("position", batch)]

    def pad(self, packed: torch.Tensor) -> torch.Tensor:
        """[S, N, ...] -> [S, B, most, ...]"""
        shape = (packed.shape[0], len(self.positions), self.most, *packed.shape[2:])
        if self.is_rectangular:
            return packed.reshape(shape)
        padded = packed.new_zeros(shape)
        padded[:, self.index("sequence", packed), self.index("slot", packed)] = packed
        return padded

    def unpad(self, padded: torch.Tensor) -> torch.Tensor:
        """[S, B, most, ...] -> [S, N, ...]"""
        if self.is_rectangular:
            return padded.flatten(1, 2)
        return padded[:, self.index("sequence", padded), self.index("slot", padded)]

    def spread(self, packed: torch.Tensor) -> torch.Tensor:
        """[S, N, ...] with a row that stands for several repeated for each."""
        return packed

    def as_prefix(self, packed: torch.Tensor) -> torch.Tensor:
        """[S, N, ...] -> [S, B, T, ...], of whole sequences."""
        return self.pad(packed)

    def by_size(self) -> list[tuple[list[int], torch.Tensor, Rows]]:
        """Groups of sequences that need little padding, each with its rows' places among these."""
        if not self._groups:
            sizes = [len(places).bit_length() for places in self.positions]
            for size in sorted(set(sizes)):
                members = [b for b, each in enumerate(sizes) if each == size]
                places = torch.isin(self._indices["sequence"], torch.tensor(members, device="cpu"))
                rows = Rows([self.positions[b] for b in members])
                self._groups.append((members, places.nonzero()[:, 0], rows))
        return self._groups

    def repeated(self, count: int) -> Rows:
        """Each row ``count`` times in a run."""
        if count == 1:
            return self
        positions = [[t for t in places for _ in range(count)] for places in self.positions]
        return Rows(positions, self.sources)

    def with_prefixes(self) -> Rows:
        """Every position up to the last of these rows, in each sequence."""
        if self._with_prefixes is None:
            positions = [list(range(max(places) + 1)) for places in self.positions]
            self._with_prefixes = Rows(positions, self.sources)
        return self._with_prefixes

    def select(self, packed: torch.Tensor, subset: Rows) -> torch.Tensor:
        """[S, N, ...] -> the rows of ``subset``. These rows must be whole sequences."""
        if subset.positions == self.positions:
            return packed
        places = self.as_prefix(torch.arange(self.count, device=packed.device)[None])[0]
        return packed[:, places[subset.index("sequence", packed), subset.index("position", packed)]]


class SharedRows(Rows):
    """Rows of one node are kept once, with the first sequence. Each keeps its last in any case."""

    def __init__(self, full: Rows, nodes: list[list[int]]) -> None:
        kept: list[list[int]] = []
        places: dict[int, int] = {}
        spread, count = [], 0
        for source, positions in zip(full.sources, full.positions, strict=True):
            kept.append([])
            last = max(positions)
            for position in positions:
                node = nodes[source][position]
                if node not in places or position == last:
                    places[node], count = count, count + 1
                    kept[-1].append(position)
                spread.append(places[node])
        Rows.__init__(self, kept, full.sources)
        self._indices["spread"] = torch.tensor(spread, device="cpu")
        self._indices["padded"] = full.pad(self._indices["spread"][None])[0]

    def spread(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.index_select(1, self.index("spread", packed))

    def as_prefix(self, packed: torch.Tensor) -> torch.Tensor:
        places = self.index("padded", packed)
        return packed.index_select(1, places.flatten()).unflatten(1, places.shape)


class LaterRows(Rows):
    """One sequence from position ``first`` on. In its prefix, the earlier places are left blank."""

    def __init__(self, first: int, length: int) -> None:
        Rows.__init__(self, [list(range(first, length))])
        self.first = first

    def as_prefix(self, packed: torch.Tensor) -> torch.Tensor:
        prefix = packed.new_empty((len(packed), 1, self.length, *packed.shape[2:]))
        prefix[:, 0, self.first :] = packed
        return prefix


def distinct(rows: Rows, nodes: list[list[int]]) -> Rows:
    """Without repeats, where that saves an eighth. Equal ``nodes`` [B][T] have equal states."""
    if len(rows.positions) == 1 or not nodes:
        return rows
    shared = SharedRows(rows, nodes)
    return shared if 8 * shared.count <= 7 * rows.count else rows


def uploaded(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Small tensors of one dtype go to a device in one copy, since the host waits for each."""
    if device.type == "cpu":
        return tensors
    together = torch.cat([each.flatten() for each in tensors.values()]).to(device)
    pieces = together.split([each.numel() for each in tensors.values()])
    shaped = (piece.view(each.shape) for piece, each in zip(pieces, tensors.values(), strict=True))
    return dict(zip(tensors, shaped, strict=True))


def whole_rows(lengths: list[int]) -> Rows:
    return Rows([list(range(length)) for length in lengths])


def spans(count: int, size: int) -> list[slice]:
    """Cut ``range(count)`` into nearly equal slices of at most ``size`` (at least one)."""
    pieces = -(-count // max(1, int(size)))
    return [slice(i * count // pieces, (i + 1) * count // pieces) for i in range(pieces)]


def pad_ids(sequences: list[list[int]]) -> torch.Tensor:
    """Pad on the right, where a causal model needs no mask and positions stay as they are."""
    length = max(len(ids) for ids in sequences)
    return torch.tensor([ids + [0] * (length - len(ids)) for ids in sequences], device="cpu")
