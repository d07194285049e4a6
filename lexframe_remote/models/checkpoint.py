"""A checkpoint's size and dtype. A configuration may omit the one, and quantisation hides both."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import huggingface_hub
import torch
from safetensors import SafetensorError, safe_open

from .hub import Source

if TYPE_CHECKING:
    from transformers import PretrainedConfig

DTYPE_NAMES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# For a quantised checkpoint whose files cannot be seen. Scales and unpacked tables add a quarter.
BITS_BY_METHOD, UNPACKED_FACTOR = {"mxfp4": 4, "awq": 4, "gptq": 4}, 1.25


class Checkpoint:
    def __init__(self, source: Source, config: PretrainedConfig, parameters: int) -> None:
        self.source, self.config, self.parameters = source, config, parameters
        self.quantisation = dict(getattr(config, "quantization_config", None) or {})
        self.is_quantised = bool(self.quantisation)

    def size(self) -> int:
        """In bytes, from its files wherever the configuration does not tell."""
        if not self.is_quantised:
            return self.parameters * getattr(torch, self.dtype()).itemsize
        method = self.quantisation.get("quant_method")
        bits = self.quantisation.get("bits") or BITS_BY_METHOD.get(str(method), 8)
        return self._file_bytes or int(self.parameters * bits / 8 * UNPACKED_FACTOR)

    def dtype(self) -> str:
        """Of its numbers, apart from the quantised ones."""
        if self.config.dtype:
            return str(self.config.dtype).removeprefix("torch.")
        if self._commonest_dtype:
            return self._commonest_dtype
        is_half = self.is_quantised or 0 < self._file_bytes < 3 * self.parameters
        return "bfloat16" if is_half else "float32"

    @cached_property
    def _commonest_dtype(self) -> str | None:
        counts: Counter[str] = Counter()
        for path in self.source.weight_files()[:1]:
            with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
                counts.update(file.get_slice(key).get_dtype() for key in list(file.keys()))
        return next(
            (DTYPE_NAMES[name] for name, _ in counts.most_common() if name in DTYPE_NAMES), None
        )

    @cached_property
    def _file_bytes(self) -> int:
        """0 if neither this machine nor the Hub says."""
        if files := self.source.weight_files():
            return sum(path.stat().st_size for path in files)
        with suppress(OSError, KeyError, ValueError):
            index = (self.source.folder / "model.safetensors.index.json").read_text()
            return int(json.loads(index)["metadata"]["total_size"])
        if self.source.commit is None:
            return 0
        with suppress(Exception):  # the download itself will say what is wrong with the Hub
            url = huggingface_hub.hf_hub_url(
                self.source.name, "model.safetensors", revision=self.source.commit
            )
            return huggingface_hub.get_hf_file_metadata(url, timeout=10).size or 0
        return 0
