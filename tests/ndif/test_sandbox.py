"""The real server in float32, with an ordinary key. Run by `make test-ndif`."""

import json
import os
import subprocess
import sys
import uuid

import hooked_edges
import manual
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from reference import whole_distribution
from test_data_sets import PAIRS, assert_batches_equal_single_calls
from test_phrases import HOW, near
from tiny_models import VOCABULARY, WIDTH, random_ids, random_sequences, tiny_model

import lexframe_remote as lfr
from lexframe_remote.fitting import calibration_runs
from lexframe_remote.studies.statistics import cosine

IDS, SOURCE = random_ids(30), random_ids(30, seed=1)
ORDERS = ["order0", "order1", "order2"]
PROMPT = "The Eiffel Tower is located in the city of"


@pytest.fixture(scope="module")
def pair(folder):
    assert os.environ["NDIF_API_KEY"] == os.environ["NDIF_CPU_USER_KEY"]
    frames = lfr.LexFrame(folder, remote=True), lfr.LexFrame(folder, rank=WIDTH // 8)
    for frame in frames:
        frame.calibrate(random_sequences())
    return frames


def requests_of(frame):
    return frame._backend.server.requests


def halve(model):
    model.model.layers[2].mlp.output[:, -1] *= 0.5


EDITS = [
    halve,
    lfr.Ablate(2, "attention", head=1),
    lfr.Patch(1, SOURCE),
    lfr.Add(3, np.ones(WIDTH)),
    lfr.Ablate([1, 3], "attention", head=[0, 2], mean=[SOURCE, SOURCE[:7]]),
    lfr.Remove([1, 2], np.eye(WIDTH)[:3], position="all"),
    lfr.Swap([2, 3], *np.eye(WIDTH)[4:6]),
]
INNER_EDITS = [
    lfr.Keep({"0.1": "all", "2.2": -1, "3.0": -1}, mean=[SOURCE, IDS]),
    lfr.Mask([3, 4], [1, 28]),
    lfr.Noise(0, 0.2, position=[2, 3]),
    lfr.Patch(3, SOURCE, part="mlp", neuron=[1, 2]),
    lfr.Ablate(3, "attention", head=1, propagate=True),
]
OPERATIONS = {
    "a sweep": lambda f: f.sweep(IDS, dict(enumerate([*EDITS, *INNER_EDITS, INNER_EDITS]))).values,
    "paths": lambda f: f.paths(IDS, source=SOURCE, to="2.1.k,3.0.q,3.mlp").head_effects,
    "paths through MLPs": lambda f: (
        f.paths(IDS, source=SOURCE, to="3.0.v", through_mlps=True, edits=INNER_EDITS).mlp_effects
    ),
    "attention": lambda f: f.attention(IDS, edits=INNER_EDITS).weights,
    "direct neurons": lambda f: f.attribute(IDS, method="direct", neurons=5).neuron_effects,
    "edited neurons": lambda f: f.attribute(IDS, neurons=5, edits=INNER_EDITS).neuron_effects,
    "an edited ledger": lambda f: f.ledger(IDS, edits=INNER_EDITS).sources,
    "a trace": lambda f: f.patch(IDS, source=IDS, window=2, edits=INNER_EDITS[2:3]).effects,
    "samples": lambda f: [
        each.ids
        for each in f.generate_many(
            [IDS, IDS[:9]], samples=2, max_new_tokens=3, temperature=1, top_p=0.9, seed=0
        )
    ],
    "edited readings": lambda f: [
        whole_distribution(each)
        for each in f.compare(
            IDS, methods=ORDERS, positions="all", top_k=VOCABULARY, edits=EDITS
        ).values()
    ],
    "attribution": lambda f: f.attribute(IDS, order="inf", heads=True, source=SOURCE).head_effects,
    "direct attribution": lambda f: (
        f.attribute(IDS, method="direct", target="x", heads=True).head_effects
    ),
    "patching": lambda f: f.patch(IDS, source=SOURCE, part="attention", heads=True).head_effects,
    "states": lambda f: f.states([IDS, SOURCE[:5]]),
    "vectors": lambda f: f.read_vectors(np.eye(WIDTH), layer=1, prompt=IDS).promoted.change,
    "readouts": lambda f: f.readout(IDS, [5, 6]).vectors,
    "steering by fisher": lambda f: f.steer(IDS, layer=3, direction="fisher").edit.vector,
    "stated changes": lambda f: f.steer(IDS, layer=3, changes={5: 0.3}, direction="fisher").changes,
    "steering by the basis": lambda f: f.steer(IDS, layer=1).edit.vector,
    "generation": lambda f: (
        f.generate(IDS, edits=EDITS, max_new_tokens=4, temperature=1, seed=0).ids
    ),
    "ledger": lambda f: f.ledger(IDS, heads=True).head_sources,
    "ablated sources": lambda f: f.read(IDS, edits=[lfr.Ablate(2, "attention", sources=[1, 9])]).kl,
    "carriers and quick": lambda f: [
        each.probs for each in f.compare(IDS, methods="carrier,broadcast,quick", anchors=2).values()
    ],
}


def second_logit(logits):
    return logits[:, 2] - logits.logsumexp(-1)


PAIR = lfr.Prompt(IDS[:8], source=SOURCE[:8], target=lfr.Contrast(5, 6))
EDGES = [lfr.Patch("0.1->2.3.k", SOURCE, position="all"), lfr.Ablate("embedding->1.mlp")]
OPERATIONS |= {
    "edits of edges": lambda f: f.sweep(IDS, {1: EDGES, 2: EDGES + INNER_EDITS}).values,
    "a generation under edges": lambda f: f.generate(IDS, edits=EDGES, max_new_tokens=3).ids,
    "kept MLPs": lambda f: f.sweep(PAIR, {1: lfr.Keep(["1.1", "2.mlp"], mlps=True)}).values,
    "a function as the metric": lambda f: f.patch(PAIR, metric=second_logit).effects,
    "scores of edges": lambda f: f.circuit([PAIR], edits=[lfr.Mask(2, 1), EDITS[5]]).scores,
    "scores by a function": lambda f: (
        f.circuit([PAIR], method="gradient", metric=second_logit).scores
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_request_gives_the_local_answer(pair, name):
    before = requests_of(pair[0])
    assert_allclose(*map(OPERATIONS[name], pair), atol=1e-3)
    assert requests_of(pair[0]) == before + 1


def test_a_circuit_is_learned_and_its_kept_edges_equal_the_reference(pair):
    prompts = [PAIR, lfr.Prompt(IDS[8:14], source=SOURCE[8:14], target=PAIR.target)]
    there, here = (frame.circuit(prompts, method="learned", steps=3) for frame in pair)
    assert "identity probes" in there.info.derivatives
    assert len(set(there.learned[:40]) & set(here.learned[:40])) >= 37
    edges, model = here.top(150), tiny_model("olmo3").requires_grad_(False)
    others = hooked_edges.writes_of(model, PAIR.source)
    logits = hooked_edges.kept_logits(model, PAIR.text, others, edges)
    swept, tested = pair[0].sweep(PAIR, {"": lfr.Keep(edges)}), pair[0].faithfulness([PAIR], edges)
    assert_allclose([swept.values[0], tested.values[0]], float(logits[5] - logits[6]), atol=1e-3)


@pytest.mark.parametrize("direction", ["fisher", "basis"])
def test_a_phrase_is_steered_to_in_one_request_and_as_a_job(pair, direction):
    there, here = pair
    how = HOW | {"toward": near(here, "ab-"), "direction": direction, "margin": 0.1}
    expected, before = here.steer("ab-", **how), requests_of(there)
    found = there.steer("ab-", **how)
    assert requests_of(there) == before + 1 and expected.flipped
    for each in (found, there.submit("steer", "ab-", **how).result()):
        assert each.flipped and each.written == expected.written
        assert_allclose(each.edit.by_position, expected.edit.by_position, atol=2e-3)


def test_500_prompts_take_one_request(pair):
    prompts, before = [random_ids(3 + i % 9, i) for i in range(500)], requests_of(pair[0])
    found = [
        [each["order1"].kl for each in frame.iter_compare(prompts, methods=["order1"])]
        for frame in pair
    ]
    assert_allclose(*found, atol=1e-3)
    assert requests_of(pair[0]) == before + 1


def test_a_shared_start_equals_local_single_calls(pair):
    prompts = [IDS + random_ids(1 + seed, seed) for seed in range(3)]
    together = pair[0].read_many(prompts, order=2, positions="all")
    for prompt, reading in zip(prompts, together, strict=True):
        assert_allclose(reading.kl, pair[1].read(prompt, order=2, positions="all").kl, atol=1e-3)


def test_batches_equal_local_single_calls(pair):
    assert_batches_equal_single_calls(*pair)
    before = requests_of(pair[0])
    assert len(pair[0].attribute_many(PAIRS * 20)) == len(pair[0].patch_many(PAIRS * 20)) == 100
    assert requests_of(pair[0]) == before + 2


def test_a_calibration_with_heads(pair):
    frames = [frame.with_calibration() for frame in pair]
    for frame in frames:
        frame.calibrate(random_sequences(), rank="2+heads")
    assert_allclose(*(frame.read(IDS, positions="all").kl for frame in frames), atol=1e-3)


def test_a_fitted_lens_and_a_study(pair):
    pair[0].use_lens(pair[1].fit_lens("tuned", random_sequences(), steps=3))
    options = {"sequences": 3, "methods": ["tuned", "order1"]}
    found = [lfr.studies.readings(frame, random_sequences(3, seed=1), **options) for frame in pair]
    assert_allclose(
        *([method["kl"]["mean"] for method in study.methods.values()] for study in found), atol=1e-4
    )


def test_a_trusted_key_takes_the_direct_path(pair, monkeypatch):
    probed = pair[0].readout(IDS, [5], layers=[1])
    monkeypatch.setenv("NDIF_API_KEY", os.environ["NDIF_CPU_TRUSTED_KEY"])
    direct = pair[0].readout(IDS, [5], layers=[1])
    assert (probed.info.derivatives, direct.info.derivatives) == ("identity probes", "autograd")
    assert_allclose(probed.vectors, direct.vectors, atol=1e-3)


def test_an_error_in_a_function_is_the_users_own(pair):
    def broken(model):
        model.model.layers[1].mlp.output[:, 99] = 0

    with pytest.raises(
        IndexError, match=f"test_sandbox.py, line {broken.__code__.co_firstlineno + 1}"
    ):
        pair[0].read(IDS, edits=[broken])


def test_an_overflow_is_named(pair):
    with pytest.raises(lfr.RemoteError, match="NaN or infinity in float32"):
        pair[0].generate(IDS, edits=[lfr.Add(1, np.full(WIDTH, 3e38))] * 2)


def test_a_calibration_in_several_jobs_resumes(pair, home, monkeypatch):
    frame, usual, fitted = pair[0].with_calibration(), calibration_runs.Unfinished.add, []

    def add(progress, maps, dtype):
        fitted.extend(maps)
        if len(fitted) == 3:
            raise KeyboardInterrupt
        usual(progress, maps, dtype)

    monkeypatch.setattr(calibration_runs, "TIME_LIMIT_SHARE", 0)
    monkeypatch.setattr(calibration_runs.Unfinished, "add", add)
    with pytest.raises(KeyboardInterrupt):
        frame.calibrate(random_sequences())
    resumed = frame.calibrate(random_sequences())
    assert fitted == [1, 2, 3, 3, 4]
    for layer, affine in pair[0].calibration.maps.items():
        assert_allclose(resumed.maps[layer]["bias"], affine["bias"], atol=1e-5)


def test_a_job_is_fetched_by_another_process(pair, lexframe):
    job = pair[0].submit("attribute", IDS, order=1)
    assert job.id in lexframe("jobs").stdout
    assert lexframe("jobs status", job.id).stdout.strip() in ("queued", "running", "completed")
    fetched = subprocess.check_output(
        [sys.executable, "-m", "lexframe_remote_cli", "jobs", "fetch", job.id, "--json"]
    )
    assert_allclose(json.loads(fetched)["effects"], pair[1].attribute(IDS).effects, atol=1e-3)


def test_the_commands(pair, lexframe, folder):
    remote = json.loads(lexframe("read abc --remote --json --model", folder).stdout)
    local = json.loads(lexframe("read abc --rank 4 --json --model", folder).stdout)
    assert remote["calibration"]["rank"] == 4
    assert_allclose(*(each["readings"]["order1"]["probs"] for each in (remote, local)), atol=1e-3)
    job = lexframe("jobs submit abc --model", folder).stdout.strip()
    assert json.loads(lexframe("jobs fetch --json", job).stdout) == remote
    listed = [json.loads(line) for line in lexframe("models --remote --json").stdout.splitlines()]
    assert [
        item["supported"] for item in listed if item["running"] and item["model"] == folder
    ] == [True]
    checks = [json.loads(line) for line in lexframe("doctor --json").stdout.splitlines()]
    assert checks[-1]["found"] == "by identity probes" and all(check["ok"] for check in checks)


@pytest.mark.parametrize(
    "key, cause",
    [("", "needs an API key"), ("nonsense", "refuses"), (str(uuid.UUID(int=1)), "refuses")],
)
def test_no_key_and_bad_keys(lexframe, folder, key, cause, monkeypatch):
    monkeypatch.setenv("NDIF_API_KEY", key)
    message = lexframe("read abc --remote --methods logit --model", folder, status=1).stderr
    assert cause in message and "login.ndif.us" in message and (not key or key not in message)


def test_a_model_that_the_server_cannot_start(lexframe, folder, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        os.link(f"{folder}/{name}", tmp_path / name)
    assert (
        "not hosted"
        in lexframe("read abc --remote --methods logit --model", tmp_path, status=1).stderr
    )


def test_smollm2():
    frames = lfr.LexFrame("smollm2", remote=True), lfr.LexFrame("smollm2", rank=72)
    assert all(each.is_meta for each in frames[0].model._module.parameters())
    torch.set_num_threads(2)
    assert [frame.calibrate(sequences=10).rank for frame in frames] == [72, 72]
    edits = [halve, lfr.Ablate(12, "mlp")]
    found = [
        f.compare(PROMPT, methods=ORDERS, track=[" Paris", " the"], edits=edits) for f in frames
    ]
    for method in ORDERS:
        assert_allclose(*(item[method].tracked_probability for item in found), atol=1e-3)
    assert_allclose(*(f.attribute(PROMPT, order="inf").effects for f in frames), atol=0.01)
    assert (
        cosine(*(f.readout(PROMPT, [" Paris"], layers=[15]).vectors for f in frames)).min() > 0.99
    )


def test_the_manuals_remote_blocks(lexframe, folder, monkeypatch):
    manual.prepare(folder, monkeypatch)
    assert sum(manual.run_page(page, lexframe, runs=["remote"]) for page in manual.PAGES) >= 2
