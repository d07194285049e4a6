"""Make a calibration, or find it in the cache."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import budget
from .cache import locked
from .calibration import Calibration, Maps, passages_of
from .errors import InputError, LexFrameError, RemoteError, warn
from .selection import parse_rank, whole_number
from .storage import FORMAT_VERSION, cache_folder, digest
from .subjects.base import Subject
from .subjects.hosted import RemoteSubject
from .subjects.local import LocalSubject

# A job pauses after this share of the server's limit, or after this long, so that little is lost.
TIME_LIMIT_SHARE = 0.5
LONGEST_JOB_SECONDS = 300.0
ASSUMED_TIME_LIMIT = 60.0
# Larger states are computed again by the next job, since that is quicker than moving them.
LARGEST_CARRIED_STATES = 150 * 10**6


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
    return cache_folder("calibrations") / f"{name}-v{FORMAT_VERSION}.safetensors"


def calibrate(subject: Subject, sequences: list[list[int]], rank: int, cache: bool) -> Calibration:
    tokens = sum(map(len, sequences))
    each_layer = 4 * subject.width**2 if rank == subject.width else 2 * subject.width * rank
    if isinstance(subject, RemoteSubject) and each_layer * subject.depth > budget.LARGEST_REQUEST:
        raise subject.server.too_large(each_layer * subject.depth)
    if tokens < 2 * subject.width:
        warn(
            f"The calibration text has {tokens} tokens, too few to fit {subject.width} inputs "
            "well. About 32,000 tokens is usual."
        )
    dtype = subject.dtype if isinstance(subject, LocalSubject) else "hosted"
    empty = Calibration(subject.identity(), dtype, digest(sequences), len(sequences), tokens, rank)
    empty = replace(empty, passages=passages_of(sequences))
    if not cache:
        return _fit(subject, sequences, empty, None)
    path = cache_path(empty)
    with locked(path, subject.reporter):
        found = _cached(path, empty)
        if found is None:
            found = _fit(subject, sequences, empty, path.with_suffix(".partial"))
            found.save(path)
            path.with_suffix(".partial").unlink(missing_ok=True)
    return found


def _cached(path: Path, wanted: Calibration) -> Calibration | None:
    if not path.exists():
        return None
    with suppress(InputError):
        found = Calibration.load(path)
        if (found.model.key(), found.text, found.rank) == (
            wanted.model.key(),
            wanted.text,
            wanted.rank,
        ):
            return replace(found, model=wanted.model, passages=wanted.passages)
    warn(f"The cached calibration {path} is damaged, so it is made again.")
    return None


def _fit(
    subject: Subject, sequences: list[list[int]], empty: Calibration, partial: Path | None
) -> Calibration:
    arguments = {
        "sequences": sequences,
        "first": 1,
        "rank": None if empty.rank == subject.width else empty.rank,
        "batch_rows": subject.limits(0)["calibration_rows"],
    }
    title = f"Calibrating on {empty.tokens:,} tokens at rank {empty.rank}"
    if isinstance(subject, RemoteSubject):
        return _fit_in_jobs(subject, arguments, empty, partial, title)
    with subject.reporter.bar(title, subject.depth) as reach:
        reply = subject.run([("calibrate", arguments | {"on_layer": reach})], {})
    return replace(empty, maps=_as_arrays(reply))


def _fit_in_jobs(
    subject: RemoteSubject,
    arguments: dict[str, Any],
    empty: Calibration,
    partial: Path | None,
    title: str,
) -> Calibration:
    """Each job's layers are stored as they come, so a later call goes on from there."""
    done = (partial and _cached(partial, empty)) or empty
    keeps_states = 4 * empty.tokens * subject.width <= LARGEST_CARRIED_STATES
    resume = None
    with subject.reporter.bar(title, subject.depth, len(done.maps)) as reach:
        while len(done.maps) < subject.depth:
            limit = subject.time_limit()
            seconds = min(LONGEST_JOB_SECONDS, TIME_LIMIT_SHARE * (limit or ASSUMED_TIME_LIMIT))
            pause = {"clock": time.monotonic, "seconds": seconds, "keep": keeps_states}
            job = arguments | {"first": len(done.maps) + 1, "resume": resume, "pause": pause}
            try:
                reply = subject.run([("calibrate", job)], {})
            except RemoteError as error:
                if error.time_limit is None:
                    raise
                if limit is None:
                    subject.server.time_limit = error.time_limit
                    continue
                raise RemoteError(
                    f"Even one layer of this calibration passes the time limit of "
                    f"{subject.server.host}, {limit:g} s. Calibrate on fewer --sequences.",
                    time_limit=limit,
                ) from None
            resume = reply["results"][0]["resume"]
            done = replace(done, dtype=reply["dtype"], maps=done.maps | _as_arrays(reply))
            if partial:
                done.save(partial)
            reach(len(done.maps))
    return done


def _as_arrays(reply: dict[str, Any]) -> Maps:
    maps = reply["results"][0]["maps"]
    if not all(tensor.isfinite().all() for own in maps.values() for tensor in own.values()):
        raise LexFrameError(
            f"The model's states overflow in {reply['dtype']}. Use bfloat16 or float32."
        )
    return {
        layer: {name: tensor.numpy() for name, tensor in own.items()} for layer, own in maps.items()
    }
