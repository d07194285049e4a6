"""Where a reply ends, what it says of itself, and the chats that it can follow."""

import csv
import json
import signal
from pathlib import Path

import pytest
from tiny_models import random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.operations import runner

IDS = random_ids(6)
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
CALLS_A_TOOL = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}


def rows_in(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_reply_ends_before_its_stop_text(frame):
    whole = frame.generate(IDS, max_new_tokens=20)
    letters = [
        i for i, token in enumerate(whole.tokens[:-1]) if len(token + whole.tokens[i + 1]) == 2
    ]
    for stop in (whole.tokens[letters[0]], "".join(whole.tokens[letters[-1] :][:2])):
        cut = frame.generate(IDS, max_new_tokens=20, stop=["never said", stop])
        assert cut.text == whole.text[: whole.text.index(stop)] == "".join(cut.tokens)
    empty = frame.generate(IDS, stop=whole.text[0])
    assert empty.text == "" and len(empty.ids) == 0 and len(empty.to_pandas()) == 1
    with pytest.raises(lfr.InputError, match="at least one character"):
        frame.generate(IDS, stop=[""])


def test_a_stop_text_saves_the_rest_of_the_work(frame):
    word = next(t for t in frame.generate(IDS, max_new_tokens=20).tokens if len(t) == 1)
    with lfr.Context() as context:
        frame.generate(IDS, max_new_tokens=100, stop=word)
    assert context.progress.share <= 0.2


def test_a_reply_ends_with_a_turn_that_only_the_tokenizer_knows():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = tokenizer.chat_template.replace("}}\n", "}}<end>\n")
    end = tokenizer.convert_tokens_to_ids("<end>")

    def say_the_end(model):
        model.lm_head.output[..., end] += 100

    reply = lfr.LexFrame(model, tokenizer=tokenizer).generate(
        [{"role": "user", "content": "hi"}], edits=[say_the_end]
    )
    assert reply.ids.tolist() == [end]


@pytest.mark.parametrize("options", [{"temperature": 1e-50}, {"temperature": 1.0, "top_p": 1e-50}])
def test_the_coldest_draws_are_greedy(frame, options):
    assert frame.generate(IDS, **options).text == frame.generate(IDS).text


@pytest.mark.parametrize(
    "make",
    [
        lambda f: lfr.Noise(1, 10**400),
        lambda f: lfr.Noise(1, 1e300),
        lambda f: lfr.Add(1, [10**400]),
        lambda f: f.generate(IDS, temperature=10**400),
    ],
)
def test_a_number_too_large_to_hold_is_refused(frame, make):
    with pytest.raises(lfr.InputError, match="finite"):
        make(frame)


def test_settings_of_the_model_that_are_not_applied_get_a_notice():
    model = tiny_model("llama")
    model.generation_config.repetition_penalty = 1.3
    with pytest.warns(lfr.LexFrameWarning, match="repetition_penalty=1.3"):
        lfr.LexFrame(model, tokenizer=tiny_tokenizer()).generate(IDS, max_new_tokens=1)


def test_parts_and_tool_calls_are_rendered_as_the_template_can(frame):
    chat = [{"role": "user", "content": PARTS}, CALLS_A_TOOL, {"role": "tool", "content": "3"}]
    assert frame.tokenize(chat).text == "<s>[user]ab\n[assistant]\n[tool]3\n[assistant]"
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content or [] %}({{ part.text }}){% endfor %}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %};{% endfor %}"
    )
    knowing = lfr.LexFrame(tiny_model("llama"), tokenizer=tokenizer)
    assert knowing.tokenize(chat).text == "(a)(b);add;3;"
    assert knowing.tokenize(chat[:2]).text == "(a)(b);add;"
    with pytest.raises(lfr.InputError, match="images"):
        frame.tokenize([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}])


def test_a_file_of_prompts_gives_rows_that_say_whose_they_are(lexframe, folder):
    chat = [{"role": "user", "content": PARTS}, CALLS_A_TOOL, {"role": "tool", "content": "3"}]
    lines = [{"prompt": "It is", "topic": "one"}, {"prompt": chat, "topic": "two"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    line = "generate --input in.jsonl --samples 2 --temperature 1 --seed 3 --max-new-tokens 2"
    lexframe(line, "--stop", "\\n\\n", "--ablate", "1.mlp", "--csv", "out.csv", "-m", folder)
    rows = rows_in("out.csv")[::2]
    assert [(row["topic"], row["sample"]) for row in rows] == [
        (t, s) for t in ("one", "two") for s in "01"
    ]
    assert rows[0]["prompt"] == "It is" and rows[0]["edits"].startswith("Ablate")
    edits = [lfr.Ablate("1.mlp", position="generated")]
    again = lfr.LexFrame(folder).generate(
        "It is", edits=edits, temperature=1, seed=int(rows[1]["seed"])
    )
    assert again.ids[0] == int(rows[1]["token_id"])


def test_ctrl_c_keeps_the_finished_samples_and_a_file_resumes(lexframe, folder, monkeypatch):
    Path("in.txt").write_text("It is\n")
    line = f"generate --samples 200 --temperature 1 --seed 0 --max-new-tokens 1 -m {folder}"
    usual, runs = runner.run, []

    def interrupted(*arguments, **options):
        runs.append(None)
        if len(runs) % 2 == 0:
            signal.raise_signal(signal.SIGINT)
        return usual(*arguments, **options)

    lexframe(f"{line} --input in.txt --csv whole.csv")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patched:
        patched.setattr(runner, "run", interrupted)
        lexframe(f"{line} 'It is' --csv typed.csv", status=130)
        lexframe(f"{line} --input in.txt --csv out.csv", status=130)
    signal.signal(signal.SIGINT, before)
    assert rows_in("typed.csv") == rows_in("whole.csv")[:64]
    lexframe(f"{line} --input in.txt --csv out.csv --resume")
    assert rows_in("out.csv") == rows_in("whole.csv")
