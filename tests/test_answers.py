"""Answers, spellings, a prompt's own options and template options."""

import json
import warnings

import numpy as np
import pytest
import transformers
from numpy.testing import assert_array_equal
from tiny_models import WIDTH, random_ids, save_tiny, tiny_model, tiny_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lexframe_remote as lfr

IDS, SOURCE = random_ids(7), random_ids(7, seed=1)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "prompt, answer, spelt",
    [
        ("in the city of", "Paris", " Paris"),
        ("in the city of", " Paris", " Paris"),
        ("in the city of ", "Paris", "Paris"),
        ("Answer:\n", "Paris", "Paris"),
        ("Answer:", "Paris", " Paris"),
        ('the word is "', "gato", "gato"),
        ("das Wort „", "Haus", "Haus"),
        ('he said "no"', "and", " and"),
        ("er sagte „nein“", "und", " und"),
        ("the dogs'", "bones", " bones"),
        ("c'est l'", "eau", "eau"),
        ("f(", "x", "x"),
        ("the end", ".", "."),
        ("it is", "-3", " -3"),
        ("it costs $", "5", "5"),
        ("2+2=", "4", "4"),
        ("2 + 2 =", "4", " 4"),
        ("法国的首都是", "巴黎", "巴黎"),
        ("cat in Chinese is", "猫", " 猫"),
        (CHAT, "Paris", "Paris"),
        ([*CHAT, {"role": "assistant", "content": "It is"}], "Paris", " Paris"),
    ],
)
@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
def test_an_answer_continues_its_prompt(frame, prompt, answer, spelt):
    found = frame.read(prompt, method="logit", layers=-1, track=[lfr.Answer(answer)])
    ids = frame.tokenize(spelt).ids
    assert (found.tracked_names[0], found.tracked_ids[0]) == (spelt, ids[0])
    assert found.tracked_first_of == (spelt if len(ids) > 1 else None,)


@pytest.fixture
def tracked(lexframe, folder, tmp_path):
    def run(name, content, more=""):
        (tmp_path / name).write_text(content)
        line = f"read --input {name} --track-column a --methods logit --json {more} --model"
        result = lexframe(line, folder)
        lines = map(json.loads, result.stdout.splitlines())
        return [each["readings"]["logit"]["tracked"][0] for each in lines], result.stderr

    return run


def test_a_column_of_answers(tracked):
    content = 'prompt,a\ncity of,Paris\ncity of,Rome Sud\n"say """,no\n'
    found, said = tracked("in.csv", content)
    assert [(each["token"], each.get("first_of")) for each in found] == [
        (" Paris", None),
        (" Rome", " Rome Sud"),
        ("n", "no"),
    ]
    assert said.count("2 of 3 answers got a space") == 1
    assert tracked("in.csv", content, "--answers as-typed")[0][0]["token"] == "P"


def test_numbers_are_ids_or_text_and_say_which(tracked):
    as_json, as_table = ("in.jsonl", '{"prompt": "x=", "a": 7}'), ("in.csv", "prompt,a\nx=,7\n")
    for file, token, settled, other in ((as_json, "&", "text", "7"), (as_table, "7", "ids", "&")):
        (found,), said = tracked(*file)
        assert found["token"] == token and "'&'" in said and "--answers" in said
        (found,), said = tracked(*file, f"--answers {settled}")
        assert found["token"] == other and not said


CALLS = {
    "read": lambda f, p, t: f.read_many([p, p], method="logit", track=[t]),
    "attribute": lambda f, p, t: f.attribute(p, method="logit", target=t),
    "patch": lambda f, p, t: f.patch(p, source=p, target=lfr.Contrast(5, t)),
    "readout": lambda f, p, t: f.readout(p, [t], method="logit"),
    "steer": lambda f, p, t: f.steer(p, toward=t, layer=1, method="logit"),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_token_without_its_likelier_space_warns_once(name):
    model, tokenizer = tiny_model("gptj"), tiny_tokenizer()
    tokenizer.add_tokens(["Paris", "Rome"])
    model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(["ĠParis", "Rome"])] = 12
    model.lm_head.bias.data[9] = 20
    frame = lfr.LexFrame(model, tokenizer=tokenizer)
    frame._backend.vocabulary.single = lambda text: tokenizer.vocab.get(text.replace(" ", "Ġ"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        CALLS[name](frame, "city of", "Rome")
        assert not caught
        CALLS[name](frame, "city of", "Paris")
    assert len(caught) == 1 and "' Paris' than 'Paris'" in str(caught[0].message)


def test_sentencepiece_adds_no_space_to_a_newline_or_an_answer():
    pieces = ["<unk>", "▁", "▁is", "▁Paris", "Paris", "(", "<0x0A>"]
    backend = Tokenizer(models.Unigram([(each, -1.0) for each in pieces], 0, byte_fallback=True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>")
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tokenizer)
    assert frame.read("is", method="logit", track=["\n"]).tracked_ids == [6]
    for prompt, token in (("is", 3), ("is (", 4)):
        assert frame.read(prompt, method="logit", track=[lfr.Answer("Paris")]).tracked_ids == [
            token
        ]


AT_A_POSITION = {
    "attribute": lambda f, p, **at: f.attribute(p, source=SOURCE, **at).effects,
    "steer": lambda f, p, **at: f.steer(p, layer=2, **at).margins,
    "readout": lambda f, p, **at: f.readout(p, [5], **at).vectors,
    "basis": lambda f, p, **at: f.basis(p, [5], layers=3, **at).vectors,
    "vectors": lambda f, p, **at: f.read_vectors(np.ones(WIDTH), layer=1, prompt=p, **at).kl,
    "states": lambda f, p, **at: f.states([p], **at),
}


@pytest.mark.parametrize("name", AT_A_POSITION)
def test_a_prompts_own_position_is_honoured(frame, name):
    call = AT_A_POSITION[name]
    assert_array_equal(call(frame, lfr.Prompt(IDS, positions=[2])), call(frame, IDS, position=2))
    for options, cause in (({"positions": [1, 2]}, "one position"), ({"track": [5]}, "tracked")):
        with pytest.raises(lfr.InputError, match=cause):
            call(frame, lfr.Prompt(IDS, **options))


def test_positions_in_patching_sources_and_generation(frame):
    here, there = lfr.Prompt(IDS, positions=[2]), lfr.Prompt(SOURCE, positions=[4])
    expected = frame.patch(IDS, source=SOURCE, positions=[2], source_positions=[4]).effects
    assert_array_equal(frame.patch(here, source=there).effects, expected)
    patches = lfr.Patch(1, there), lfr.Patch(1, SOURCE, source_position=4)
    assert_array_equal(*(frame.states([IDS], edits=[each]) for each in patches))
    with pytest.raises(lfr.InputError, match="carries positions"):
        frame.generate(here)


def test_template_options(lexframe, tmp_path):
    tokenizer, folder = tiny_tokenizer(), save_tiny(tmp_path / "model", "llama")
    tokenizer.chat_template = "{{ strftime_now('%Y') }}{{ 'fast' if enable_thinking is false }}"
    tokenizer.save_pretrained(folder)
    read = f"read Hi --chat --methods logit --json --model {folder}"
    assert "today's date" in lexframe(read).stderr
    fixed = lexframe(
        f"{read} --template-option enable_thinking=false --template-option date=1999-01-01"
    )
    assert json.loads(fixed.stdout)["prompt"]["text"] == "1999fast" and not fixed.stderr
    assert "no option 'thinking'" in lexframe(f"{read} --template-option thinking=0").stderr
    with pytest.raises(lfr.InputError, match="need a chat"):
        lfr.LexFrame(folder).read(lfr.Prompt("Hi", template_options={"a": 1}))


def test_the_command_takes_blocks_and_heads_as_papers_name_them(lexframe, folder):
    def run(line):
        return lexframe(f"{line} --model", folder).stdout

    by_layer = run("read abc --layers 3 --ablate 2:attention:1")
    assert run("read abc --layers b2 --ablate 1.1") == by_layer and "head 1.1" in by_layer
    assert json.loads(run("steer abc --layer b1 --max-new-tokens 1 --json"))["layer"] == 2
    assert "direct attribution" in run("attribute abc --method direct")
