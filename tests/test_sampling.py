"""Replies in batches: each equals its own single call, and samples follow transformers' rules."""

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from tiny_models import WIDTH, random_ids
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import lexframe_remote as lfr

VECTORS = np.random.default_rng(0).normal(size=(2, WIDTH))
PROMPTS = [
    lfr.Prompt(random_ids(9), edits=[lfr.Add(1, VECTORS[0], position="generated")]),
    lfr.Prompt(
        random_ids(3, 1),
        edits=[lfr.Swap(2, *VECTORS, position="all"), lfr.Noise(0, 1, position="all")],
    ),
    lfr.Prompt(
        random_ids(6, 2), edits=[lfr.Patch(1, random_ids(4), position=1), lfr.Ablate("2.1")]
    ),
    random_ids(6, 3),
]
DRAWN = {"temperature": 1.0, "top_p": 0.9, "max_new_tokens": 6}


@pytest.mark.parametrize("which", [["olmo3"], ["gpt2"], ["gptj"], ["gemma2", "general"]])
def test_each_reply_equals_a_single_call_with_its_seed(which):
    frame = calibrated(*which)[0]
    replies = frame.generate_many(PROMPTS, samples=2, seed=3, **DRAWN)
    assert len({reply.seed for reply in replies}) == len({reply.text for reply in replies}) == 8
    for index, reply in enumerate(replies):
        alone = frame.generate(PROMPTS[index // 2], seed=reply.seed, **DRAWN)
        assert reply.ids.tolist() == alone.ids.tolist() and reply.info.edits == alone.info.edits
    streamed = frame.stream("generate", PROMPTS, start=1, samples=2, seed=3, **DRAWN)
    assert [each.text for each in streamed] == [each.text for each in replies[2:]]


def test_a_batch_takes_one_pass_a_token(frame):
    passes = []
    with frame.model._module.register_forward_pre_hook(lambda *_: passes.append(1)):
        frame.generate(PROMPTS[-1], max_new_tokens=1)  # a new hook makes the model be checked anew
        passes.clear()
        frame.generate_many([PROMPTS[0], *PROMPTS[2:]], samples=3, **DRAWN)
    assert len(passes) <= 6 + 3  # the patch's source, and a look at whether the model has changed


def test_samples_follow_transformers(frame, model):
    ids = random_ids(5)
    scores = reference.run(model, ids)[1][:, -1]
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(8), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = scores[0].softmax(-1)
    replies = frame.generate_many(
        [ids], samples=1500, temperature=0.7, top_k=8, top_p=0.8, seed=0, max_new_tokens=1
    )
    counts = torch.bincount(
        torch.tensor([each.ids[0] for each in replies]), minlength=len(expected)
    )
    assert ((counts > 0) == (expected > 0)).all() and (counts / 1500 - expected).abs().max() < 0.04


def test_a_reply_ends_at_its_own_stop(frame, monkeypatch):
    whole = frame.generate_many(PROMPTS[2:], max_new_tokens=6)
    monkeypatch.setattr(frame._backend, "stop_ids", lambda: [int(whole[0].ids[1])])
    cut = frame.generate_many(PROMPTS[2:], max_new_tokens=6)
    assert len(cut[0].ids) <= 2 and cut[1].text == whole[1].text


def test_options_that_would_mislead(frame):
    with pytest.warns(lfr.LexFrameWarning, match="temperature"):
        frame.generate_many(["a"], samples=2, max_new_tokens=1)
    with pytest.raises(lfr.InputError, match="top_p"):
        frame.generate("a", temperature=1, top_p=90)
