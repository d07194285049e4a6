"""Results as objects and as files."""

import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import calibrated
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from tiny_models import WIDTH, random_sequences

import lexframe_remote as lfr
from lexframe_remote.operations.jobs import assemble
from lexframe_remote.operations.plan import Outcome

# Written by the first release of each format version, and never again.
STORED = Path(__file__).parent / "stored"
OPERATIONS = {
    "reading": lambda f: f.read("ab中", positions="all", layers=[1, 2], top_k=2, track=["a", 7]),
    "comparison": lambda f: f.compare(
        lfr.Prompt("abc", columns={"id": [1, {"type": 2}]}), layers=1
    ),
    "attribution": lambda f: f.attribute("abc", heads=True, source="xbc"),
    "patching": lambda f: f.patch("abc", source="xbc", part="mlp"),
    "directions": lambda f: f.basis("abc", ["a"], layers=[1]),
    "vectors": lambda f: f.read_vectors(np.ones((2, WIDTH)), layer=1, prompt="abc"),
    "steering": lambda f: f.steer("abc", layer=2),
    "generation": lambda f: f.generate(
        "abc", edits=[lfr.Ablate(1, position=slice(1, 3)), lfr.Patch(2, "xy")], max_new_tokens=2
    ),
    "study": lambda f: lfr.studies.readings(
        f, random_sequences(4, 9, 1), methods=["order1"], layers=[1]
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_result_is_saved_shown_and_tabulated(frame, name, tmp_path):
    result = OPERATIONS[name](frame)
    result.save(tmp_path / "result")
    for twin in (type(result).load(tmp_path / "result"), pickle.loads(pickle.dumps(result))):
        assert json.dumps(twin.to_json(), allow_nan=False) == json.dumps(result.to_json())
        assert twin.info == result.info and twin.to_pandas().equals(result.to_pandas())
    assert len(result.to_pandas()) and "<table" in result._repr_html_()
    assert result.info.version == lfr.__version__


def test_results_cannot_be_changed(frame):
    found = frame.compare("abc")
    with pytest.raises(TypeError):
        found["logit"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        found["logit"].kl = None
    with pytest.raises(ValueError, match="read-only"):
        found["logit"].probs[0] = 0


def test_first_layer(frame):
    ranks = np.array([[3, 1, 2], [1, 9, 2], [2, 1, 2], [1, 1, 2], [1, 9, 2]], float)
    reading = dataclasses.replace(
        frame.read("abc", positions="all", track=["a"]), tracked_rank=ranks[..., None]
    )
    np.testing.assert_array_equal(reading.first_layer("a"), [1, 0, np.nan])
    np.testing.assert_array_equal(reading.first_layer("a", settled=True), [3, np.nan, np.nan])
    np.testing.assert_array_equal(reading.first_layer("a", top=2, settled=True), [1, np.nan, 0])
    with pytest.raises(lfr.InputError, match="not tracked"):
        reading.rank("b")


@pytest.mark.parametrize("name", OPERATIONS)
def test_stored_results_open_whole(name):
    expected = json.loads((STORED / "v1" / "results.json").read_text())[name]
    found = lfr.load(STORED / "v1" / f"{name}.result").to_json()
    assert {key: found[key] for key in expected} == expected


def test_stored_calibrations_and_lenses_still_serve_their_model(frame):
    for name, method in [
        ("full.calibration", "order1"),
        ("compact.calibration", "order1"),
        ("tuned.lens", "tuned"),
    ]:
        (frame.use_lens if method == "tuned" else frame.use_calibration)(STORED / "v1" / name)
        expected = json.loads((STORED / "v1" / "results.json").read_text())[name]
        np.testing.assert_allclose(
            frame.read("abc", method=method, layers=1).kl, expected, atol=1e-5
        )


def test_a_newer_format_and_another_kind_are_refused(tmp_path):
    stored = STORED / "v1" / "reading.result"
    with safe_open(stored, "numpy") as file:
        save_file(load_file(stored), tmp_path / "newer", file.metadata() | {"format_version": "99"})
    with pytest.raises(lfr.InputError, match=r"version 99.*Upgrade"):
        lfr.load(tmp_path / "newer")
    with pytest.raises(lfr.InputError, match="not a lexframe-remote calibration"):
        lfr.Calibration.load(stored)


@pytest.mark.parametrize("kind", ["attribute", "patch"])
def test_a_version_1_jobs_reply_is_assembled_as_it_was(kind, frame):
    stored = lfr.load(STORED / "v1" / "job_replies.result")[kind]
    answer = {
        name: torch.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in stored["answer"].items()
    }
    then = stored["result"]
    outcome = Outcome([answer], stored["context"], frame._backend.vocabulary, then.info, {})
    assert assemble(kind, outcome, []).to_json() == then.to_json()


def test_stored_files_of_version_2_open_whole():
    frame = calibrated("olmo3")[0].with_calibration()
    expected = json.loads((STORED / "v2" / "results.json").read_text())
    results = lfr.load(STORED / "v2" / "several.result")
    for result, then in zip(results, expected["results"], strict=True):
        then.pop("caption", None)  # it is not stored, and its wording may improve
        assert {key: result.to_json()[key] for key in then} == then
    book = lfr.load(STORED / "v2" / "ledger.result").to_json()
    del expected["ledger"]["caption"]
    assert {key: book[key] for key in expected["ledger"]} == expected["ledger"]
    frame.use_calibration(STORED / "v2" / "heads.calibration")
    np.testing.assert_allclose(frame.read("abc", layers=1).kl, expected["kl"], atol=1e-5)


def test_a_result_that_was_stored_without_its_noise_claims_none_in_half_precision():
    sweep = lfr.load(STORED / "v3" / "several.result")[0]
    half = dataclasses.replace(
        sweep, info=dataclasses.replace(sweep.info, dtype="bfloat16"), noise=np.nan
    )
    assert sweep.noise == 0.0 and half.to_json()["noise"] is None and "~" not in str(half)


@pytest.mark.parametrize("version", ["v3", "v4", "v5", "v6", "v7", "v8"])
def test_stored_files_of_later_versions_open_whole(version):
    expected = json.loads((STORED / version / "results.json").read_text())
    for result, then in zip(lfr.load(STORED / version / "several.result"), expected, strict=True):
        assert {key: result.to_json()[key] for key in then} == then
