"""Steering to a whole word or phrase. What transformers writes under plain hooks judges."""

import json
from string import ascii_letters

import numpy as np
import pytest
import torch
from conftest import in_half
from numpy.testing import assert_allclose

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
PROMPT = "the city of"
HOW = {"layer": 3, "direction": "fisher", "order": "inf", "whole": True}


def written(frame, model, edits, count, more=None):
    """Greedy, without a cache. ``more`` is a vector for the same layer, from position 1 on."""
    ids = frame.tokenize(PROMPT).ids.tolist()
    blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))

    def add(_, __, output):
        state = output[0] if isinstance(output, tuple) else output
        state[0, 1:] += 0 if more is None else torch.tensor(more)
        for edit in edits:
            state[0, edit.position : edit.position + 1] += torch.tensor(edit.vector)

    with blocks[HOW["layer"] - 1].register_forward_hook(add):
        for _ in range(count):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return frame.tokenize(ids[-count:]).text


def near(frame, prompt=PROMPT, count=3, edits=()):
    """Letters that a tiny model can be brought to: each the likeliest that is not on top."""
    text = ""
    for _ in range(count):
        reading = frame.read(prompt + text, method="logit", top_k=200, edits=edits)
        letters = (each for each in reading.output_tokens[0, 1:] if each in set(ascii_letters))
        text += next(letters)
    return lfr.Answer(text, as_typed=True)


def test_flipped_is_what_the_model_writes(each_family):
    frame, model = each_family
    for word in (near(frame), lfr.Answer("Ulm")):
        found = frame.steer(PROMPT, toward=word, **HOW)
        count = len(found.phrase_ids)
        assert found.written == written(frame, model, found.edits, count)
        assert found.flipped == (found.written == found.phrase)
        for edits in (found.edits, [found.edit]):
            assert frame.generate(PROMPT, edits=edits, max_new_tokens=count).text == found.written


@pytest.mark.parametrize("direction", ["fisher", "basis", "readout"])
def test_each_token_gets_its_move(frame, model, direction):
    word, how = near(frame), HOW | {"direction": direction, "margin": 0.1}
    found = frame.steer(PROMPT, toward=word, **how)
    last = len(found.prompt) - 1
    assert found.flipped and found.met and written(frame, model, found.edits, 3) == word.text
    assert [edit.position for edit in found.edits] == [last, last + 1, last + 2]
    assert written(frame, model, found.edits[:1], 3) != word.text
    assert found.step == max(move.step for move in found.moves)
    assert_allclose(found.kl, sum(move.kl for move in found.moves))
    alone = frame.steer(PROMPT, toward=word.text[0], **how | {"whole": False})
    assert_allclose(found.edits[0].vector, alone.edits[0].vector, atol=1e-5)


def test_a_token_that_comes_by_itself_gets_none(frame):
    word = near(frame)
    all_moves = frame.steer(PROMPT, toward=word, **HOW).edits
    found = frame.steer(PROMPT, toward=word, edits=all_moves[:2], **HOW)
    assert found.flipped and [edit.position for edit in found.edits] == [all_moves[2].position]
    assert str(found).count("no move needed") == 2
    assert set(found.to_pandas()["token"]) == {word.text[2]}
    with pytest.raises(lfr.InputError, match="already"):
        frame.steer(PROMPT, toward=word, edits=all_moves, **HOW)


def test_edits_go_on_over_the_phrase(frame, model):
    vector = np.random.default_rng(0).normal(size=frame.width).astype(np.float32)
    edits = [lfr.Add(HOW["layer"], vector, position="1:")]
    word = near(frame, edits=edits)
    found = frame.steer(PROMPT, toward=word, edits=edits, **HOW)
    assert found.flipped and written(frame, model, found.edits, 3, vector) == word.text
    assert written(frame, model, found.edits, 3) != word.text


def test_a_miss_says_how_far_it_got(frame, model, tmp_path):
    """A patch overwrites the moved state at the second token, so no move can get past it."""
    after = len(frame.tokenize(PROMPT))
    patch = lfr.Patch(4, "ab", position=after, source_position=0)
    with pytest.warns(lfr.LexFrameWarning, match="1 of its 3 tokens"):
        found = frame.steer(PROMPT, toward=near(frame), edits=[patch], **HOW)
    assert not found.flipped and not found.met and found.reached == 1 and np.isnan(found.step)
    assert len(found.edits) == 2 and "not reached" in str(found)
    found.save(tmp_path / "steering")
    assert lfr.load(tmp_path / "steering").to_json() == found.to_json()


@pytest.mark.parametrize("route", ["auto", "general"])
def test_in_bfloat16_it_holds_in_a_generation(route):
    half = in_half("llama", route, torch.bfloat16)[0]
    found = half.steer(PROMPT, toward=near(half), **HOW)
    assert found.flipped and all(move.least_margin > 0 for move in found.moves)
    assert half.generate(PROMPT, edits=found.edits, max_new_tokens=3).text == found.phrase


def test_a_word_that_is_not_steered_to_whole_gets_a_warning(frame):
    with pytest.warns(lfr.LexFrameWarning, match="whole=True"):
        frame.steer(PROMPT, toward=lfr.Answer("Ulm"), **HOW | {"whole": False})
    with pytest.warns(lfr.LexFrameWarning, match="as typed"):
        assert frame.steer(PROMPT, toward="Ulm", **HOW).phrase == "Ulm"


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "by its text"),
        ({"toward": lfr.Word("Paris")}, "by its text"),
        ({"toward": " Ulm", "changes": {5: 1}}, "no token to steer toward"),
        ({"toward": " Ulm", "position": 1}, "last token"),
        ({"toward": " a" * 20}, "32 at most"),
        ({"toward": lfr.Answer(" ")}, "blank"),
        ({"toward": " Ulm", "edits": [lambda model: None]}, "function"),
    ],
)
def test_bad_phrases(frame, options, message):
    with pytest.raises(lfr.InputError, match=message):
        frame.steer(PROMPT, **HOW | options)


def test_the_command(lexframe, folder):
    word = near(lfr.LexFrame(folder), "ab-").text
    line = f"steer ab- -m {folder} --layer 3 --direction fisher --toward {word} --whole"
    found = json.loads(lexframe(f"{line} --max-new-tokens 1 --json").stdout)
    assert found["flipped"] and found["continuations"]["after"] == word and found["reached"] == 3
    assert "in place of" in lexframe(line).stdout
