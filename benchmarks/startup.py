"""Where the time of a warm `lexframe read` goes."""

from __future__ import annotations

import gc
import importlib
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

PROMPT = "The Eiffel Tower is located in the city of"


def step(name: str, work: Callable[[], Any]) -> Any:
    began = time.perf_counter()
    result = work()
    print(f"| {name} | {time.perf_counter() - began:.2f} |")
    return result


def command(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "lexframe_remote_cli", *arguments], capture_output=True)


if __name__ == "__main__":
    command("read", PROMPT)  # fills the caches
    print("| Step | Seconds |\n| --- | --- |")
    step("`lexframe --help`", lambda: command("--help"))
    step("An error in the arguments", lambda: command("read", "x", "--order", "one"))
    step("`lexframe read`, in all", lambda: command("read", PROMPT))
    gc.set_threshold(200_000, 20, 100)  # as the command does
    step("Importing torch", lambda: importlib.import_module("torch"))
    libraries = ("nnsight", "nnsight.modeling.transformers", "transformers.pipelines")
    step(
        "Importing transformers and nnsight", lambda: list(map(importlib.import_module, libraries))
    )
    ours = step("Importing ours", lambda: importlib.import_module("lexframe_remote.frame"))
    frame = step("Configuration and tokenizer", ours.LexFrame)
    step("Weights", lambda: frame.model)
    step("The weights' fingerprint", lambda: frame.fingerprint)
    step("Finding and loading the calibration", lambda: frame.calibration)
    step("The engine's check of itself", lambda: frame.read("a", method="logit", layers=0))
    step("The three readings", lambda: frame.compare(PROMPT))
