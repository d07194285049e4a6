"""Make a calibration, or find it in the cache."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..backends.base import Backend
from ..backends.hosted import RemoteBackend
from ..backends.local import LocalBackend
from ..context import warn
from ..engine.programs import calibration as program
from ..errors import InputError
from ..models import limits
from ..models.routes import route_of
from ..support.cache import discard, if_writable, locked, place, recall
from ..support.selection import parse_rank, whole_number
from ..support.storage import digest
from .calibration import WITH_HEADS, Calibration, passages_of
from .calibration_runs import Unfinished, load_calibration, sweep
from .halves import halves_of

USUAL_DISTINCT_SHARE = 0.8


class Form(NamedTuple):
    rank: int
    variant: str = "regression"


def resolve_form(rank: int | str, backend: Backend, upload_budget: int) -> Form:
    """Where the budget lowers a remote rank, a number for each head makes up for it."""
    if rank == "auto" and backend.is_remote:
        chosen = limits.remote_rank(backend.width, backend.depth, upload_budget)
        if chosen < backend.width // 8 and route_of(backend.architecture).takes_head_shares:
            return Form(chosen, WITH_HEADS)
        return Form(chosen)
    if rank in ("auto", "full"):
        return Form(backend.width)
    chosen = whole_number(parse_rank(rank), "The rank", 1, backend.width)
    if not str(rank).endswith("+heads"):
        return Form(chosen)
    require_heads(backend)
    return Form(whole_number(chosen, "A rank with heads", 1, backend.width - 1), WITH_HEADS)


def require_heads(backend: Backend) -> None:
    if not route_of(backend.architecture).takes_head_shares:
        raise InputError(
            "A calibration with a number for each head needs the opened route. "
            'Calibrate with a plain rank, or leave out route="general".'
        )


def cache_path(calibration: Calibration) -> Path:
    """A server's dtype is known only once it has run, so it is no part of the name."""
    dtype = calibration.dtype if calibration.model.weights else "hosted"
    name = replace(calibration, dtype=dtype).fingerprint
    return place("calibrations", f"{name}-v1.safetensors")


def calibrate(backend: Backend, sequences: list[list[int]], form: Form, cache: bool) -> Calibration:
    rank = form.rank
    tokens, halves = sum(map(len, sequences)), halves_of(sequences)
    each_layer = 4 * backend.width**2 if rank == backend.width else 2 * backend.width * rank
    if isinstance(backend, RemoteBackend) and each_layer * backend.depth > limits.LARGEST_REQUEST:
        raise backend.server.too_large(each_layer * backend.depth)
    backend.require()
    _judge_text(tokens, halves.distinct, backend.width)
    # A cache may hold a fit of such a text whose halves were the same, under the plain digest.
    repeats = halves.distinct < USUAL_DISTINCT_SHARE * tokens
    text = digest([sequences, "distinct halves"] if repeats else sequences)
    dtype = backend.dtype if isinstance(backend, LocalBackend) else "hosted"
    empty = Calibration(backend.identity(), dtype, text, len(sequences), tokens, *form)
    empty = replace(empty, passages=passages_of(sequences))
    arguments: program.Text = {
        "sequences": sequences,
        "halves": halves.sides,
        "rank": None if rank == backend.width else rank,
        "with_heads": form.variant == WITH_HEADS,
        "batch_rows": backend.budget(backend.is_on_own_cpu()).calibration_rows(),
    }
    if not cache:
        return sweep(backend, arguments, Unfinished(empty, None))
    path = cache_path(empty)
    with locked(path, backend.reporter):
        found = recall(path, lambda at: load_calibration(at, empty))
        if found is None:
            found = sweep(backend, arguments, Unfinished(empty, path))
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
