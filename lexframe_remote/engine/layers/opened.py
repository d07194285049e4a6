"""One layer, opened up so that the attention's keys and values can come from another stream.

    y = attention_norm(x)      a = attention(y)      x_next = finish(x, a)

The parts are callables by role: the model's own modules, or plain copies for derivatives.
"""

from __future__ import annotations

from typing import Any

import torch

from ..rows import Rows, spans
from .attention import attend


class Block:
    def __init__(
        self,
        parts: dict[str, Any],
        architecture: dict[str, Any],
        layer: dict[str, Any],
        rotary: tuple[torch.Tensor, torch.Tensor] | None,
        limits: dict[str, int],
    ) -> None:
        self.parts = parts
        self.architecture = architecture
        self.layer = layer
        self.rotary = rotary
        self.limits = limits

    def apply(self, role: str, x: torch.Tensor) -> torch.Tensor:
        """Call a part, or pass ``x`` through where the family has none in that role."""
        return call(self.parts[role], x) if role in self.parts else x

    def project(self, y: torch.Tensor, rows: Rows, queries: bool = True) -> tuple[Any, Any, Any]:
        """[S, N, d] -> queries (or None), keys and values by head, normed and rotated."""
        width = self.architecture["head_width"]
        if self.architecture["fused_projection"] == "by_head":
            q, k, v = self.apply("qkv", y).unflatten(-1, (-1, 3, width)).unbind(-2)
        elif self.architecture["fused_projection"] == "by_role":
            q, k, v = self.apply("qkv", y).unflatten(-1, (3, -1, width)).unbind(-3)
        else:
            q = self._by_head("query", y) if queries else None  # type: ignore[assignment]
            k = self._by_head("key", y)
            v = self.apply("value", y).unflatten(-1, (-1, width))
        return self._rotate(q, rows) if queries else None, self._rotate(k, rows), v

    def attention(self, own: Any, prefix: Any, rows: Rows) -> torch.Tensor:
        """The attention module's output, for rows that read ``prefix``."""
        return self.apply("output", attend(own, prefix, rows, self.layer, self.limits["scores"]))

    def self_attention(self, y: torch.Tensor, rows: Rows) -> torch.Tensor:
        """The attention module's output as the model computes it, for whole sequences."""
        q, k, v = self.project(y, rows)
        return self.attention((q, k, v), (rows.pad(k), rows.pad(v)), rows)

    def attention_alone(self, y: torch.Tensor) -> torch.Tensor:
        """The attention module's output for a row that sees only itself."""
        width, heads = self.architecture["head_width"], self.architecture["heads"]
        if self.architecture["fused_projection"]:
            v = self.project(y, Rows([[0] * y.shape[1]]), queries=False)[2]
        else:
            v = self.apply("value", y).unflatten(-1, (-1, width))
        return self.apply("output", v.repeat_interleave(heads // v.shape[2], dim=2).flatten(2))

    def finish(self, x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
        """The layer's output, from its input and the attention module's output."""
        return self.finish_from_write(x, self.apply("attention_post_norm", a.to(x.dtype)))

    def finish_from_write(self, x: torch.Tensor, attention_write: torch.Tensor) -> torch.Tensor:
        middle = x + attention_write
        source = (x if self.architecture["parallel"] else middle).reshape(1, -1, x.shape[-1])
        pieces = [self._mlp_write(source[:, at]) for at in self._chunks(source.shape[1])]
        write = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
        write = write.view_as(middle)
        return middle + write if middle.requires_grad else middle.add_(write)

    def head_writes(self, mixed: torch.Tensor, a: torch.Tensor, heads: list[int]) -> torch.Tensor:
        """[N, H * D] and the output [N, d] that it gave -> each head's write, [heads, N, d]."""
        owner = (
            torch.arange(mixed.shape[-1], device=mixed.device) // self.architecture["head_width"]
        )
        chosen = torch.tensor([*heads, -1], device=mixed.device)  # -1 leaves the bias alone
        shares = self.apply("output", mixed * (owner == chosen[:, None, None]))
        shares = shares[:-1] - shares[-1]
        if "attention_post_norm" not in self.parts:
            return shares
        # Undo the scale that the norm gives to a share, and put in the one it gave to the sum.
        rescale = self._root_mean_square(shares) / self._root_mean_square(a)
        return (self.apply("attention_post_norm", shares) * rescale).to(a.dtype)

    def _root_mean_square(self, x: torch.Tensor) -> torch.Tensor:
        return (x.float().square().mean(-1, keepdim=True) + self.architecture["epsilon"]).sqrt()

    def _chunks(self, count: int) -> list[slice]:
        return spans(count, self.limits["mlp_rows"])

    def _mlp_write(self, x: torch.Tensor) -> torch.Tensor:
        return self.apply("mlp_post_norm", self.apply("mlp", self.apply("mlp_norm", x)))

    def _by_head(self, role: str, y: torch.Tensor) -> torch.Tensor:
        shape = (-1, self.architecture["head_width"])
        projected = self.apply(role, y)
        if self.architecture["norms_each_head"]:
            return self.apply(role + "_norm", projected.unflatten(-1, shape))
        return self.apply(role + "_norm", projected).unflatten(-1, shape)

    def _rotate(self, x: torch.Tensor, rows: Rows) -> torch.Tensor:
        if self.rotary is None:
            return x
        cos, sin = (table[rows.index("position", table), None] for table in self.rotary)
        width = cos.shape[-1]
        turned = x[..., :width]
        if self.architecture["rotary_pairs"]:
            partner = turned.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partner = turned.roll(width // 2, dims=-1)
        if x.requires_grad or x.dtype != torch.float32:  # rounded as the model rounds it
            turned = (turned * cos + partner * sin).to(x.dtype)
        else:
            turned = partner.mul_(sin).addcmul_(turned, cos)
        return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)


def call(module: Any, x: torch.Tensor) -> torch.Tensor:
    """Call a module on ``x`` alone: a view would cross the sandbox with its whole storage."""
    is_view = not x.requires_grad and x.untyped_storage().nbytes() > x.numel() * x.element_size()
    if is_view and hasattr(module, "_module"):
        x = x.clone()
    return module(x).to(x.device, x.dtype)
