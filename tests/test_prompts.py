"""Prompts, tokens and selections."""

import numpy as np
import pytest
import torch
import transformers
from tiny_models import MAX_LENGTH, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lexframe_remote as lfr
from lexframe_remote.text.tokens import Vocabulary

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_bos_appears_once_or_not_at_all(adds_bos):
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer(adds_bos))
    counts = [
        frame.tokenize(each).ids.tolist().count(0) for each in ("abc", "<s>abc", CHAT, [5, 6])
    ]
    assert counts == [int(adds_bos), 1, 1, 0]


def test_chat_uses_the_models_template(frame):
    assert frame.tokenize(CHAT).text == "<s>[system]Be brief.\n[user]Hi\n[assistant]"
    prefilled = frame.tokenize([*CHAT, {"role": "assistant", "content": "It is"}])
    assert prefilled.text.endswith("[assistant]It is") and prefilled.tokens[-1] == " is"


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, torch.tensor, lambda each: torch.tensor([each])]
)
def test_ids_come_in_any_container(frame, form):
    assert frame.tokenize(form([5, 6, 7])).ids.tolist() == [5, 6, 7]


def test_a_trailing_space_is_kept_with_a_warning(frame):
    with pytest.warns(lfr.LexFrameWarning, match="ends in a space") as caught:
        found = frame.read("city of ")
    assert found.prompt.tokens[-1] == " " and "city of␣" in found._repr_html_()
    assert caught[0].filename == __file__


def test_parts_of_a_character_are_escaped_bytes(frame):
    assert frame.tokenize("a中").tokens.tolist() == ["a", "\\xe4", "\\xb8", "\\xad"]
    assert frame.tokenize(frame.tokenize("a中😀").ids).text == "a中😀"


def test_sentencepiece_tokens_keep_their_spaces():
    pieces = ["<unk>", "▁", "▁Paris", "Paris", "<0xE4>", "<0x0A>", "中"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    vocabulary = Vocabulary(tokenizer, 8)
    assert vocabulary.texts(range(2, 8)).tolist() == [
        " Paris",
        "Paris",
        "\\xe4",
        "\n",
        "中",
        "<id 7>",
    ]
    assert [vocabulary.id_of(each) for each in (" Paris", "Paris", "中")] == [2, 3, 6]


def test_find(frame):
    assert frame.find("in Paris is Paris", "Paris is") == [2, 3]
    assert frame.find("in Paris is Paris", "Paris") == [2, 4]
    assert frame.find("in Paris is Paris", "Paris", occurrence=-1) == [4]
    assert frame.find("a中b", "中") == [1, 2, 3]
    with pytest.raises(lfr.InputError, match="not in the prompt"):
        frame.find("abc", "Rome")


def test_selections_count_from_the_end_and_exclude_their_end(frame):
    found = frame.read("abcdef", layers="-1,0:2", positions=slice(-3, -1))
    assert (found.layers.tolist(), found.positions.tolist()) == ([4, 0, 1], [3, 4])


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ("x" * (MAX_LENGTH + 1), {}, "161 tokens.*160 at most"),
        ([5, 300], {}, "300 is no token id"),
        ([1.5], {}, "no token id"),
        (["one", "two"], {}, "read_many"),
        ("\ud800", {}, "not valid Unicode"),
        ([{"role": "user"}], {}, "content"),
        ("abc", {"positions": 99}, "Position 99.*0 to 2"),
        ("abc", {"positions": "1:9"}, "Position 9"),
        ("abc", {"positions": "generated"}, "Generation"),
        ("abc", {"layers": [99]}, "Layer 99.*0 to 4"),
        ("abc", {"layers": []}, "No layer"),
        ("abc", {"top_k": 0}, "top_k"),
        ("abc", {"order": -1}, "Unknown order"),
        ("abc", {"order": 1, "method": "logit"}, "Both"),
        ("abc", {"method": "lens"}, "Unknown method"),
        ("abc", {"track": ["a", None]}, "None is no token"),
        ("abc", {"track": [[5, 6]]}, "is no token. Give a flat list"),
        ("abc", {"track": ["Paris"]}, "5 tokens: 'P', 'a'.*' Paris' is one token"),
    ],
)
def test_bad_input_is_refused_before_any_work(folder, prompt, options, cause, monkeypatch):
    monkeypatch.setattr("lexframe_remote.models.loading.load", None)
    with pytest.raises(lfr.InputError, match=cause):
        lfr.LexFrame(folder).read(prompt, **options)
