"""The memory budget: what each kind of work costs, and so how much of it is done at once.

The client splits a call's memory into ``Limits``. Every further division is here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .checks.compare import cannot

if TYPE_CHECKING:
    from .types import Architecture, LayerShape, Limits

FLOAT32 = 4
# Float32 tensors of a stream's size that are alive at once inside a layer.
WORKING_COPIES = 12
# What a row takes in a stream, over what it takes in a prefix alone.
STREAM_OVER_PREFIX = 4
# The free part of the budget, over what streams may take of it.
STREAMS_IN_A_BUDGET = 3


class Budget:
    def __init__(self, limits: Limits, architecture: Architecture, runs_whole_layers: bool) -> None:
        self._limits, self._bytes = limits, limits["stream_bytes"]
        self._width, self._depth = architecture["width"], architecture["depth"]
        self._mlp_width, self._runs_whole_layers = architecture["mlp_width"], runs_whole_layers
        self._widest = max(self._width, architecture["heads_width"])
        self._heads = architecture["heads"]
        self.head_rows = limits["head_rows"]
        self.mlp_rows = limits["mlp_rows"]
        self.scores = limits["scores"]

    def has_room(self, size: int) -> bool:
        """For one array of this many bytes, beside the work of a layer."""
        return size <= self._bytes

    def require_room(self, size: int, what: str) -> None:
        """For an array that cannot be cut in pieces, and so may take all that is free."""
        if size > STREAMS_IN_A_BUDGET * self._bytes:
            raise cannot(
                f"{what} over this many tokens takes {size / 1e6:,.0f} MB, which passes the memory "
                "budget. Raise --memory-budget (memory_budget=), or shorten the prompt."
            )

    def row_bytes(self, streams: int = 0) -> int:
        """What one row keeps alive inside a layer. An MLP that we call takes its rows in pieces."""
        mlp_hidden = 3 * self._mlp_width * max(streams, 1) if self._runs_whole_layers else 0
        return FLOAT32 * (self._widest * (WORKING_COPIES + 2 * streams) + mlp_hidden)

    def stream_rows(self, streams: int = 1) -> int:
        """The rows of each stream that go through a layer together."""
        return min(self._bytes // self.row_bytes(streams), self._limits["stream_rows"])

    def rows(self, each: int = 1, streams: int = 0) -> int:
        """How many things of ``each`` rows fit, where a larger batch is always the quicker."""
        return self._bytes // (each * self.row_bytes(streams))

    def pass_sequences(self, length: int, kept_states: int = 0) -> int:
        """The sequences of one pass of the model's own, of which some layers' states are kept."""
        row = self.row_bytes() + FLOAT32 * (3 * self._mlp_width + kept_states * self._width)
        scores = 3 * FLOAT32 * self._heads * length
        return max(1, min(self._bytes // (row + scores), self._limits["stream_rows"]) // length)

    def weight_rows(self, width: int) -> int:
        """The rows of a weight that are recovered, or widened to float32, at once."""
        return self._limits["probe_numbers"] // width

    def mixer_sequences(self, shape: LayerShape, length: int) -> int:
        """The sequences that one call of the model's own mixer takes."""
        chunk = shape["mixer_chunk"]
        scores = 3 * FLOAT32 * shape["heads"] * length if chunk == 1 else 0
        each = -(-length // chunk) * chunk * (shape["mixer_bytes"] + scores)
        return max(1, min(self._bytes // each, self._limits["stream_rows"] // length))

    def taped_starts(self, cotangents: int, length: int) -> int:
        """The starting layers of one reverse pass, which keeps every layer's keys and values."""
        return self._bytes // (FLOAT32 * self._width * (3 * cotangents + 2 * self._depth * length))

    def copied_cotangents(self, shape: LayerShape, length: int, rows: int) -> int:
        """Those of one backward pass, where each has its own copy of the rows."""
        tokens = 2 if shape["side_by_side"] else max(length, shape["mixer_chunk"])
        mixer = 2 * tokens * shape["mixer_bytes"] + 4 * FLOAT32 * shape["heads"] * length
        kept_by_autograd = 2 * self.row_bytes() + mixer + 4 * FLOAT32 * self._mlp_width
        return self._bytes // (rows * kept_by_autograd)

    def batched_cotangents(self, starts: int, length: int, rows: int) -> int:
        """The same where they share the rows, and each has its own copy of the prefix."""
        each = 4 * FLOAT32 * starts * (self._width * length + 4 * rows * self._mlp_width)
        return max(1, self._bytes // each)

    def copies_with_gradients(self, tokens: int, layers: int) -> int:
        """The copies of a text in the model's own pass, when autograd keeps these layers."""
        each = tokens * layers * (self.row_bytes() + 3 * FLOAT32 * self._mlp_width)
        return max(1, min(self._width, 2 * self._bytes // each))
