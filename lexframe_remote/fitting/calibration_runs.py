"""Take a calibration through its sweeps, here or in a server's jobs, so that it can resume."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..backends.base import Backend, task
from ..backends.hosted import RemoteBackend
from ..engine.programs.calibration import UnderWay, calibrate, calibrate_until
from ..engine.protocols import Reply
from ..engine.types import Affine
from ..errors import InputError, RemoteError, Stopped
from ..support.cache import Resumable, resumable_arrays
from ..support.progress import duration_text
from .calibration import Calibration

if TYPE_CHECKING:
    from ..engine.programs.calibration import FittedLayers, Text

# On this machine a sweep is this share of the depth at most, so that an interruption loses little.
LOCAL_SWEEPS = 6
SECONDS_BETWEEN_SAVES = 60.0
# The first job is short, so that the whole can soon be estimated.
FIRST_JOB_SECONDS = 60.0
TIME_LIMIT_SHARE = 0.8
ASSUMED_TIME_LIMIT = 60.0

States = dict[int, torch.Tensor]


def load_calibration(path: Path, wanted: Calibration) -> Calibration:
    """From the cache, where it must be the one that its name stands for."""
    found = Calibration.load(path)
    settings = {(each.model.key(), each.text, each.rank, each.variant) for each in (found, wanted)}
    if len(settings) > 1:
        raise InputError(f"{path} holds another calibration.")
    return replace(found, model=wanted.model, passages=wanted.passages)


class Unfinished:
    """The finished layers and, on this machine, the text's states after them."""

    def __init__(self, empty: Calibration, path: Path | None) -> None:
        self.layers = Resumable(
            path and path.with_suffix(".partial"),
            lambda at: load_calibration(at, empty),
            Calibration.save,
            SECONDS_BETWEEN_SAVES,
        )
        self.states = resumable_arrays(path and path.with_suffix(".states"), "states")
        self.done = self.layers.recall() or empty

    def add(self, fitted: dict[int, Affine], dtype: str) -> None:
        maps = {
            layer: {name: each.numpy() for name, each in affine.items()}
            for layer, affine in fitted.items()
        }
        self.done = replace(self.done, dtype=dtype, maps=self.done.maps | maps)

    def save(self, states: States | None = None, batch_rows: int = 0) -> None:
        if self.done.maps:
            self.layers.save(self.done)
        if states and self.states.path:
            arrays = {str(index): x.float().numpy() for index, x in states.items()}
            self.states.save(([len(self.done.maps), batch_rows], arrays))

    def stored_states(self, batch_rows: int) -> States | None:
        """Without them, the finished layers run again, though they are not fitted again."""
        found = self.states.recall()
        if not found or found[0] != [len(self.done.maps), batch_rows]:
            return None
        return {int(index): torch.tensor(x) for index, x in found[1].items()}


def sweep(backend: Backend, text: Text, progress: Unfinished) -> Calibration:
    finished = len(progress.done.maps)
    if finished:
        backend.reporter.say(f"Resuming: {finished} of {backend.depth} layers are done.")
    title = f"Calibrating on {progress.done.tokens:,} tokens at rank {progress.done.rank}"
    with backend.reporter.bar(title, backend.depth, finished) as reach:
        if isinstance(backend, RemoteBackend):
            _in_jobs(backend, text, progress, reach)
        else:
            _here(backend, text, progress, reach)
    return progress.done


def _here(
    backend: Backend, text: Text, progress: Unfinished, reach: Callable[[float], None]
) -> None:
    at_once = backend.budget().calibration_layers(share=0.5)
    at_once = min(at_once, -(-backend.depth // LOCAL_SWEEPS))
    latest = len(progress.done.maps), progress.stored_states(text["batch_rows"])
    saved = latest[0]
    try:
        while latest[0] < backend.depth:
            layers = list(range(latest[0] + 1, backend.depth + 1))[:at_once]
            reply = _one_sweep(backend, text, progress.done, layers, latest[1], reach)
            progress.add(reply["results"][0]["maps"], reply["dtype"])
            latest = layers[-1], reply["results"][0]["states"]
            if progress.layers.is_due():
                progress.save(latest[1], text["batch_rows"])
                saved = latest[0]
            reach(latest[0])
    except BaseException:
        if len(progress.done.maps) > saved:
            is_in_step = latest[0] == len(progress.done.maps)
            progress.save(latest[1] if is_in_step else None, text["batch_rows"])
        raise


def _one_sweep(
    backend: Backend,
    text: Text,
    done: Calibration,
    layers: list[int],
    states: States | None,
    reach: Callable[[float], None],
) -> Reply[FittedLayers]:
    """One that is stopped stays with the backend, and goes on if it is asked for again."""
    name = repr([backend.changes(), done.text, done.rank, done.variant, layers, text["batch_rows"]])
    under_way = backend.stopped_sweep.get(name) or UnderWay()
    backend.stopped_sweep = {}

    def show() -> None:
        reach(layers[0] - 1 + len(layers) * under_way.share)

    under_way.on_batch = show
    try:
        show()
        work = task(calibrate, text=text, layers=layers, states=states, under_way=under_way)
        return backend.run([work])
    except Stopped:
        backend.stopped_sweep = {name: under_way}
        raise


def _in_jobs(
    backend: RemoteBackend, text: Text, progress: Unfinished, reach: Callable[[int], None]
) -> None:
    seconds_a_layer: float | None = None
    share, waited = TIME_LIMIT_SHARE, 0.0
    while (finished := len(progress.done.maps)) < backend.depth:
        limit = backend.time_limit()
        seconds = share * min(limit or ASSUMED_TIME_LIMIT, backend.server.timeout)
        some_layers = task(
            calibrate_until,
            clock=time.monotonic,
            seconds=seconds if seconds_a_layer else min(seconds, FIRST_JOB_SECONDS),
            seconds_a_layer=seconds_a_layer,
            first_layer=finished + 1,
            at_once=backend.budget().calibration_layers(),
            text=text,
        )
        try:
            reply = backend.run([some_layers])
        except RemoteError as error:
            if (
                error.retry_after is not None
                and waited + error.retry_after <= backend.server.timeout
            ):
                backend.reporter.say(
                    f"This account's quota of runtime is spent, so the calibration waits for "
                    f"{duration_text(error.retry_after)}. If you stop it, it resumes."
                )
                time.sleep(error.retry_after)
                waited += max(error.retry_after, 1)
                continue
            if error.time_limit is None:
                raise
            if share == 0:
                raise RemoteError(
                    f"Even one layer of this calibration passes the time limit of "
                    f"{backend.server.host}, {error.time_limit:g} s. Use fewer --sequences.",
                    time_limit=error.time_limit,
                ) from None
            backend.server.time_limit = error.time_limit
            share = 0 if share < TIME_LIMIT_SHARE else share / 2  # at 0, a job fits one layer
            continue
        progress.add(reply["results"][0]["maps"], reply["dtype"])
        progress.save()
        waited = 0
        left = backend.depth - len(progress.done.maps)
        is_first, seconds_a_layer = seconds_a_layer is None, reply["results"][0]["seconds_a_layer"]
        if is_first and left and seconds_a_layer:
            backend.reporter.say(
                f"A layer takes {seconds_a_layer:.0f} s, so the other {left} need about "
                f"{duration_text(left * seconds_a_layer)}. An interrupted calibration resumes."
            )
        reach(len(progress.done.maps))
