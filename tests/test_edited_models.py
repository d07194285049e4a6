"""Every call takes every edit, on both routes, and equals plain hooks."""

import dataclasses
import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import reference
from conftest import calibrated
from every_call import CALLS, EDITS, IDS, TARGET, close, value
from hooked_edits import hooks_for, shift
from live_hooks import Edited, weights_dropped
from pretend_sandbox import sandboxed
from test_any_decoder import calibrated_any
from tiny_models import random_ids

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize("which", ["llama-auto", "llama-general", "olmo3-general", "olmo3-sandbox"])
def test_every_call_under_an_edit(which, name):
    family, how = which.split("-")
    frame, model = calibrated(family, "general") if how == "general" else calibrated(family)
    edited = Edited(model, IDS, [EDITS[name]])
    assert (edited.states - Edited(model, IDS, []).states)[-1, -1].abs().max() > 1e-2
    with sandboxed() if how == "sandbox" else nullcontext():
        for call in CALLS:
            call(frame, edited)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_head_is_not_credited_with_what_it_read_at_ablated_sources(route):
    frame, model = calibrated("llama", route)
    edited = Edited(model, IDS, [EDITS["sources"]])
    found = frame.attribute(IDS, target=TARGET, order="inf", heads=True, edits=edited.edits)
    attention, projection = reference.attention(model, 3), reference.projection(model, 3)

    def run_without_sources(_, args, kwargs):
        with weights_dropped(edited.links(EDITS["sources"])):
            attention.forward(*args, **kwargs)

    hook = partial(attention.register_forward_pre_hook, run_without_sources, with_kwargs=True)
    outputs = reference.seen(model, IDS, projection, [hook])[0][0, -1].chunk(edited.heads)
    for head, weight in enumerate(projection.weight.chunk(edited.heads, dim=1)):
        left = weight @ outputs[head]
        without = reference.on_state(model, 3, shift(-1, -left))
        close(found.head_effects[2, head], value(edited) - value(edited, [without]))


@pytest.mark.parametrize("name", ["a head", "sources", "a head's sources", "a mask", "swap"])
@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_windows_caps_biases_and_repeated_tokens_on_the_general_route(family, name):
    frame, model = calibrated(family, "general")
    edited = Edited(model, [4, 4, 5, 4, 4, 5, 4], [EDITS[name]])
    for call in CALLS:
        call(frame, edited)


@pytest.mark.parametrize("name", ["an MLP", "attention", "a patched state", "noise", "swap"])
def test_states_are_carried_through_the_edited_layers_of_a_hybrid(name):
    frame, model = calibrated_any("qwen3_5_text")
    edits = [EDITS[name]]
    found = frame.read(IDS, order="inf", positions="all", edits=edits, through_edits=True)
    assert (
        found.kl.max() < 1e-4 < frame.read(IDS, order="inf", positions="all", edits=edits).kl.max()
    )
    logits = reference.run(model, IDS, hooks_by_layer(model, edits[0]))[1]
    close(found.output_probs, logits[0].softmax(-1).topk(5).values)
    gradient = frame.readout(IDS, [5], layers=1, order="inf", edits=edits).vectors[0, 0]
    step = 0.01 * gradient / np.linalg.norm(gradient)
    up, down = (
        frame.read(IDS, method="logit", layers=-1, track=[5], edits=[*edits, lfr.Add(1, each)])
        for each in (step, -step)
    )
    if name != "swap":  # whose coordinates are those of the unedited pass
        close(up.coefficient(5) - down.coefficient(5), 2 * step @ gradient)


def hooks_by_layer(model, edit):
    layers = edit.layer if isinstance(edit.layer, list) else [edit.layer]
    return hooks_for(model, IDS, [dataclasses.replace(edit, layer=each) for each in layers])


def test_a_reader_carries_through_edits_as_read_does(frame):
    options = {"edits": [lfr.Ablate(3, "mlp", position="all"), lfr.Mask(2, 1, position="3:")]}
    reader = frame.reader(through_edits=True, **options)
    for length in (5, 6, 7, 6):
        expected = frame.read(IDS[:length], through_edits=True, **options)
        close(reader(IDS[:length]).kl, expected.kl, 1e-4)
    assert np.abs(expected.kl - frame.read(IDS[:6], **options).kl).max() > 0.01


def test_a_result_says_through_which_layers_it_was_carried(frame, tmp_path):
    edits = [lfr.Ablate(3, "mlp")]
    default, through = (frame.read(IDS, edits=edits, through_edits=each) for each in (False, True))
    through.save(tmp_path / "saved")
    assert lfr.load(tmp_path / "saved").info.through_edits is True
    assert [each.to_json()["through_edits"] for each in (default, through)] == [False, True]
    assert "unedited layers" in str(default) and "unedited layers" not in str(through)
    assert "through_edits" not in frame.read(IDS).to_json()
    assert frame.attribute(IDS, edits=edits).info.through_edits is True
    with pytest.raises(lfr.InputError, match="through_edits"):
        lfr.summarise([default, through])


def test_the_command_carries_through_edits(lexframe, folder):
    line = f"read abcd --model {folder} --method native --ablate 3:mlp --json"
    default = json.loads(lexframe(line).stdout)
    through = json.loads(lexframe(line, "--through-edits").stdout)
    assert (default["through_edits"], through["through_edits"]) == (False, True)
    kl = [np.max(each["readings"]["native"]["kl"]) for each in (through, default)]
    assert kl[0] < 1e-4 < kl[1]


def test_edits_are_named_and_averaged_as_by_the_release_that_stored_them(frame):
    """The file has a reading under each of the edits."""
    stored = lfr.load(Path(__file__).parent / "stored" / "v4" / "edited.result")
    for then, edit in zip(stored, EDITS.values(), strict=True):
        now = frame.read(IDS, method="logit", layers=-1, top_k=1, edits=[edit])
        assert (now.info.edits, now.info.experiment) == (then.info.edits, then.info.experiment)
        for name in ("caption", "general"):
            assert getattr(now.info.edits[0], name) == getattr(then.info.edits[0], name)
        close(now.probs, then.probs, 1e-5)
        assert lfr.summarise([then, now]).count == 2


def test_a_mean_over_draws_of_noise_names_no_one_seed(frame):
    draws = [frame.read(IDS, method="logit", edits=[lfr.Noise(0, 1, seed=k)]) for k in (3, 4)]
    assert "seed=<each prompt's own>" in lfr.summarise(draws).info.edits[0]


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_sources_are_ablated_in_a_prompt_that_leaves_the_mixer_little_room(family):
    ids, edits = random_ids(100), [lfr.Ablate(2, "attention", sources=[1, 4], position="all")]
    general, opened = (calibrated(family, route)[0] for route in ("general", "auto"))
    close(*(frame.states_by_position(ids, edits=edits) for frame in (general, opened)))
    options = {"layers": 1, "positions": "all", "edits": edits, "through_edits": True}
    assert general.read(ids, order="inf", **options).kl.max() < 1e-4
