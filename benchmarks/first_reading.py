"""The first hosted reading, calibration included. It needs the test server: `make bench-first`.

"true" is a random OLMo 3 of true width and three layers. "thin" has d = 256 and twelve layers, and
is timed beside a local calibration.
"""

from __future__ import annotations

import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from shared import MODEL, print_header, print_row, seconds

import lexframe_remote as lfr
from lexframe_remote.models import limits

SIZES = {
    "true": {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "vocab_size": 100278,
        "num_hidden_layers": 3,
    },
    "thin": {
        "hidden_size": 256,
        "intermediate_size": 256,
        "vocab_size": 49152,
        "num_hidden_layers": 12,
        "num_attention_heads": 4,
    },
}
PROMPT = "The Eiffel Tower is located in the city of"


def socket_bytes() -> int:
    """As the test server has counted them."""
    counts = Path(os.environ["NDIF_CPU_TRAFFIC"])
    return sum(map(int, counts.read_text().split())) if counts.exists() else 0


def main(size: str, folder: str) -> None:
    assert os.environ["NDIF_HOST"].startswith("http://127.0.0.1:"), "run it with make bench-first"
    config = transformers.Olmo3Config(**SIZES[size], eos_token_id=None, pad_token_id=None)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        folder
    )
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    os.environ["LEXFRAME_HOME"] = f"{folder}/cache"
    # The share of the upload that these layers would have among 32.
    upload = limits.DEFAULT_UPLOAD * config.num_hidden_layers // 32
    frame = lfr.LexFrame(folder, remote=True, upload_budget=upload)
    server = frame._backend.server
    steps = {
        "Starting the model, and the check": lambda: frame.read("a", method="logit"),
        "Calibration": lambda: frame.calibrate(sequences=128 if size == "thin" else None),
        "Reading": lambda: frame.compare(PROMPT),
    }
    print_header(
        f"{config.num_hidden_layers} layers", "Jobs", "Seconds", "Socket (MB)", "Upload (MB)"
    )
    for name, work in steps.items():
        before = server.requests, socket_bytes(), server.uploaded_bytes
        taken = seconds(work)[0]
        sizes = (socket_bytes() - before[1], server.uploaded_bytes - before[2])
        print_row(
            name,
            server.requests - before[0],
            f"{taken:.1f}",
            *(f"{each / 1e6:.1f}" for each in sizes),
        )
    if size == "thin":
        local = lfr.LexFrame(folder, rank=frame.calibration.rank, progress=False)
        local.read("a", method="logit")
        print(f"\nCalibrating here: {seconds(lambda: local.calibrate(sequences=128))[0]:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place:
        main(sys.argv[1], place)
