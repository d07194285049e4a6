"""What the benchmarks share: the model, the peer, timing and printing."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import lexframe_remote as lfr
from lexframe_remote.text.corpus import bundled_text

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEST_TEXT = Path(lfr.__file__).parent / "data" / "held_out" / "prose.txt"
CALIBRATION_SEQUENCES = 32

transformers.logging.disable_progress_bar()
sys.path.append(str(Path(__file__).parent.parent / "tests"))
sandbox = importlib.import_module("pretend_sandbox")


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


def print_row(*cells: Any) -> None:
    """A row of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
