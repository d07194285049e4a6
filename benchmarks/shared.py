"""What the benchmarks share: the model, the peer, timing and printing."""

from __future__ import annotations

import ctypes
import importlib
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import lexframe_remote as lfr
from lexframe_remote.resolving.corpus import bundled_text

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEST_TEXT = Path(lfr.__file__).parent / "data" / "held_out" / "prose.txt"
CALIBRATION_SEQUENCES = 32

transformers.logging.disable_progress_bar()
sys.path.append(str(Path(__file__).parent.parent / "tests"))
sandbox = importlib.import_module("pretend_sandbox")


@dataclass
class Case:
    """``difference`` takes our answer and the peer's, and is relative to the peer's size.

    The peer is the authors' package, unless the name says otherwise.
    """

    name: str
    ours: Callable[[], Any]
    peers: Callable[[], Any]
    difference: Callable[[Any, Any], float] | None
    operations: float | None = None
    floor: float | None = None
    prepare: Callable[[], Any] = lambda: None  # before each turn, and not timed


def relative(ours: Any, peers: Any) -> float:
    return float(np.abs(ours - peers).mean() / np.abs(peers).mean())


def load(name: str = MODEL, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def open_frame(model: Any, tokenizer: Any) -> lfr.LexFrame:
    frame = lfr.LexFrame(model, tokenizer=tokenizer, progress=False)
    frame.calibrate(calibration_text(tokenizer), sequences=CALIBRATION_SEQUENCES)
    return frame


def open_peer(model: Any, tokenizer: Any, order: int | str, cache: bool = True) -> Any:
    """The authors' package, calibrated on the same text."""
    import lexframe

    from lexframe_remote.support.storage import cache_folder

    where = {"cache": cache, "cache_dir": str(cache_folder("peer")), "progress": False}
    peer = lexframe.LexFrame(model, tokenizer, order=order)
    return peer.init([calibration_text(tokenizer)], size=CALIBRATION_SEQUENCES, **where)


def calibration_text(tokenizer: Any) -> str:
    return first_tokens(tokenizer, bundled_text(), 128 * CALIBRATION_SEQUENCES + 8)


def prompt_of(tokenizer: Any, length: int) -> str:
    return first_tokens(tokenizer, TEST_TEXT.read_text(encoding="utf-8"), length)


def first_tokens(tokenizer: Any, text: str, count: int) -> str:
    return tokenizer.decode(tokenizer(text, verbose=False).input_ids[:count])


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def seconds_and_peak(work: Callable[[], Any]) -> tuple[float, Any, int]:
    """With the most bytes that the process gained meanwhile. Needs Linux."""

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])

    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide part of the peak
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    return *seconds(work), resident("VmHWM") - before


def print_row(*cells: Any) -> None:
    """A row of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
