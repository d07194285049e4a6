"""Activations, examples, patches and diffs on the real server, against hooks on this machine."""

import functools
import json
import os

import plain_hooks
import pytest
from every_call import close
from plain_hooks import PROMPTS, changed_copy
from safetensors.numpy import load_file
from tiny_models import WIDTH, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
MODEL = tiny_model("olmo3").requires_grad_(False)
TUNED = changed_copy(MODEL)


@functools.cache
def frame_of(folder, remote, route="auto"):
    assert os.environ["NDIF_API_KEY"] == os.environ["NDIF_CPU_USER_KEY"]
    frame = lfr.LexFrame(folder, remote=remote, route=route, rank=WIDTH, timeout=300)
    frame.calibrate(random_sequences())
    return frame


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    TUNED.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_activations_and_examples(folder, route):
    plain_hooks.records(frame_of(folder, True, route), MODEL)
    plain_hooks.finds_examples(frame_of(folder, True, route), MODEL)


@pytest.mark.parametrize(
    "ours, theirs, route", [(True, False, "auto"), (False, True, "auto"), (True, True, "general")]
)
def test_either_model_may_be_hosted(folder, tuned, ours, theirs, route):
    both = frame_of(folder, ours, route), MODEL, frame_of(tuned, theirs, route), TUNED
    plain_hooks.patches_values_and_models(*both)
    plain_hooks.diffs(*both)


def test_jobs(folder, tuned):
    hosted, here = (frame_of(folder, remote) for remote in (True, False))
    how = {"position": "all", "edits": [lfr.Patch("1.2", model=frame_of(tuned, False))]}
    jobs = hosted.submit("logits", PROMPTS, **how), hosted.submit("activations", PROMPTS, "2.mlp.7")
    for _ in ("from the server", "as it was kept"):
        logits, activations = (lfr.Job.load(job.id).result() for job in jobs)
        close(logits[2], here.logits(PROMPTS, **how)[2])
        close(activations["2.mlp.7"], here.activations(PROMPTS, "2.mlp.7")["2.mlp.7"])
    with pytest.raises(lfr.InputError, match="no job"):
        hosted.submit("diff", here, PROMPTS[0])


def test_the_commands(folder, tuned, lexframe):
    here = frame_of(folder, False)
    lexframe("activations hello --of 1.2 -o a.safetensors --remote -m", folder)
    close(load_file("a.safetensors")["1.2"], here.activations(["hello"], "1.2")["1.2"])
    line = f"diff hello --method logit --json --remote --other-local --other {tuned} -m"
    found = json.loads(lexframe(line, folder).stdout)
    close(found["kl"], here.diff(frame_of(tuned, False), "hello", method="logit").kl)
    assert found["remote"] and not found["other_info"]["remote"]
