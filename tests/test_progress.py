from types import SimpleNamespace

import pytest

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
