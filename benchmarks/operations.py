"""The floating-point operations in the matrix products that a result needs, for a gated MLP."""

from __future__ import annotations

from typing import Any


class Operations:
    """A product costs two operations for each weight and row."""

    def __init__(self, config: Any) -> None:
        self.width, self.depth = config.hidden_size, config.num_hidden_layers
        key_width = self.width * config.num_key_value_heads // config.num_attention_heads
        self.square = 2 * self.width**2  # the query, the output, or typical attention
        self.keys = 4 * self.width * key_width
        self.mlp = 6 * self.width * config.intermediate_size
        self.head = 2 * self.width * config.vocab_size

    def layer(self, prefix: float) -> float:
        """One row, attending to ``prefix`` positions."""
        return 2 * self.square + self.keys + self.mlp + 4 * self.width * prefix

    def forward(self, length: int) -> float:
        return length * self.depth * self.layer(length / 2)

    def prefixes(self, length: int, start: int, order: int) -> float:
        """Stream i is true for its first i layers, and is not read after its last order - i."""
        layers = max(0, self.depth - start - order)
        each = [self.square + self.keys + self.mlp] + [self.layer(length / 2)] * (order - 1)
        return (length - 1) * layers * sum(each)

    def reading(self, length: int, order: int, every_position: bool) -> float:
        rows, prefix = (length, length / 2) if every_position else (1, length)
        total = self.forward(length) + rows * self.head
        for start in range(self.depth + 1):
            if layers := max(0, self.depth - start - order):
                total += self.prefixes(length, start, order)
                total += rows * (layers * self.layer(prefix) + self.head)
        return total

    def attribution(self, length: int) -> float:
        """Order 1, with four rows from each layer. One token's coefficient needs no whole head."""
        return self.forward(length) + sum(
            self.prefixes(length, start, 1) + 4 * (self.depth - start) * self.layer(length)
            for start in range(1, self.depth + 1)
        )

    def basis(self, length: int, start: int) -> float:
        """Order 1: a backward row for each coordinate, then the normal equations."""
        jacobian = (1 + self.width) * (self.depth - start) * self.layer(length)
        return self.forward(length) + self.prefixes(length, start, 1) + jacobian + 2 * self.width**3

    def calibration(self, sequences: int) -> float:
        """The forward pass and two moments. The solves, in float64, are not counted."""
        return sequences * (self.forward(128) + 128 * self.depth * 2 * self.square)
