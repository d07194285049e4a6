"""Make a calibration, or find it in the cache."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backends.base import Subject
from ..backends.hosted import RemoteSubject
from ..backends.local import LocalSubject
from ..errors import InputError, RemoteError, warn
from ..models import budget
from ..support.cache import discard, if_writable, locked, place, recall
from ..support.selection import parse_rank, whole_number
from ..support.storage import digest, read_file, write_file
from ..text.halves import halves_of
from .calibration import Calibration, Maps, passages_of

# A job pauses after this share of the server's limit, or after this long, so that little is lost.
TIME_LIMIT_SHARE = 0.5
LONGEST_JOB_SECONDS = 300.0
ASSUMED_TIME_LIMIT = 60.0
# Larger states are computed again by the next job, since that is quicker than moving them.
LARGEST_CARRIED_STATES = 150 * 10**6
SECONDS_BETWEEN_SAVES = 60.0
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
        "batch_rows": subject.limits(0)["calibration_rows"],
    }
    if not cache:
        return _fit(subject, arguments, Progress(empty, None))
    path = cache_path(empty)
    with locked(path, subject.reporter):
        found = _cached(path, empty)
        if found is None:
            found = _fit(subject, arguments, Progress(empty, path))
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


def _cached(path: Path, wanted: Calibration) -> Calibration | None:
    def load(path: Path) -> Calibration:
        found = Calibration.load(path)
        if len({(each.model.key(), each.text, each.rank) for each in (found, wanted)}) > 1:
            raise InputError(f"{path} holds another calibration.")
        return replace(found, model=wanted.model, passages=wanted.passages)

    return recall(path, load)


class Progress:
    """The finished layers and the states after them, which a later call goes on from."""

    def __init__(self, empty: Calibration, path: Path | None) -> None:
        self.path = path
        self.done = (path and _cached(path.with_suffix(".partial"), empty)) or empty
        self.saved_at = time.monotonic()

    def add(self, maps: dict[int, dict[str, torch.Tensor]]) -> None:
        self.done = replace(self.done, maps=self.done.maps | _as_arrays(maps))

    def save(self, resume: dict[str, Any] | None = None, batch_rows: int = 0) -> None:
        if self.path and self.done.maps:
            with if_writable():
                self.done.save(self.path.with_suffix(".partial"))
                if resume:
                    states = {str(i): x.float().cpu().numpy() for i, x in resume["states"].items()}
                    header = {"layer": resume["layer"], "batch_rows": batch_rows}
                    write_file(self.path.with_suffix(".states"), "states", header, states)
        self.saved_at = time.monotonic()

    def stored_states(self, batch_rows: int) -> dict[str, Any] | None:
        """Without them, the finished layers run again, though they are not fitted again."""
        found = self.path and recall(
            self.path.with_suffix(".states"), lambda path: read_file(path, "states")
        )
        if (
            not found
            or found[0]["batch_rows"] != batch_rows
            or found[0]["layer"] > len(self.done.maps)
        ):
            return None
        states = {int(index): torch.tensor(x) for index, x in found[1].items()}
        return {"layer": found[0]["layer"], "states": states}


def _fit(subject: Subject, arguments: dict[str, Any], progress: Progress) -> Calibration:
    finished = len(progress.done.maps)
    if finished:
        subject.reporter.say(f"Resuming: {finished} of {subject.depth} layers are done.")
    title = f"Calibrating on {progress.done.tokens:,} tokens at rank {progress.done.rank}"
    with subject.reporter.bar(title, subject.depth, finished) as reach:
        if isinstance(subject, RemoteSubject):
            _fit_in_jobs(subject, arguments, progress, reach)
        else:
            _fit_here(subject, arguments, progress, reach)
    return progress.done


def _fit_here(
    subject: Subject, arguments: dict[str, Any], progress: Progress, reach: Callable[[int], None]
) -> None:
    latest = progress.stored_states(arguments["batch_rows"])

    def on_layer(resume: dict[str, Any], fitted: dict[str, torch.Tensor] | None) -> None:
        nonlocal latest
        progress.add({resume["layer"]: fitted} if fitted else {})
        latest = resume
        if time.monotonic() - progress.saved_at > SECONDS_BETWEEN_SAVES:
            progress.save(latest, arguments["batch_rows"])
        reach(len(progress.done.maps))

    start = {"first": len(progress.done.maps) + 1, "on_layer": on_layer}
    start["resume"] = latest and latest | {"states": dict(latest["states"])}
    try:
        subject.run([("calibrate", arguments | start)], {})
    except BaseException:
        progress.save(latest, arguments["batch_rows"])
        raise


def _fit_in_jobs(
    subject: RemoteSubject,
    arguments: dict[str, Any],
    progress: Progress,
    reach: Callable[[int], None],
) -> None:
    keeps_states = 4 * progress.done.tokens * subject.width <= LARGEST_CARRIED_STATES
    resume = None
    while len(progress.done.maps) < subject.depth:
        limit = subject.time_limit()
        seconds = min(LONGEST_JOB_SECONDS, TIME_LIMIT_SHARE * (limit or ASSUMED_TIME_LIMIT))
        pause = {"clock": time.monotonic, "seconds": seconds, "keep": keeps_states}
        job = arguments | {"first": len(progress.done.maps) + 1, "resume": resume, "pause": pause}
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
        progress.done = replace(progress.done, dtype=reply["dtype"])
        progress.add(reply["results"][0]["maps"])
        progress.save()
        reach(len(progress.done.maps))


def _as_arrays(maps: dict[int, dict[str, torch.Tensor]]) -> Maps:
    return {
        layer: {name: tensor.numpy() for name, tensor in own.items()} for layer, own in maps.items()
    }
