"""What a hosted model of true size needs: few bytes, linear work, and no read on the wrong GPU."""

import re
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from conftest import calibrated
from numpy.testing import assert_allclose
from pretend_sandbox import make_opaque, sandboxed
from tiny_models import (
    DEPTH,
    WIDTH,
    random_ids,
    random_sequences,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.backends import hosted, trace
from lexframe_remote.fitting import calibration_runs

IDS, SOURCE = random_ids(12), random_ids(12, seed=1)
EDITS = [
    lfr.Ablate(2, "attention", head=1, propagate=True),
    lfr.Ablate(2, "attention", head=2),
    lfr.Patch(3, SOURCE, part="mlp"),
    lfr.Ablate(4),
]
OPERATIONS = [
    lambda f: f.calibrate(random_sequences(), rank="8+heads", cache=False).maps[3]["head_shares"],
    lambda f: f.read(IDS, positions="all").probs,
    lambda f: f.readout(IDS, [5]).vectors,
    lambda f: f.calibrate(random_sequences(), cache=False).maps[3]["matrix"],
    lambda f: f.read(IDS, order=2, positions="all", edits=EDITS).probs,
    lambda f: f.attribute(IDS, heads=True, source=SOURCE).head_effects,
    lambda f: f.patch(IDS, source=SOURCE, part="attention", heads=True).effects,
    lambda f: f.readout(IDS, [5]).vectors,
]


def opaque_frame(family):
    return lfr.LexFrame(make_opaque(tiny_model(family)), tokenizer=tiny_tokenizer(), progress=False)


@pytest.mark.parametrize("family", ["olmo3", "llama", "gemma3_text", "gptj"])
def test_a_sandbox_touches_no_output_within_a_layer(family):
    """NDIF 0.1.2 would put it back on the first GPU, where it cannot be added to the stream."""
    usual, frame = calibrated(family)[0].with_calibration(), opaque_frame(family)
    for operation in OPERATIONS:
        with sandboxed() as traffic:
            found = operation(frame)
        assert not [place for place in traffic.places if re.search(r"\.\d+\..+\.output$", place)]
        assert_allclose(found, operation(usual), atol=2e-4)


def test_order_0_probes_no_attention():
    frame, traffic_of = opaque_frame("llama"), {}
    frame.calibrate(random_sequences(), cache=False)
    with sandboxed():
        frame.readout(IDS[:2], [5], layers=-1)  # the first use checks the derivatives
    for order in (0, 1):
        with sandboxed() as traffic_of[order]:
            frame.readout(IDS[:2], [5], layers=0, order=order)
    mlps_and_head = 4 * WIDTH * (DEPTH * 3 * 48 + 300)
    assert mlps_and_head < traffic_of[0].bytes < 1.3 * mlps_and_head < traffic_of[1].bytes


@pytest.fixture
def pretend_server(monkeypatch):
    """Remote frames run here, on a clock that only bytes advance, and under a time limit."""

    def serve(folder, limit=np.inf):
        model, jobs = lfr.LexFrame(folder).model, []

        def execute(backend, request, title=""):
            with sandboxed() as traffic:
                for _, arguments in request["programs"]:
                    if "clock" in arguments:
                        arguments["clock"] = lambda: traffic.bytes
                jobs.append({"upload": sum(each.nbytes for each in hosted._tensors(request))})
                reply = trace.run_here(model, request)
            jobs[-1]["seconds"] = traffic.bytes
            return reply

        monkeypatch.setattr(hosted.RemoteBackend, "execute", execute)
        monkeypatch.setattr(hosted.RemoteBackend, "time_limit", lambda _: limit)
        monkeypatch.setattr(calibration_runs, "FIRST_JOB_SECONDS", limit / 4)
        return jobs

    return serve


def test_a_calibrations_work_is_linear_in_depth_under_a_short_limit(
    pretend_server, tmp_path, capsys
):
    a_layer, totals = 4 * 16 * 64 * WIDTH * 4, {}
    for depth in (6, 24):
        folder = save_tiny(tmp_path / str(depth), "olmo2", num_hidden_layers=depth)
        jobs = pretend_server(folder, limit=6 * a_layer)
        frame = lfr.LexFrame(folder, remote=True, timeout=1e12)
        frame.read("a", method="logit")
        frame.calibrate(random_sequences(16, 64), cache=False)
        totals[depth] = sum(job["seconds"] for job in jobs[1:])
        assert 3 * a_layer < max(job["seconds"] for job in jobs) < 6 * a_layer
        assert totals[depth] < 1.2 * depth * a_layer
    assert totals[24] == pytest.approx(4 * totals[6], rel=0.05)
    assert "the other 23 need about" in capsys.readouterr().err


def test_a_large_lens_is_applied_between_two_small_requests(pretend_server, folder, home):
    local = lfr.LexFrame(folder, progress=False)
    lens = local.fit_lens("tuned", random_sequences(), steps=2)
    jobs = pretend_server(folder)
    frame = lfr.LexFrame(folder, remote=True, lenses=lens, upload_budget="10kB")
    for call in (
        lambda f: [
            each["tuned"].probs
            for each in f.compare_many([IDS, SOURCE[:5]], methods="tuned,native", edits=EDITS[1:2])
        ],
        lambda f: f.attribute(IDS, method="tuned").effects,
    ):
        jobs.clear()
        assert_allclose(call(frame), call(local), atol=1e-4)
        assert len(jobs) == 2 and max(job["upload"] for job in jobs) < 4 * WIDTH**2


def test_calibrations_and_lenses_come_from_the_hub(lexframe, folder, tmp_path, monkeypatch):
    shared = lfr.LexFrame(folder, progress=False).calibrate(sequences=2)
    (tmp_path / "someone" / "lenses").mkdir(parents=True)
    shared.save(tmp_path / "someone" / "lenses" / "tiny.safetensors")
    shutil.copytree(
        f"{lfr.__path__[0]}/../tests/stored/tuned_lens_package",
        tmp_path / "someone" / "lenses" / "tuned",
    )

    def download(repository, name, **_):
        if not (tmp_path / repository / name).is_file():
            raise huggingface_hub.errors.EntryNotFoundError("no such entry")
        return str(tmp_path / repository / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    line = (
        f"read abc --json --methods tuned,order0 --model {folder} --lens hf://someone/lenses/tuned"
    )
    assert (
        shared.fingerprint
        in lexframe(f"{line} --calibration hf://someone/lenses/tiny.safetensors").stdout
    )
    assert (
        "Cannot fetch other"
        in lexframe(f"{line} --calibration hf://someone/lenses/other", status=2).stderr
    )


ON_TWO_RANKS = """
import sys, nnsight, transformers, lexframe_remote as lfr
from lexframe_remote.backends import trace

plain = lfr.LexFrame(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], tp_plan="auto")
for work in (
    lambda: lfr.LexFrame(model, tokenizer=plain.tokenizer),
    lambda: trace.run_here(nnsight.NNsight(model), plain._backend.request([])),
):
    try:
        work()
    except Exception as error:
        print(error, flush=True)
"""


def test_tensor_parallelism_is_refused_beside_the_weights(tmp_path, monkeypatch):
    (tmp_path / "ranks.py").write_text(ON_TWO_RANKS)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = (
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29611"
    )
    command = [
        sys.executable,
        *launch.split(),
        tmp_path / "ranks.py",
        save_tiny(tmp_path / "model", "llama"),
    ]
    found = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert found.stdout.count("split by tensor parallelism") == 4, found.stdout + found.stderr
