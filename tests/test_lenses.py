import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import DEPTH, VOCABULARY, WIDTH, random_ids, random_sequences

import lexframe_remote as lfr
from lexframe_remote.backends.local import LocalBackend
from lexframe_remote.fitting import tuning

IDS = random_ids(6)
TUNED_LENS = Path(__file__).parent / "stored" / "tuned_lens_package"
pytestmark = pytest.mark.filterwarnings("ignore:This .* lens names no model")


def test_the_jacobian_lens_equals_autograd(each_family, home):
    frame, model = each_family
    sequences = random_sequences(2, 21)

    def mean_jacobian(ids):
        def total(x):
            return reference.run(model, ids, [reference.on_state(model, 2, lambda _: x)])[0][
                -1, 0
            ].sum(0)

        return torch.autograd.functional.jacobian(total, reference.run(model, ids)[0][2])[
            :, 0, 16:-1
        ].mean(1)

    lens = frame.with_calibration().fit_lens("jacobian", sequences)
    assert_allclose(lens.maps[2]["matrix"], sum(map(mean_jacobian, sequences)) / 2, atol=1e-4)


def test_a_jacobian_lens_file_counts_from_the_first_block(frame, model, tmp_path):
    matrix = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)).half()
    torch.save(
        {"J": {1: matrix}, "n_prompts": 3, "source_layers": [1], "d_model": WIDTH},
        tmp_path / "j.pt",
    )
    frame.use_lens(tmp_path / "j.pt")
    found, states = frame.read(IDS, method="jacobian"), reference.run(model, IDS)[0][:, 0, -1]
    expected = reference.probabilities(
        model, torch.stack([matrix.float() @ states[2], states[DEPTH]])
    )
    assert_allclose(found.probs[[2, DEPTH], 0], expected.topk(5).values, atol=1e-6)
    assert np.isnan(found.kl[[0, 1, 3]]).all() and (found.ids[0] == -1).all()
    assert found.to_json()["readings"]["jacobian"]["tokens"][0] == [[None] * 5]


def test_a_lens_of_the_tuned_lens_package_gives_its_probabilities(frame):
    expected = json.loads((TUNED_LENS / "expected.json").read_text())
    frame.use_lens(TUNED_LENS)
    found = frame.read(expected["ids"], method="tuned", layers=range(DEPTH), top_k=VOCABULARY)
    assert_allclose(
        reference.whole_distribution(found)[:, 0, :40], expected["probabilities"], atol=1e-6
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{,", "config.json is not valid JSON"), ('{"d_model": "32"}', "d_model in its config.json")],
)
def test_a_broken_tuned_lens_configuration_is_named(text, cause, tmp_path):
    shutil.copy(TUNED_LENS / "params.pt", tmp_path)
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(lfr.InputError, match=cause):
        lfr.Lens.load(tmp_path)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_pickle_is_run(tmp_path):
    torch.save({"J": Payload(tmp_path / "ran")}, tmp_path / "j.pt")
    with pytest.raises(lfr.InputError, match="never run"):
        lfr.Lens.load(tmp_path / "j.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "matrices, width, cause",
    [
        ({0: (8, 8)}, 8, "width 8"),
        ({0: (WIDTH, 8)}, WIDTH, "shape"),
        ({9: (WIDTH, WIDTH)}, WIDTH, "10 layers"),
        ({}, 8, "empty"),
    ],
)
def test_a_file_of_the_wrong_shape_is_refused(frame, matrices, width, cause, tmp_path):
    stored = {index: torch.ones(shape) for index, shape in matrices.items()}
    torch.save({"J": stored, "n_prompts": 1, "d_model": width}, tmp_path / "j.pt")
    with pytest.raises(lfr.InputError, match=cause):
        frame.use_lens(tmp_path / "j.pt")


def test_a_file_saved_on_a_gpu_opens_on_a_cpu(tmp_path, monkeypatch):
    shutil.copy(TUNED_LENS / "config.json", tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        torch.save(torch.load(TUNED_LENS / "params.pt"), tmp_path / "params.pt")
    assert b"cuda:0" in (tmp_path / "params.pt").read_bytes()
    assert lfr.Lens.load(tmp_path).fingerprint == lfr.Lens.load(TUNED_LENS).fingerprint


def test_the_tuned_lenss_steps_equal_adam_with_autograd(frame, model, home):
    sequences = random_sequences(2)
    found = frame.fit_lens("tuned", sequences, layers=[2], steps=3)
    state = tuning._start(frame._backend, sequences.tolist(), [2])
    optimiser = torch.optim.Adam(
        [state[name].requires_grad_() for name in ("2.matrix", "2.bias")], betas=(0.9, 0.99)
    )
    states, logits = reference.run(model, sequences)
    for step in range(3):
        optimiser.zero_grad()
        affine, true = tuning._map_of(state, 2), logits.softmax(-1)
        probs = reference.probabilities(model, states[2] @ affine["matrix"].T + affine["bias"])
        (true * (true / probs).log()).sum(-1).mean().backward()
        optimiser.param_groups[0]["lr"] = tuning.LEARNING_RATE / WIDTH * (1 - step / 3)
        optimiser.step()
    for name, expected in tuning._map_of(state, 2).items():
        assert_allclose(found.maps[2][name], expected.detach(), atol=1e-3, rtol=0.01)


@pytest.mark.parametrize("kind, options", [("jacobian", {}), ("tuned", {"steps": 2})])
def test_a_damaged_cached_lens_is_made_again(frame, kind, options, home):
    whole = frame.fit_lens(kind, random_sequences(2), **options)
    (path,) = home.glob("lenses/*.safetensors")
    path.write_bytes(path.read_bytes()[:-9])
    path.with_suffix(".partial").write_bytes(b"cut")
    with pytest.warns(lfr.LexFrameWarning, match="made again"):
        assert frame.fit_lens(kind, random_sequences(2), **options).fingerprint == whole.fingerprint


def test_training_lowers_the_kl_on_other_text(frame, home):
    def kl(method):
        readings = frame.read_many(
            random_sequences(8, seed=3), method=method, layers=[0, 2], positions="all"
        )
        return np.mean([reading.kl for reading in readings])

    frame.fit_lens("tuned", random_sequences(64), layers=[0, 2], steps=1)
    start = kl("tuned")
    frame.fit_lens("tuned", random_sequences(64), layers=[0, 2], steps=100)
    assert kl("tuned") < start < kl("logit")


@pytest.mark.parametrize("kind, options", [("jacobian", {}), ("tuned", {"steps": 6})])
def test_an_interrupted_fit_resumes_to_the_same_lens(frame, kind, options, home, monkeypatch):
    whole = frame.fit_lens(kind, random_sequences(5), **options)
    shutil.rmtree(home)
    usual, calls = LocalBackend.run, []

    def counted(*arguments):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return usual(*arguments)

    monkeypatch.setattr(LocalBackend, "run", counted)
    monkeypatch.setattr(tuning, "SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(KeyboardInterrupt):
        frame.fit_lens(kind, random_sequences(5), **options)
    assert_array_equal(
        frame.fit_lens(kind, random_sequences(5), **options).maps[2]["matrix"],
        whole.maps[2]["matrix"],
    )
    checks, interrupted_run = 2, 1
    assert len(calls) == checks + interrupted_run + {"jacobian": 5, "tuned": 7}[kind]


def test_the_command_fits_and_then_reads(lexframe, folder, home):
    assert "KL in training" in lexframe("fit tuned --steps 4 --sequences 4 --model", folder).stdout
    assert "tuned lens" in lexframe("read abc --methods logit,tuned --model", folder).stdout
    lexframe("fit tuned --steps 3 --sequences 4 --output own --model", folder)
    assert "Several" in lexframe("read abc --methods tuned --model", folder, status=2).stderr
    lexframe("read abc --methods tuned --lens own --model", folder)
    assert (
        "machine that holds the model"
        in lexframe("fit tuned --remote --model", folder, status=1).stderr
    )
