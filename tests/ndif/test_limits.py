"""The real server in bfloat16, with a time limit of 25 seconds. Run by `make test-ndif`."""

import os
import signal
import time

import numpy as np
import pytest
import torch
from reference import whole_distribution
from test_phrases import HOW, near
from test_precision import CALLS, effects_of, loud_model, rms
from tiny_models import VOCABULARY, WIDTH, random_ids, random_sequences, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.studies.statistics import cosine

IDS = random_ids(30)


def test_bfloat16_agrees_within_its_rounding(folder):
    frames = lfr.LexFrame(folder, remote=True, timeout=180), lfr.LexFrame(folder, rank=WIDTH // 8)
    found = []
    for frame in frames:
        frame.calibrate(random_sequences())
        found.append(
            frame.compare(IDS, methods="order0,order1,order2", positions="all", top_k=VOCABULARY)
        )
    assert found[0].info.dtype == "bfloat16"
    for remote, local in zip(found[0].values(), found[1].values(), strict=True):
        assert np.abs(whole_distribution(remote) - whole_distribution(local)).max() < 0.02
    assert cosine(*(frame.readout(IDS, [5, 6]).vectors for frame in frames)).min() > 0.97
    with pytest.raises(lfr.InputError, match="in bfloat16, not float32"):
        lfr.LexFrame(folder, remote=True, timeout=180, dtype="float32").read(IDS, method="logit")


@pytest.mark.filterwarnings("ignore:Most of these")
def test_effects_outlast_a_head_that_rounds_and_know_their_noise(tmp_path):
    loud_model(torch.bfloat16).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    hosted = lfr.LexFrame(tmp_path, remote=True, timeout=180)
    whole = lfr.LexFrame(tmp_path, dtype="float32")
    for name, call in CALLS.items():
        found = call(hosted)
        error = rms(effects_of(found) - effects_of(call(whole)))
        assert error < 0.04 and error / 4 < found.noise < 4 * error, name


def test_a_circuit_in_bfloat16(folder):
    hosted, whole = lfr.LexFrame(folder, remote=True, timeout=180), lfr.LexFrame(folder)
    pair = lfr.Prompt(IDS[:8], source=IDS[8:16], target=lfr.Contrast(5, 6))
    there, here = (frame.circuit([pair]) for frame in (hosted, whole))
    assert cosine(there.scores, here.scores) > 0.98
    kept = {size: lfr.Keep(here.top(size)) for size in range(40, 400, 40)}
    found, true = (frame.sweep(pair, kept) for frame in (hosted, whole))
    assert rms(found.effects - true.effects) < 4 * found.noise < rms(true.effects)


def test_a_phrase_in_bfloat16_is_written(folder):
    hosted = lfr.LexFrame(folder, remote=True, timeout=180)
    found = hosted.steer("ab-", toward=near(hosted, "ab-", 2), **HOW)
    assert found.flipped and found.info.dtype == "bfloat16"
    assert hosted.generate("ab-", edits=found.edits, max_new_tokens=2).text == found.phrase


def test_a_frozen_server_has_a_deadline_and_keeps_the_job(folder):
    frame, api = lfr.LexFrame(folder, remote=True, timeout=180), int(os.environ["NDIF_CPU_API_PID"])
    job = frame.submit("read", IDS, order="inf")
    os.kill(api, signal.SIGSTOP)
    try:
        with pytest.raises(lfr.RemoteError, match="did not answer within 2 s"):
            job.result(timeout=2)
    finally:
        os.kill(api, signal.SIGCONT)
    assert job.result().kl.max() < 1e-3


def test_the_time_limit(folder):
    """After this, NDIF 0.1.2 may never finish another job for the model."""
    with pytest.raises(lfr.RemoteError, match=r"time limit of http://127.0.0.1:8001, 25 s"):
        lfr.LexFrame(folder, remote=True, timeout=180).read(
            IDS, method="logit", edits=[lambda _: time.sleep(40)]
        )


def test_a_server_that_goes_away(folder, lexframe):
    """The last test: it ends the server."""
    job = lfr.LexFrame(folder, remote=True, timeout=180).submit("read", IDS, order="inf")
    os.kill(int(os.environ["NDIF_CPU_API_PID"]), signal.SIGKILL)
    assert "was lost" in lexframe("jobs fetch --timeout 2", job.id, status=1).stderr
    assert "Cannot connect" in lexframe("read abc --remote --model", folder, status=1).stderr
