import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from tiny_models import random_sequences

import lexframe_remote as lfr
from lexframe_remote.support import progress


@pytest.mark.parametrize(
    ("start_up", "seconds_a_step", "said"),
    [(20, 0.01, ""), (20, 0.5, "Reading, about 46 s more"), (0, 6, "Reading, about 10 min more")],
)
def test_an_estimate_leaves_out_the_time_before_the_work(
    monkeypatch, capsys, start_up, seconds_a_step, said
):
    now = 0.0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    with progress.Reporter().bar_if_slow("Reading") as report:
        for step in range(1, 101):
            now = start_up + step * seconds_a_step
            report(step / 100)
    assert capsys.readouterr().err.split("\n")[0] == said


def test_an_outer_context_stops_a_call_too(frame):
    with (
        lfr.Context() as outer,
        lfr.Context(on_progress=lambda _: outer.stop()),
        pytest.raises(lfr.Stopped),
    ):
        frame.read("abc")


def test_a_call_that_waits_for_its_turn_can_be_stopped(frame):
    waiting, outcomes = lfr.Context(), []

    def wait():
        with waiting, pytest.raises(lfr.Stopped):
            frame.read("abc")

    def while_the_model_is_taken(_):
        if not outcomes:
            other = pool.submit(wait)
            threading.Timer(0.1, waiting.stop).start()
            outcomes.append(other.result(timeout=10))

    with ThreadPoolExecutor() as pool, lfr.Context(on_progress=while_the_model_is_taken):
        frame.read("abc")
    assert outcomes == [None]


def test_a_call_from_within_a_call_is_refused(frame, home):
    for call in (lambda *_: frame.read("abc"), lambda *_: frame.calibrate(random_sequences())):
        with lfr.Context(on_progress=call), pytest.raises(lfr.InputError, match="on_progress"):
            call()
    assert frame.read("abc").kl[-1] < 1e-5
