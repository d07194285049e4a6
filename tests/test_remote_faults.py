"""Each fault ends soon, with status 1, the host, the cause and the fix, and never the key."""

import json
import re
import shutil
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
import transformers
from any_model import tiny_settings
from pretend_sandbox import QUOTA_SPENT, pretend_server
from stand_in import StandIn
from tiny_models import random_sequences, save_tiny, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.backends.hosted import RemoteBackend
from lexframe_remote.backends.local import LocalBackend
from lexframe_remote.models import limits

KEY = "not-a-real-key-0123"
JOB = "/response/job1"


def failed(description):
    return {JOB: [(200, {"status": "ERROR", "description": description})]}


def hosted(name, **more):
    entry = {"repo_id": name, "model_key": "its-own-key", "application_state": "RUNNING"}
    return {"/status": [(200, {"deployments": {name: entry | more}})]}


UNPINNED = "Model is not pinned and hotswapping is not supported for this API key. See the list."
PINNED = hosted("a/b", pinned=True, config='{"model_type": "llama"}')
FAULTS = {
    "bad key": (
        {"/request": [(400, {"detail": f"Invalid API key format: '{KEY}'"})]},
        "NDIF_API_KEY",
    ),
    "frozen": ({"/request": [("freeze", None)]}, "did not answer within 0.5 s"),
    "unpinned": (
        PINNED | failed(UNPINNED),
        "runs only pinned models. Pinned, and so open to every key: a/b.",
    ),
    "unpinned at once": (PINNED | {"/request": [(403, {"detail": UNPINNED})]}, "every key: a/b."),
    "unpinned, unlisted": (
        {"/status": [(504, b"slow")]} | failed(UNPINNED),
        "did not list its models (504",
    ),
    "full": (failed("Could not deploy this model. CANT_ACCOMMODATE: placed 0 of 1"), "is full"),
    "versions at its start": (
        failed("Could not deploy this model. ImportError: x"),
        "Versions do not fit",
    ),
    "several GPUs": (
        failed("RuntimeError: Expected all tensors to be on the same device"),
        "several GPUs",
    ),
    "frozen in a job": ({JOB: [("freeze", None)]}, "jobs fetch job1"),
    "stuck in the queue": ({JOB: [(200, {"status": "QUEUED"})]}, "still queued"),
    "not hosted": (failed("Could not deploy this model."), "not hosted"),
    "time limit": (failed("Your job exceeded the execution timeout of 60s."), "time limit"),
    "memory": (failed("torch.OutOfMemoryError: CUDA out of memory."), "--memory-budget"),
    "versions": (
        {"/request": [(400, {"detail": "0.8.1 is below the minimum supported"})]},
        "nnsight 0.99.0; this machine has python",
    ),
    "upload": ({"/request": [(413, b"<html>too large</html>")]}, "--rank"),
    "upload unparsed": (
        {"/request": [(400, {"detail": "error parsing the body"})]},
        "refused the upload",
    ),
    "expired": ({"/result": [(403, b"")]}, "expired"),
    "forgotten": ({JOB: [(404, {})]}, "unknown"),
    "quoted key": (failed(f"ValueError: {KEY}"), "[key]"),
    "no NDIF": ({"/request": [(200, b"<html>")]}, "NDIF_HOST"),
}


@pytest.fixture
def server(monkeypatch, home):
    stand_in = StandIn()
    monkeypatch.setenv("NDIF_HOST", stand_in.host)
    monkeypatch.setenv("NDIF_API_KEY", KEY)
    yield stand_in
    stand_in.close()


@pytest.fixture
def read(lexframe, folder):
    line = "read abc --remote --methods logit --timeout 0.5 --json --model"
    return lambda *more, **options: lexframe(line, folder, *more, **options)


@pytest.fixture
def answered(server, folder):
    return serve_reading(server, folder)


def serve_reading(server, folder, **options):
    """Gives the stand-in a real reply, and returns the reading that it holds."""
    usual, replies = LocalBackend.run, []
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(
            LocalBackend, "run", lambda *given: replies.append(usual(*given)) or replies[0]
        )
        found = lfr.LexFrame(folder).compare("abc", methods=["logit"], **options)
    server.serve_reply(replies[0])
    return found.to_json()["readings"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault(server, read, name, home):
    answers, fix = FAULTS[name]
    server.answers |= answers
    (message,) = read(status=1).stderr.splitlines()
    assert server.host in message and fix in message and KEY not in message
    assert len(server.posts()) <= 1
    assert not any(KEY.encode() in each.read_bytes() for each in home.rglob("*") if each.is_file())


def test_a_job_that_outlives_the_servers_own_limit(server, read, folder, monkeypatch):
    monkeypatch.setattr("lexframe_remote.backends.server.PATIENCE_SECONDS", 0.3)
    server.answers |= hosted(folder, execution_timeout_seconds=0.1)
    server.answers[JOB] = [(200, {"status": "RUNNING"})]
    assert "frozen" in read("--timeout", 60, status=1).stderr


def test_server_down(server, read):
    server.close()
    assert f"Cannot connect to {server.host}" in read(status=1).stderr


def test_the_key_is_in_no_traceback_and_goes_to_the_server_alone(server, answered, read, folder):
    read()
    assert {path for path, key, _ in server.seen if key is None} == {"/result"}
    assert KEY.encode() not in server.posts()[0]
    server.answers |= FAULTS["bad key"][0]
    with pytest.raises(lfr.RemoteError) as caught:
        lfr.LexFrame(folder, remote=True).read("abc", method="logit")
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_a_short_outage_is_outlasted_without_a_second_job(server, answered, read):
    server.answers[JOB][:0] = [(404, {}), (200, {"status": "RUNNING"}), ("drop", None)]
    assert json.loads(read("--timeout", 20).stdout)["readings"] == answered
    assert len(server.posts()) == 1


def test_a_lost_job_is_fetched_later(server, answered, read, lexframe):
    finished, server.answers[JOB] = server.answers[JOB], [("drop", None)]
    assert "lexframe jobs fetch job1" in read(status=1).stderr
    server.answers[JOB] = finished
    assert json.loads(lexframe("jobs fetch job1 --json").stdout)["readings"] == answered
    server.close()
    assert json.loads(lexframe("jobs fetch job1 --json").stdout)["readings"] == answered
    assert "unknown" in lexframe("jobs status nothing", status=1).stderr


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4", "v5", "v6", "v7", "v8"])
def test_a_stored_job_is_fetched(version, server, folder, home, tmp_path, monkeypatch):
    """It read layer 1 of "abc" by the logit lens, on a model in the folder "tiny"."""
    shutil.copytree(Path(__file__).parent / "stored" / version / "jobs", home / "jobs")
    monkeypatch.chdir(tmp_path)
    Path("tiny").symlink_to(folder)
    expected = serve_reading(server, folder, layers=[1], top_k=2)
    (job,) = lfr.Job.all()
    assert replace(job, host=server.host).result().to_json()["readings"] == expected


@pytest.mark.parametrize("status, posts", [(503, 3), ("drop", 1), (500, 1)])
def test_only_what_is_safe_is_sent_again(server, read, status, posts):
    server.answers["/request"] = [(status, {})]
    read(status=1)
    assert len(server.posts()) == posts


def test_the_deployments_own_key_and_dtype(server, answered, read, folder):
    server.answers |= hosted(folder, dtype="torch.bfloat16")
    assert "bfloat16, not float32" in read("--dtype", "float32", status=2).stderr
    read()
    assert [b"its-own-key" in each for each in server.posts()] == [True]


@pytest.mark.parametrize(
    "answer, cause", [(("freeze", None), "within 0.5 s"), ((504, b"no status"), "504: no status")]
)
def test_the_listing_never_blocks_a_job(server, answered, read, lexframe, answer, cause):
    server.answers["/status"] = [answer]
    assert json.loads(read().stdout)["readings"] == answered
    assert cause in lexframe("models --remote --timeout 0.5", status=1).stderr


def test_the_pinned_deployment_of_our_task_is_chosen(server, answered, read, folder, lexframe):
    about = {"repo_id": folder, "application_state": "RUNNING", "config": '{"model_type": "olmo3"}'}
    listed = {
        "one": about | {"model_key": "key-to-embed", "task": "feature-extraction", "pinned": True},
        "two": about | {"model_key": "key-unpinned", "task": "text-generation", "repo_id": "a/b"},
        "three": about | {"model_key": "key-pinned", "task": "text-generation", "pinned": True},
    }
    server.answers["/status"] = [(200, {"deployments": listed})]
    read()
    assert b"key-pinned" in server.posts()[0]
    found = [json.loads(line) for line in lexframe("models --remote --json").stdout.splitlines()]
    assert [(each["pinned"], each["supported"]) for each in found] == [
        (True, False),
        (True, True),
        (False, True),
    ]
    server.answers[JOB] = failed("stop here")[JOB]
    assert "nnsight 0.8.1" in lexframe("doctor --json", status=1).stdout
    assert b"key-pinned" in server.posts()[-1]


@pytest.mark.parametrize(
    "part", ["schema.request.RequestModel.metadata", "tracing.backend.Backend"]
)
def test_a_moved_part_of_nnsight_is_one_message(server, read, part, monkeypatch):
    monkeypatch.delattr(f"nnsight.{part}")
    (message,) = read(status=1).stderr.splitlines()
    assert "has changed a part" in message and "install nnsight==0.8.1" in message


def test_near_matches_are_named(server, lexframe):
    server.answers |= hosted("allenai/Olmo-3-1025-7B", config='{"model_type": "olmo3"}')
    assert (
        "allenai/Olmo-3-1025-7B"
        in lexframe("read a --remote --model allenai/Olmo-3-7B", status=1).stderr
    )
    found = json.loads(lexframe("models --remote --json").stdout)
    assert found["running"] is found["supported"] is True


def test_what_cannot_work_never_leaves_the_client(server, folder, monkeypatch):
    frame = lfr.LexFrame(
        folder, remote=True, calibration=lfr.LexFrame(folder).calibrate(sequences=2)
    )
    with pytest.raises(lfr.InputError, match="160 at most"):
        frame.read("x" * 161)
    monkeypatch.setattr(limits, "LARGEST_REQUEST", 1000)
    with pytest.raises(lfr.RemoteError, match="512 MB"):
        frame.read("abc")
    assert not server.posts()


def test_only_the_layers_that_a_call_needs_are_sent(server, folder, monkeypatch):
    frame = lfr.LexFrame(
        folder, remote=True, calibration=lfr.LexFrame(folder).calibrate(sequences=2)
    )
    sent = []
    monkeypatch.setattr(
        RemoteBackend, "submit", lambda _, request: sent.append(list(request["typical"])) or "job1"
    )
    frame.submit("read", "abc", layers=[2, 3])
    frame.submit("read", "abc", order="inf")
    assert sent == [[3, 4], []]


def test_nothing_leaves_the_machine_unasked(server, lexframe, folder):
    lexframe("read abc --methods logit --model", folder)
    lexframe("models")
    assert not server.seen


def test_half_of_a_reading_with_a_large_lens_is_no_job(server, folder):
    lens = lfr.LexFrame(folder, progress=False).fit_lens("tuned", random_sequences(), steps=1)
    server.answers[JOB] = [(200, {"status": "QUEUED"})]
    frame = lfr.LexFrame(folder, remote=True, lenses=lens, upload_budget="10kB", timeout=0.3)
    with pytest.raises(lfr.RemoteError, match="still queued") as error:
        frame.compare("abc", methods=["tuned", "native"])
    assert error.value.job_id is None and not lfr.Job.all()


def test_a_spent_quota_is_named_with_its_wait(server, tmp_path):
    """On the general route, where a crash of the check would be taken for the model's."""
    server.answers |= failed(QUOTA_SPENT)
    with pytest.raises(lfr.RemoteError, match=r"quota.*again in 7 min") as error:
        lfr.LexFrame(save_tiny(tmp_path, "llama"), remote=True, route="general").read(
            "a", order="inf"
        )
    assert error.value.retry_after == 420 and len(server.posts()) == 1


def test_a_calibration_waits_for_its_quota(folder, monkeypatch, capsys):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with pretend_server(lfr.LexFrame(folder).model, over_quota=[1]):
        made = lfr.LexFrame(folder, remote=True).calibrate(random_sequences(), cache=False)
    assert waits == [420] and len(made.maps) == 4 and "waits for 7 min" in capsys.readouterr().err


def test_each_request_names_its_attention(server, answered, read):
    read()
    assert re.search(rb'"attn_implementation": ?"sdpa"', server.posts()[0])


def test_a_model_that_is_deployed_with_its_images_is_addressed_by_its_own_key(server, tmp_path):
    transformers.AutoConfig.for_model("qwen3_5", **tiny_settings("qwen3_5")).save_pretrained(
        tmp_path
    )
    tiny_tokenizer().save_pretrained(tmp_path)
    server.answers |= hosted(str(tmp_path), task="image-text-to-text") | failed(UNPINNED)
    frame = lfr.LexFrame(tmp_path, remote=True)
    with pytest.raises(lfr.RemoteError, match="pinned"):
        frame.read("a", method="logit")
    assert b"its-own-key" in server.posts()[0] and hasattr(frame.model.model, "language_model")


def test_the_doctor_tries_a_derivative(server, lexframe, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    with pretend_server(lfr.LexFrame(folder, dtype="bfloat16").model, "refuses"):
        assert "trusted key" in lexframe("doctor --remote --model", folder, status=1).stderr
