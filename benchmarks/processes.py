"""One process of one core against two, under torchrun, and two that are killed and resumed.

Exits with status 1 if the files differ, or if two are less than 1.7 times as quick.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from shared import TEST_TEXT, print_header, print_row

PROMPTS, WORDS, STRIDE = 400, 10, 4
FLOOR = 1.7
TURNS = 3
COMMAND = ["-m", "lexframe_remote_cli", "read", "--input", "prompts.txt", "--quiet", "--json"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def start(folder: Path, name: str, launcher: list[str], *more: str) -> subprocess.Popen[bytes]:
    files = ["--csv", f"{name}.csv", "--summary-csv", f"{name}.summary"]
    with open(folder / f"{name}.json", "wb") as lines, open(folder / f"{name}.log", "ab") as log:
        return subprocess.Popen(
            [sys.executable, *launcher, *COMMAND, *files, *more],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=lines,
            stderr=log,
        )


def seconds_of(folder: Path, name: str, launcher: list[str], *more: str) -> float:
    began = time.monotonic()
    if start(folder, name, launcher, *more).wait():
        sys.exit((folder / f"{name}.log").read_text())
    return time.monotonic() - began


def main() -> int:
    words = TEST_TEXT.read_text(encoding="utf-8").split()
    prompts = [" ".join(words[STRIDE * i : STRIDE * i + WORDS]) for i in range(PROMPTS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "prompts.txt").write_text(prompts[0], encoding="utf-8")
        seconds_of(folder, "warm", [])  # for the calibration
        (folder / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
        times: dict[str, list[float]] = {"one": [], "two": []}
        for _ in range(TURNS):  # so that a busy moment of the machine falls on both
            times["one"].append(seconds_of(folder, "one", []))
            times["two"].append(seconds_of(folder, "two", TORCHRUN))
        launcher = start(folder, "resumed", TORCHRUN)
        time.sleep(0.7 * min(times["two"]))
        psutil.Process(launcher.pid).children()[-1].kill()
        assert launcher.wait() and not (folder / "resumed.csv").exists()
        times["resumed"] = [seconds_of(folder, "resumed", TORCHRUN, "--resume")]
        written = {
            run: [(folder / f"{run}.{kind}").read_bytes() for kind in ("csv", "summary", "json")]
            for run in times
        }
    print_header(f"{PROMPTS} prompts", "Seconds", "The same bytes as one process")
    for run, taken in times.items():
        print_row(run, ", ".join(f"{each:.0f}" for each in taken), written[run] == written["one"])
    ratio = statistics.median(times["one"]) / statistics.median(times["two"])
    print(f"\nBy the medians, two are {ratio:.2f} times as quick as one.")
    are_same = all(each == written["one"] for each in written.values())
    return 0 if are_same and ratio >= FLOOR else 1


if __name__ == "__main__":
    raise SystemExit(main())
