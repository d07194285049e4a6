"""Our time beside the authors' package, on the same weights, text, threads and inputs.

Exits with status 1 if the answers disagree or a floor is missed.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from circuits import circuit_cases, sweeps_by_size
from operations import Operations
from reading_on import memory_over_requests, reading_on_cases
from recording import memory_of_examples, recording_cases
from shared import (
    CALIBRATION_SEQUENCES,
    Case,
    calibration_text,
    load,
    open_frame,
    open_peer,
    print_header,
    print_row,
    prompt_of,
    relative,
    seconds,
)

import lexframe_remote as lfr
from lexframe_remote.engine.cpu import linear

TOLERANCE = 0.08
BASIS_LAYER = 15
# Short work takes more turns, since one busy moment is a large share of it.
LEAST_SECONDS = 30
HEADER = (
    "Work",
    "Ours (s)",
    "Peer (s)",
    "Ratio",
    "Floor",
    "Difference",
    "GFLOP",
    "Share of the matrix rate (GFLOP/s)",
)


@torch.no_grad()
def matrix_rate(dtype: torch.dtype, device: str) -> float:
    """The best rate of any product tried, in operations a second."""
    rates = []
    for rows, inputs, outputs in ((512, 576, 1536), (2048, 576, 1536), (1024, 1024, 1024)):
        x, weight = (torch.randn(n, inputs, dtype=dtype, device=device) for n in (rows, outputs))
        products = [lambda x=x, weight=weight: x @ weight.T]
        if device == "cpu" and dtype == torch.float32:
            products.append(lambda x=x, weight=weight: linear(x, weight))
        best = min(seconds(product)[0] for product in products for _ in range(12))
        rates.append(2 * rows * inputs * outputs / best)
    return max(rates)


def reading(frame: Any, peer: Any, length: int, order: int, every: bool, floor: Any = None) -> Case:
    text = prompt_of(frame.tokenizer, length)
    return Case(
        f"Read {'all' if every else 'the last'} of {length} tokens, order {order}",
        lambda: frame.read(text, order=order, positions="all" if every else -1).kl,
        lambda: peer.view(text, k=5, positions=None if every else [length - 1]).kl,
        relative,
        Operations(frame.model._module.config).reading(length, order, every),
        floor,
    )


def main_cases(frame: Any, peer: Any, model: Any) -> list[Case]:
    tokenizer, count = frame.tokenizer, Operations(model.config)
    short, tokens = prompt_of(tokenizer, 32), [" Paris", " sea"]

    def basis_difference(_: Any, peers: torch.Tensor) -> float:
        ours = frame.basis(short, tokens, layers=[BASIS_LAYER], solver="lsmr").vectors[0]
        return relative(ours, peers.float().cpu().numpy().reshape(-1, *ours.shape)[-1])

    def calibrate() -> Any:
        text = calibration_text(tokenizer)
        return frame.calibrate(text, sequences=CALIBRATION_SEQUENCES, cache=False)

    return [
        reading(frame, peer, 128, 1, every=False, floor=3.8),
        reading(frame, peer, 128, 1, every=True, floor=1.5),
        Case(
            "Attribute all three parts, 32 tokens",
            lambda: frame.attribute(short).effects,
            lambda: np.stack([peer.attr(short, part)[:, -1] for part in (None, "attn", "mlp")], 1),
            relative,
            count.attribution(32),
            9,
        ),
        Case(
            "Basis of 2 tokens at one layer, 32 tokens",
            lambda: frame.basis(short, tokens, layers=[BASIS_LAYER]),
            lambda: peer.view(short, layers=BASIS_LAYER).basis(tokens),
            basis_difference,
            count.basis(32, BASIS_LAYER),
            8,
        ),
        Case(
            "Steer the runner-up by fisher at layer 15, beside our basis",
            lambda: frame.steer(short, layer=BASIS_LAYER, direction="fisher"),
            lambda: frame.steer(short, layer=BASIS_LAYER),
            None,
            floor=1,
        ),
        Case(
            "Calibrate on 32 sequences of 128 tokens",
            calibrate,
            lambda: open_peer(model, tokenizer, 1, cache=False),
            None,  # the readings compare the two calibrations
            count.calibration(CALIBRATION_SEQUENCES),
            1,
        ),
    ]


def saving_cases(frame: Any, peer: Any, model: Any) -> list[Case]:
    text, ids = (
        prompt_of(frame.tokenizer, 128),
        frame.tokenize(prompt_of(frame.tokenizer, 1700)).ids,
    )
    apart = [ids[102 * i : 102 * (i + 1)].tolist() for i in range(16)]
    alike = [apart[0][:96] + each[96:] for each in apart]
    start = torch.tensor(ids[None, :64], device=model.device)
    quick = partial(frame.read, text, method="quick")
    return [
        Case(
            "Quick, the last of 128 tokens, beside our order 1",
            quick,
            partial(frame.read, text),
            None,
            None,
            2.5,
        ),
        Case(
            "Quick, all of 128 tokens",
            partial(quick, positions="all"),
            partial(peer.view, text, k=5),
            None,
            None,
            1.8,
        ),
        Case(
            "16 prompts of 102 tokens with 96 in common, beside ours with none",
            lambda: frame.read_many(alike)[0].kl,
            lambda: frame.read_many(apart)[0].kl,
            relative,
            None,
            4.3,
        ),
        Case(
            "Generate 100 tokens after 64, beside transformers",
            lambda: frame.generate(ids[:64], max_new_tokens=100).ids,
            lambda: model.generate(start, max_new_tokens=100, do_sample=False, pad_token_id=0)[
                0, 64:
            ],
            lambda ours, peers: float(ours.tolist() != peers.tolist()),
            None,
            0.7,
        ),
    ]


def patching_by_length(frame: Any) -> None:
    """The source differs at its second token, so that nearly every position must run."""
    ids = frame.tokenize(prompt_of(frame.tokenizer, 400)).ids.tolist()
    print_header("Patch with heads", "Tokens", "Seconds")
    for name, where, lengths in [
        ("The last position, every layer", {"positions": -1}, (20, 40, 200, 400)),
        ("Every position, layers 10 and 20", {"layers": [10, 20]}, (8, 16, 32, 80)),
    ]:
        for length in lengths:
            source = [ids[0], 5, *ids[2:length]]
            work = partial(frame.patch, ids[:length], source=source, heads=True, **where)
            print_row(name, length, seconds(work)[0])


def race(case: Case, measure_rate: Callable[[], float], repeats: int) -> bool:
    """The two and the rate take turns, so that a busy moment of the machine falls on all."""
    turns: list[Any] = []
    while len(turns) < repeats or sum(a[0] + b[0] for a, b, _ in turns) < LEAST_SECONDS:
        case.prepare()
        turns.append((seconds(case.ours), seconds(case.peers), measure_rate()))
    ours, peers = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    rate = statistics.median(turn[2] for turn in turns)
    difference = case.difference(turns[-1][0][1], turns[-1][1][1]) if case.difference else None
    holds = peers / ours >= (case.floor or 0) and (difference is None or difference < TOLERANCE)
    print_row(
        case.name + ("" if holds else " (MISSED)"),
        ours,
        peers,
        peers / ours,
        case.floor or "",
        "" if difference is None else f"{100 * difference:.2g}%",
        round(case.operations / 1e9) if case.operations else "",
        f"{case.operations / ours / rate:.0%} of {rate / 1e9:.0f}" if case.operations else "",
    )
    return holds


def batch_against_loop(frame: Any) -> None:
    ids, random = frame.tokenize(prompt_of(frame.tokenizer, 2000)).ids, np.random.default_rng(0)
    prompts = [ids[20 * i : 20 * i + random.integers(3, 17)] for i in range(100)]
    batch, _ = seconds(lambda: frame.read_many(prompts))
    loop, _ = seconds(lambda: [frame.read(prompt) for prompt in prompts])
    print(f"\n100 prompts of 3 to 16 tokens: read_many {batch:.1f} s, a loop {loop:.1f} s")
    pairs = [lfr.Prompt(ids, source=[5, *ids[1:]], target=lfr.Contrast(7, 8)) for ids in prompts]
    for method in ("direct", "order1"):
        tenth, batch = (
            seconds(partial(frame.attribute_many, some, method=method))[0]
            for some in (pairs[:10], pairs)
        )
        loop = sum(seconds(partial(frame.attribute, each, method=method))[0] for each in pairs)
        print(
            f"Pairs, {method}: attribute_many {batch:.1f} s, a loop {loop:.1f} s; ten {tenth:.1f} s"
        )
    thousand, _ = seconds(partial(frame.attribute_many, pairs * 10, method="direct"))
    print(f"1,000 pairs, direct: {thousand:.1f} s")


def routes_side_by_side(frame: Any, repeats: int) -> None:
    general = lfr.LexFrame(
        frame.model, calibration=frame.calibration, route="general", progress=False
    )
    general.read("Warm up")
    long, short = (prompt_of(frame.tokenizer, length) for length in (128, 32))
    print_header("Work", "Opened (s)", "General (s)", "Ratio")
    for name, work in {
        "Read the last of 128 tokens": lambda f: f.read(long),
        "Read all of 128 tokens": lambda f: f.read(long, positions="all"),
        "Attribute all three parts, 32 tokens": lambda f: f.attribute(short),
        "Basis of 2 tokens at one layer, 32 tokens": lambda f: f.basis(
            short, [5, 6], layers=BASIS_LAYER
        ),
    }.items():
        turns = [
            [seconds(partial(work, each))[0] for each in (frame, general)] for _ in range(repeats)
        ]
        opened, slower = map(statistics.median, zip(*turns, strict=True))
        print_row(name, opened, slower, slower / opened)


def race_in_bfloat16(calibration: lfr.Calibration, device: str, repeats: int) -> None:
    """The answers are not compared, since the two round at different places."""
    model, tokenizer = load(dtype=torch.bfloat16, device=device)
    frame = lfr.LexFrame(model, tokenizer=tokenizer, calibration=calibration, progress=False)
    peer = open_peer(load(dtype=torch.bfloat16, device=device)[0], tokenizer, 1)
    frame.read("Warm up"), peer.view("Warm up")
    rate = partial(matrix_rate, torch.bfloat16, device)
    is_emulated = rate() < matrix_rate(torch.float32, device) / 2
    print("\nbfloat16, emulated" if is_emulated else "\nbfloat16")
    print_header(*HEADER)
    for every in (False, True):
        case = reading(frame, peer, 16 if is_emulated else 128, 1, every)
        race(replace(case, difference=None), rate, repeats)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        default=[
            "floors",
            "savings",
            "circuits",
            "activations",
            "more",
            "page",
            "batch",
            "sweeps",
            "patch",
            "routes",
            "bfloat16",
        ],
    )
    parser.add_argument("--repeats", type=int, default=3, help="of each case")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model, tokenizer = load(device=options.device)
    frame = open_frame(model, tokenizer)
    twin = load(device=options.device)[0]  # free of nnsight's wrappers, which would slow the peer
    peer, rate = open_peer(twin, tokenizer, 1), partial(matrix_rate, torch.float32, options.device)
    frame.read("Warm up"), peer.view("Warm up")
    print(f"float32, {torch.get_num_threads()} threads")
    print_header(*HEADER)
    cases = main_cases(frame, peer, twin) if "floors" in options.parts else []
    if "savings" in options.parts:
        cases += saving_cases(frame, peer, twin)
    if "circuits" in options.parts:
        cases += circuit_cases(frame, twin)
    if "activations" in options.parts:
        cases += recording_cases(frame, twin)
    if "more" in options.parts:
        cases += [reading(frame, peer, 16, 1, every) for every in (False, True)]
        cases.append(reading(frame, open_peer(twin, tokenizer, 2), 128, 2, every=False))
    held = [race(case, rate, options.repeats) for case in cases]
    if "activations" in options.parts:
        held.append(memory_of_examples())
    if "page" in options.parts:
        with reading_on_cases(frame, twin) as cases:
            held += [race(case, rate, options.repeats) for case in cases]
        memory_over_requests(frame)
    if "batch" in options.parts:
        batch_against_loop(frame)
    if "sweeps" in options.parts:
        sweeps_by_size(frame)
    if "patch" in options.parts:
        patching_by_length(frame)
    if "routes" in options.parts:
        routes_side_by_side(frame, options.repeats)
    if "bfloat16" in options.parts:
        race_in_bfloat16(frame.calibration, options.device, options.repeats)
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
