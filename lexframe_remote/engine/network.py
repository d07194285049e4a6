"""The model as the engine sees it: embedding, blocks and head, found by the family's paths."""

from __future__ import annotations

from typing import Any

import torch

from .layers.opened import Block, call
from .layers.shortcuts import head, quicker_part
from .rows import Rows, spans

GPTJ_ROTARY_BASE = 10_000.0


class Network:
    def __init__(self, model: Any, request: dict[str, Any]) -> None:
        self.model = model
        self.architecture = dict(request["architecture"])
        self.limits = request["limits"]
        self.typical = request.get("typical", {})
        self.lenses = request.get("lenses", {})
        self.depth = self.architecture["depth"]
        self.width = self.architecture["width"]
        # Learnt from activations: in the sandbox the model's own attributes are wrong.
        self.dtype = torch.float32
        self.devices: dict[int, torch.device] = {}
        self._rotary: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}

    def module(self, name: str) -> Any:
        return self.model.get(self.architecture["paths"][name])

    def layer_module(self, layer: int, path: str = "") -> Any:
        block = self.module("blocks")[layer - 1]
        return block.get(path) if path else block

    def reader_of(self, layer: int) -> Any:
        """The module whose input is the state after ``layer``."""
        return self.module("final_norm") if layer == self.depth else self.layer_module(layer + 1)

    def block(self, layer: int, length: int, modules_only: bool = False) -> Block:
        """Layer ``layer``, ready for positions below ``length``. Gradients need its modules."""
        paths = self.architecture["parts"]
        parts = {role: self.layer_module(layer, path) for role, path in paths.items()}
        for role, envoy in [] if modules_only else list(parts.items()):
            parts[role] = quicker_part(role, envoy, self.architecture) or envoy
        settings = dict(self.architecture["layers"][layer - 1])
        settings["score_cap"] = self.architecture["score_cap"]
        rotary = self._rotary_tables(settings["rotary"], length, self.devices[layer])
        return Block(parts, self.architecture, settings, rotary, self.limits)

    def embed(self, ids: torch.Tensor, rows: Rows) -> torch.Tensor:
        """[B, T] -> layer 0 as [1, N, d]."""
        device = self.devices[0]
        x = self.module("embedding")(rows.take(ids)[None].to(device))
        if "position_embedding" in self.architecture["paths"]:
            positions = rows.index("position", x)[None].clone()
            x = x + self.module("position_embedding")(positions).to(x.device)
        return x.to(device)

    def logits(self, x: torch.Tensor, buffers: dict[str, Any] | None = None) -> torch.Tensor:
        """[..., d] -> float32 [..., V], before any soft cap."""
        x = call(self.module("final_norm"), x.to(self.devices[self.depth], self.dtype))
        quicker = head(self.module("head"), x, buffers)
        return call(self.module("head"), x).float() if quicker is None else quicker

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        cap = self.architecture["logit_cap"]
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        return self.capped(logits).log_softmax(-1)

    def logits_in_chunks(self, x: torch.Tensor) -> Any:
        """Yield the logits of [..., d], flattened, a bounded number of rows at a time."""
        flat = x.reshape(-1, self.width)
        for at in spans(len(flat), self.limits["head_rows"]):
            yield self.logits(flat[at])

    def _rotary_tables(self, kind: str | None, length: int, device: torch.device) -> Any:
        """Cosines and signed sines, [T, rotated width]."""
        if kind is None:
            return None
        key = (kind, device)
        if key not in self._rotary or len(self._rotary[key][0]) < length:
            positions = torch.arange(length, device=device)
            if self.architecture["rotary_pairs"]:
                cos, sin = self._paired_tables(positions)
            else:
                sample = torch.zeros(1, 1, 1, dtype=self.dtype, device=device)
                by_type = (kind,) if self.architecture["rotary_by_layer_type"] else ()
                cos, sin = self.module("rotary")(sample, positions[None], *by_type)
                cos, sin = cos[0].to(device), sin[0].to(device, copy=True)
                sin[:, : sin.shape[1] // 2] *= -1
            self._rotary[key] = (cos, sin)
        return self._rotary[key]

    def _paired_tables(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """GPT-J keeps its tables in a buffer, which the sandbox does not have."""
        width = self.architecture["rotary_pairs"]
        exponents = torch.arange(0, width, 2, device=positions.device) / width
        angles = positions[:, None] / GPTJ_ROTARY_BASE**exponents
        cos = angles.cos().repeat_interleave(2, dim=1)
        sin = torch.stack([-angles.sin(), angles.sin()], dim=-1).flatten(1)
        return cos.to(self.dtype), sin.to(self.dtype)
