"""Make a calibration, or find it in the cache."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..backends.base import Subject
from ..backends.hosted import RemoteSubject
from ..backends.local import LocalSubject
from ..errors import warn
from ..models import budget
from ..support.cache import discard, if_writable, locked, place
from ..support.selection import parse_rank, whole_number
from ..support.storage import digest
from ..text.halves import halves_of
from .calibration import Calibration, passages_of
from .sweeps import Progress, recall_calibration, sweep

USUAL_DISTINCT_SHARE = 0.8


def resolve_rank(rank: int | str, subject: Subject, upload_budget: int) -> int:
    if rank == "auto" and subject.is_remote:
        return budget.remote_rank(subject.width, subject.depth, upload_budget)
    if rank in ("auto", "full"):
        return subject.width
    return whole_number(parse_rank(rank), "The rank", 1, subject.width)


def cache_path(calibration: Calibration) -> Path:
    """A server's dtype is known only once it has run, so it is no part of the name."""
    dtype = calibration.dtype if calibration.model.weights else "hosted"
    name = replace(calibration, dtype=dtype).fingerprint
    return place("calibrations", f"{name}-v1.safetensors")


def calibrate(subject: Subject, sequences: list[list[int]], rank: int, cache: bool) -> Calibration:
    tokens, halves = sum(map(len, sequences)), halves_of(sequences)
    each_layer = 4 * subject.width**2 if rank == subject.width else 2 * subject.width * rank
    if isinstance(subject, RemoteSubject) and each_layer * subject.depth > budget.LARGEST_REQUEST:
        raise subject.server.too_large(each_layer * subject.depth)
    subject.require()
    _judge_text(tokens, halves.distinct, subject.width)
    # A cache may hold a fit of such a text whose halves were the same, under the plain digest.
    repeats = halves.distinct < USUAL_DISTINCT_SHARE * tokens
    text = digest([sequences, "distinct halves"] if repeats else sequences)
    dtype = subject.dtype if isinstance(subject, LocalSubject) else "hosted"
    empty = Calibration(subject.identity(), dtype, text, len(sequences), tokens, rank)
    empty = replace(empty, passages=passages_of(sequences))
    arguments = {
        "sequences": sequences,
        "halves": halves.sides,
        "rank": None if rank == subject.width else rank,
        "batch_rows": budget.calibration_rows(
            subject.architecture, subject.call_budget, subject.is_on_own_cpu()
        ),
    }
    if not cache:
        return sweep(subject, arguments, Progress(empty, None))
    path = cache_path(empty)
    with locked(path, subject.reporter):
        found = recall_calibration(path, empty)
        if found is None:
            found = sweep(subject, arguments, Progress(empty, path))
            with if_writable():
                found.save(path)
                discard(path.with_suffix(".partial"), path.with_suffix(".states"))
    return found


def _judge_text(tokens: int, distinct: int, width: int) -> None:
    counted = f"The calibration text has {tokens:,} tokens"
    if distinct < USUAL_DISTINCT_SHARE * tokens:
        counted += f", but it repeats itself and only {distinct:,} are distinct"
    if distinct < 2 * width:
        warn(f"{counted}, too few to fit {width} inputs well. About 32,000 tokens is usual.")
    elif distinct < USUAL_DISTINCT_SHARE * tokens:
        warn(f"{counted}. Repeats add nothing to the fit; about 32,000 distinct tokens is usual.")
