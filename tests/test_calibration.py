import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose
from tiny_models import DEPTH, WIDTH, random_ids, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.engine.programs import calibration as program
from lexframe_remote.engine.regression import Moments
from lexframe_remote.fitting import calibration_fit as calibrating
from lexframe_remote.models import limits


def fresh_frame(family="llama", adds_bos=False, **changes):
    return lfr.LexFrame(
        tiny_model(family, **changes), tokenizer=tiny_tokenizer(adds_bos), progress=False
    )


def test_it_is_the_cross_validated_ridge_regression(each_family):
    frame, model = each_family
    sequences = [random_ids(length, length) for length in range(14, 30, 2)]
    found = frame.with_calibration().calibrate(sequences)
    for layer in (1, DEPTH):
        matrix, bias = reference.typical_attention(model, sequences, layer)
        assert_allclose(found.maps[layer]["matrix"], matrix, atol=1e-4)
        assert_allclose(found.maps[layer]["bias"], bias, atol=1e-4)


def test_streamed_moments_equal_the_batch_despite_huge_coordinates():
    y = torch.randn(600, 5, generator=torch.Generator().manual_seed(0)) + torch.tensor(
        [3e4, 0, 0, 0, 0]
    )
    moments = Moments()
    for rows in y.split(77):
        moments.update(rows, rows)
    assert_allclose(moments.yy / 599, np.cov(y.double().T), atol=2e-3)


def test_a_compact_calibration_keeps_the_leading_directions(frame, model):
    full, sequences = frame.calibration.maps[2], random_sequences()
    compact = frame.calibrate(sequences, rank=6).maps[2]
    y = reference.seen(model, sequences, reference.attention(model, 2))[0].flatten(0, 1).numpy()
    fitted = y @ full["matrix"].T + full["bias"]
    leading = np.linalg.svd(fitted - fitted.mean(0), full_matrices=False)[2][:6]
    expected = fitted.mean(0) + (fitted - fitted.mean(0)) @ leading.T @ leading
    found = (y @ compact["down"].T * compact["scale"]) @ compact["up"] + compact["bias"]
    assert compact["up"].dtype == compact["down"].dtype == np.int8
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected - expected.mean(0))
    assert frame.read("abc").info.calibration_rank == 6


@pytest.mark.parametrize("family", ["llama", "olmo3", "qwen2", "gpt2", "gpt_neox", "gemma2"])
def test_heads_and_nearly_all_of_the_rest_read_as_the_full_calibration(family):
    full, split = fresh_frame(family), fresh_frame(family)
    full.calibrate(random_sequences())
    split.calibrate(random_sequences(), rank=f"{WIDTH - 1}+heads")
    found, expected = (each.read(random_ids(9), positions="all").probs for each in (split, full))
    assert_allclose(found, expected, atol=3e-3)


def test_head_shares_are_the_least_squares_fit(frame, model):
    full, sequences = frame.calibration.maps[2], random_sequences()
    made = frame.calibrate(sequences, rank="4+heads")
    attention, heads = reference.attention(model, 2), model.config.num_attention_heads
    y = reference.seen(model, sequences, attention)[0].flatten(0, 1)
    y = y - y.mean(0)
    values = (y @ attention.v_proj.weight.T).unflatten(1, (-1, attention.head_dim))
    values = values.repeat_interleave(attention.num_key_value_groups, dim=1)
    each = torch.einsum("nhk,ohk->noh", values, attention.o_proj.weight.unflatten(1, (heads, -1)))
    wanted = (y.numpy() @ full["matrix"].T).ravel()
    expected = np.linalg.lstsq(each.detach().flatten(0, 1).numpy(), wanted)[0]
    assert_allclose(made.maps[2]["head_shares"], expected, atol=1e-4)
    assert made.fingerprint != frame.calibrate(sequences, rank=4).fingerprint
    with pytest.raises(lfr.InputError, match="needs the opened route"):
        lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route="general", calibration=made)


def test_the_default_is_cached_and_a_users_own_never_becomes_it(home, monkeypatch):
    default = fresh_frame().read("abc").info
    own = fresh_frame().calibrate(random_sequences())
    monkeypatch.setattr(calibrating, "sweep", None)
    assert fresh_frame().read("abc").info == default
    assert default.calibration_rank == WIDTH and default.calibration_fingerprint != own.fingerprint


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"seed": 1}, "other weights"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
            "another configuration",
        ),
    ],
)
def test_another_models_calibration_is_refused(frame, changes, cause):
    other = fresh_frame(**changes)
    with pytest.raises(lfr.InputError, match=cause):
        other.use_calibration(frame.calibration)
        other.read("abc")


def test_weights_that_change_under_a_frame_are_noticed():
    frame = fresh_frame()
    frame.calibrate(random_sequences())
    frame.read("abc")
    frame.model._module.model.layers[1].self_attn.v_proj.weight.data.mul_(2)
    with pytest.raises(lfr.InputError, match="other weights"):
        frame.read("abc")


def test_revisions_are_told_apart_without_weights(frame):
    one, other = (type(frame.calibration.model)("a/b", each, "same", None, each) for each in "12")
    with pytest.raises(lfr.InputError, match="another revision"):
        one.require_same(other, "calibration")
    with pytest.warns(lfr.LexFrameWarning, match="cannot be compared"):
        one.require_same(type(one)("", None, "same", "digest", None), "calibration")


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + b"\x55", lambda b: b""])
def test_a_damaged_file_is_refused_and_a_damaged_cache_is_mended(damage, home):
    fresh_frame().calibrate(random_sequences())
    (path,) = home.glob("calibrations/*.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(lfr.InputError, match="damaged"):
        lfr.Calibration.load(path)
    with pytest.warns(lfr.LexFrameWarning, match="made again"):
        fresh_frame().calibrate(random_sequences())
    assert lfr.Calibration.load(path).rank == WIDTH


def test_two_at_once_calibrate_once(home, monkeypatch):
    made, calls, frames = (
        fresh_frame().calibrate(random_sequences(), cache=False),
        [],
        [fresh_frame(), fresh_frame()],
    )
    assert frames[0].fingerprint == frames[1].fingerprint
    monkeypatch.setattr(calibrating, "sweep", lambda *_: calls.append(time.sleep(0.7)) or made)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.calibrate(random_sequences()), frames))
    assert len(calls) == 1


@pytest.mark.parametrize("how, status", [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interruption_leaves_no_broken_cache(how, status, folder, home, lexframe):
    command = [sys.executable, "-m", "lexframe_remote_cli", "read", "--model", folder, "abc"]

    def hear_interrupts():  # a background job inherits that they are ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=hear_interrupts
    ) as process:
        assert any("Calibrating" in line for line in process.stderr)
        process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == status
    assert not list(home.glob("calibrations/*.safetensors"))
    assert "Warning" not in lexframe("read abc --model", folder).stderr


def test_text_is_cut_into_sequences(tmp_path):
    frame = fresh_frame(adds_bos=True)
    (tmp_path / "text.csv").write_text("ab,\n" * 100)
    stream = frame.sequences(tmp_path / "text.csv")
    assert [(len(ids), ids.count(0)) for ids in stream] == [(128, 1)] * 3
    assert frame.tokenizer.decode([i for ids in stream for i in ids[1:]]) == ("ab,\n" * 100)[:381]
    assert list(map(len, frame.sequences(["abc", "x" * 130]))) == [4, 128, 4]
    assert frame.sequences(np.array([[5, 6], [7, 8]])) == [[5, 6], [7, 8]]
    with pytest.raises(lfr.InputError, match="needs 4 sequences of 128 tokens"):
        frame.calibrate(tmp_path / "text.csv", sequences=4)


@pytest.mark.parametrize(
    "width, depth, rank", [(576, 30, 72), (4096, 32, 150), (8192, 80, 128), (16384, 126, 116)]
)
def test_the_remote_rank(width, depth, rank):
    assert limits.remote_rank(width, depth, limits.DEFAULT_UPLOAD) == rank


def test_a_very_low_rank_warns():
    frame = fresh_frame(hidden_size=128)
    frame.calibrate(random_sequences(16), rank=1)
    with pytest.warns(lfr.LexFrameWarning, match="below d/64"):
        frame.read("abc")


@pytest.mark.parametrize("shape", ["one line", "few sequences"])
def test_repeats_never_straddle_the_halves(shape, home):
    if shape == "one line":
        text, distinct = torch.tensor(random_ids(11) * 48).view(-1, 24), 11
    else:
        text, distinct = random_sequences(1).repeat(16, 1), 24
    frame = fresh_frame()
    with pytest.warns(lfr.LexFrameWarning, match=f"only {distinct} are distinct"):
        found = frame.calibrate(text)
    assert min(float(each["ridge"]) for each in found.maps.values()) > 1e-2


def test_an_interrupted_calibration_resumes_without_repeating_a_layer(home, monkeypatch):
    whole, fits = fresh_frame().calibrate(random_sequences(), cache=False), []
    usual = program.fit

    def counted(*given):
        fits.append(1)
        if len(fits) == 3:
            raise KeyboardInterrupt
        return usual(*given)

    monkeypatch.setattr(program, "fit", counted)
    with pytest.raises(KeyboardInterrupt):
        fresh_frame().calibrate(random_sequences())
    frame, rows = fresh_frame(), []
    frame.model._module.model.layers[0].mlp.register_forward_hook(
        lambda _, x, __: rows.append(x[0].shape[1])
    )
    resumed = frame.calibrate(random_sequences())
    assert len(fits) == DEPTH + 1 and max(rows) < 24
    assert_allclose(resumed.maps[DEPTH]["matrix"], whole.maps[DEPTH]["matrix"], atol=1e-5)
    assert {path.suffix for path in home.glob("calibrations/*")} <= {".safetensors", ".lock"}
