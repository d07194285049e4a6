"""Signals, pipes, links, full disks and input that is too large."""

import csv
import errno
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np
import pytest
from tiny_models import random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.engine.regression import Moments
from lexframe_remote.operations import runner

PROMPTS, ROWS_PER_PROMPT = 300, 5 * 5


@pytest.fixture
def start(folder, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"prompt {i}\n" for i in range(PROMPTS)))

    def run(line, **options):
        words = f"read --methods logit --model {folder} {line}".split()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "lexframe_remote_cli", *words]
        return subprocess.Popen(command, cwd=tmp_path, **pipes | options)

    return run


def prompts_in(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return len(list(csv.DictReader(file))) / ROWS_PER_PROMPT


def test_sigterm_keeps_every_finished_prompt(start, tmp_path):
    with start("--input in.txt --json --csv out.csv --save out --html out.html") as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        printed, said = 1 + len(process.stdout.readlines()), process.stderr.read()
    assert process.returncode == 143 and (tmp_path / "out.html").exists(), said
    assert prompts_in(tmp_path / "out.csv") == len(lfr.load(tmp_path / "out")) == printed < PROMPTS


def test_ctrl_c_never_cuts_a_prompt(lexframe, folder, monkeypatch):
    usual = lfr.Reading.rows

    def interrupted(reading):
        for index, row in enumerate(usual(reading)):
            if index == 7:
                signal.raise_signal(signal.SIGINT)
            yield row

    monkeypatch.setattr(lfr.Reading, "rows", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    lexframe(
        "read --input - --methods logit --csv out.csv --model", folder, stdin="a\nb", status=130
    )
    signal.signal(signal.SIGINT, before)
    assert prompts_in("out.csv") == 1


def test_files_are_finished_when_the_reader_leaves(start, tmp_path):
    with start("--input in.txt --csv out.csv", stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and prompts_in(tmp_path / "out.csv") == PROMPTS


def test_a_file_size_limit_is_one_line_and_leaves_whole_prompts(start, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    with start("--input in.txt --csv out.csv", preexec_fn=limit) as process:
        *cache_warning, message = process.communicate()[1].splitlines()
    assert len(cache_warning) < 2
    assert "File too large" in message and prompts_in(tmp_path / "out.csv") in range(1, PROMPTS)


def test_an_input_is_never_overwritten(start, lexframe, folder, tmp_path):
    os.link(tmp_path / "in.txt", tmp_path / "link.csv")
    for line in ("read --input in.txt --csv", "attribute a --calibration in.txt --save"):
        assert "overwritten" in lexframe(f"{line} link.csv --model", folder, status=2).stderr
    with open("in.txt") as file, start("--input - --csv in.txt", stdin=file) as process:
        assert "overwritten" in process.communicate()[1]


def test_links_and_pipes_are_written_through(lexframe, folder, tmp_path):
    (tmp_path / "link.html").symlink_to("real.html")
    os.mkfifo("pipe.html")
    lexframe("read a --methods logit --html link.html --model", folder)
    assert (tmp_path / "link.html").is_symlink()
    with ThreadPoolExecutor() as pool:
        piped = pool.submit((tmp_path / "pipe.html").read_bytes)
        lexframe("read a --methods logit --html pipe.html --model", folder)
    assert piped.result() == (tmp_path / "real.html").read_bytes()


@pytest.mark.parametrize(
    "option, name, status, cause",
    [
        ("--csv", "x" * 300, 2, "too long"),
        ("--calibration", "x" * 300, 2, "no file"),
        ("--csv", "/dev/full", 1, "No space"),
    ],
)
def test_a_place_that_cannot_be_used_is_one_line(lexframe, folder, option, name, status, cause):
    line = f"read a --methods logit {option} {name} --model"
    (message,) = lexframe(line, folder, status=status).stderr.splitlines()
    assert cause in message


def test_a_cache_that_cannot_be_written_costs_no_result(lexframe, home, monkeypatch):
    def calibrate(seed):
        frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer(), progress=False)
        return frame.calibrate(random_sequences(seed=seed))

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    kept = calibrate(0)
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.warns(lfr.LexFrameWarning, match="full or read-only"):
        assert calibrate(0).fingerprint == kept.fingerprint != calibrate(1).fingerprint
    (message,) = lexframe("cache clear", status=1).stderr.splitlines()
    assert "Read-only" in message


def test_what_is_too_large_is_refused_by_a_stated_limit(frame, tmp_path):
    with pytest.raises(lfr.InputError, match="limit is 2,000,000"):
        frame.read("word " * 500_000)
    with pytest.raises(lfr.InputError, match=r"limit is 10,000,000\. Lower --top-k"):
        frame.read("a" * 150, positions="all", layers=[0] * 300, top_k=300)
    (tmp_path / "corpus.txt").write_text("word " * 20_000)
    small = lfr.LexFrame(frame.model, memory_budget="1MB")
    with pytest.raises(lfr.InputError, match=r"more than 32,768 tokens.*--sequences"):
        small.calibrate(tmp_path / "corpus.txt")


def stopped_at_the_second_window(monkeypatch, meanwhile=lambda: None):
    usual, windows = runner.run, []

    def run(*arguments, **options):
        windows.append(None)
        if len(windows) == 2:
            meanwhile()
            raise KeyboardInterrupt
        return usual(*arguments, **options)

    monkeypatch.setattr(runner, "run", run)


@pytest.fixture
def line(lexframe, folder):
    Path("in.txt").write_text("".join(f"p {i}\n" for i in range(100)))
    return f"attribute --method direct --input in.txt --model {folder}"


def test_what_is_written_is_in_the_journal_before_the_next_prompts_end(
    lexframe, line, home, monkeypatch
):
    """As a kill would find it."""
    counts = []

    def count():
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and counts[-1:] != [50]:
            time.sleep(0.05)
            counts.append(sum(len(lfr.load(path)) for path in home.glob("runs/*/*.result")))

    stopped_at_the_second_window(monkeypatch, count)
    lexframe(f"{line} --csv out.csv", status=130)
    assert counts[-1] == 50


def test_a_run_resumes_toward_another_file(lexframe, line, home, monkeypatch):
    stopped_at_the_second_window(monkeypatch)
    lexframe(f"{line} --csv out.csv", status=130)
    assert "50 prompts are done" in lexframe(f"{line} --csv other.csv --resume").stderr
    lexframe(f"{line} --csv whole.csv")
    assert Path("other.csv").read_text() == Path("whole.csv").read_text()
    assert not list(home.glob("runs/*/*.result"))


def test_a_run_under_another_neuron_does_not_resume(lexframe, line, monkeypatch):
    stopped_at_the_second_window(monkeypatch)
    lexframe(f"{line} --csv out.csv --ablate 0.mlp.3", status=130)
    assert (
        "other settings"
        in lexframe(f"{line} --csv out.csv --ablate 0.mlp.5 --resume", status=2).stderr
    )
    assert "50 prompts" in lexframe(f"{line} --csv out.csv --ablate 0.mlp.3 --resume").stderr


def test_a_calibration_that_is_stopped_again_and_again_does_nothing_twice(home, monkeypatch):
    def new_frame():
        return lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer(), memory_budget="1MB")

    text, usual, updates, shares = random_sequences(24), Moments.update, [], []
    monkeypatch.setattr(Moments, "update", lambda *given: updates.append(usual(*given)))
    expected, needed, frame = new_frame().calibrate(text, cache=False), len(updates), new_frame()

    def stop_after_some_work(*given):
        updates.append(usual(*given))
        context.stop()

    monkeypatch.setattr(Moments, "update", stop_after_some_work)
    for _ in range(needed + 1):
        with (
            lfr.Context(on_progress=lambda each: shares.append(each.share)) as context,
            suppress(lfr.Stopped),
        ):
            found = frame.calibrate(text)
            break
    assert len(updates) == 2 * needed and len(set(shares)) > 5
    for layer, affine in expected.maps.items():
        np.testing.assert_allclose(found.maps[layer]["matrix"], affine["matrix"], atol=1e-5)
