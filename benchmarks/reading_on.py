"""Reading on, and the live page's first grid, which is asked of a real server on loopback."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import psutil
import torch
from shared import Case, print_header, print_row, prompt_of, relative

import lexframe_remote as lfr


@contextlib.contextmanager
def reading_on_cases(frame: lfr.LexFrame, model: Any) -> Iterator[list[Case]]:
    ids = frame.tokenize(prompt_of(frame.tokenizer, 128)).ids.tolist()
    reader, starts, prompt = frame.reader(), itertools.count(), list[int]()

    def another_prompt() -> None:
        start = next(starts) % 100
        prompt[:] = ids[start : start + 16]

    @torch.no_grad()
    def logit_lens() -> np.ndarray:
        tokens = torch.tensor([prompt], device=model.device)
        *inner, last = model.model(tokens, output_hidden_states=True).hidden_states
        states = torch.cat([model.model.norm(torch.cat(inner)), last])
        return model.lm_head(states).softmax(-1).topk(5).values.cpu().numpy()

    with importlib.import_module("live_page").serving(frame) as server:

        def first_grid() -> np.ndarray:
            server.client.post("/api/tokenize", json={"prompt": prompt})
            asked = {"prompt": prompt, "method": "logit", "positions": "all"}
            return np.array(server.client.post("/api/read?as=page", json=asked).json()["probs"])

        yield [
            Case(
                "One more token after 127 at order 1, beside our reading anew",
                lambda: reader(ids).kl,
                lambda: frame.read(ids).kl,
                relative,
                floor=5,
                prepare=lambda: reader(ids[:-1]),
            ),
            Case(
                "The page's first grid of 16 tokens, beside a plain logit lens",
                first_grid,
                logit_lens,
                relative,
                floor=1 / 3,
                prepare=another_prompt,
            ),
        ]


def memory_over_requests(frame: lfr.LexFrame, requests: int = 500) -> None:
    """Each has a new prompt, and they take turns among methods, edits and operations."""
    ids = frame.tokenize(prompt_of(frame.tokenizer, requests + 12)).ids.tolist()
    edits = {"edits": [{"kind": "Ablate", "layer": "9.mlp"}]}
    kinds = [
        ("read?as=page", {"method": "logit", "positions": "all"}),
        ("read?as=page", {}),
        ("read?as=page", edits),
        ("attribute?as=page", {"method": "direct", "heads": True}),
        ("attention?as=page", {"heads": "9.1"}),
    ]
    print_header("Requests", "Resident MB")
    with importlib.import_module("live_page").serving(frame) as server:
        for count, (path, options) in zip(range(1, requests + 1), itertools.cycle(kinds)):
            asked = {"prompt": ids[count : count + 4 + count % 8], **options}
            server.client.post(f"/api/{path}", json=asked).raise_for_status()
            if count % 100 == 0:
                print_row(count, round(psutil.Process().memory_info().rss / 1e6))
