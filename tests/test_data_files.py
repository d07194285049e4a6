"""Data sets as they are really laid out, and their answers as they are really typed."""

import json
import unicodedata
from pathlib import Path

import pytest

import lexframe_remote as lfr

NESTED = [
    {"id": 1, "fact": {"prompt": "{} is", "subject": "Mary", "answer": {"text": "Paris"}}},
    {"id": 2, "fact": {"prompt": "of {subject}", "subject": "John", "answer": {"text": "Rome"}}},
]


@pytest.fixture
def run(lexframe, folder):
    def lines_of(name, content, line, command="read --method logit", status=0):
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
        done = lexframe(f"{command} -m {folder} --json --input {name} {line}", status=status)
        return [json.loads(each) for each in done.stdout.splitlines()], done.stderr

    return lines_of


def tracked_in(found):
    return [
        (each["prompt"]["text"], each["readings"]["logit"]["tracked"][0]["token"]) for each in found
    ]


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_name_is_found_in_text_and_not_in_bytes(frame, form):
    def place(text, *name, **options):
        text = unicodedata.normalize(form, text)
        found = frame.read(text, method="logit", positions=lfr.At(*name, **options))
        return bytes(text, "utf-8")[: found.positions[0] + 1].decode()

    assert place("Then Tom and Ann left, Tom waved", " Tom", occurrence=0) == "Then Tom"
    assert place("Zürich was rich", "rich").endswith("was rich")
    for spelling in ("NFC", "NFD"):
        assert (
            len(place("a café b", unicodedata.normalize(spelling, "café")))
            == {"NFC": 6, "NFD": 7}[form]
        )
    with pytest.raises(lfr.InputError, match="not in the prompt"):
        place("a café b", "cafe")


def test_stray_spaces_are_no_part_of_an_answer(run):
    table, score = 'prompt,a\nit,"Paris "\nit,"  Paris"\n', "score --method logit"
    assert [each["tokens"] for each in run("a.csv", table, "--target-column a", score)[0]] == [
        [" Paris"]
    ] * 2
    assert (
        run("a.csv", table, "--target-column a --answers as-typed", score)[0][0]["tokens"][-1]
        == " "
    )
    assert "is empty" in run("a.csv", 'prompt,a\nit," "\n', "--target-column a", score, 2)[1]


def test_digits_after_a_digit_get_no_space(run):
    found = run("a.csv", "prompt,a\nuntil 18,40\nuntil,40\n", "--track-column a")[0]
    assert tracked_in(found) == [("until 18", "4"), ("until", " ")]


def test_a_row_that_is_a_template_is_filled_or_gets_a_warning(run):
    table = "prompt,subject\n{} flows,Rome\n"
    assert "--template-column prompt" in run("a.csv", table, "")[1]
    (found,), said = run("a.csv", table, "--template-column prompt")
    assert found["prompt"]["text"] == "Rome flows" and not said
    assert not run("a.csv", "prompt,kind\nf() {} x,code\n", "")[1]
    assert (
        run("a.csv", table, r"--template 'Q: {}\nA\\n'")[0][0]["prompt"]["text"] == "Q: Rome\nA\\n"
    )


def test_dotted_names_reach_inside(run):
    answer = "--track-column Fact.answer.TEXT"
    assert tracked_in(run("a.json", NESTED, f"--template-column fact.prompt {answer}")[0]) == [
        ("Mary is", " Paris"),
        ("of John", " Rome"),
    ]
    assert tracked_in(run("a.json", NESTED, f"--template '{{fact.subject}}:' {answer}")[0])[1] == (
        "John:",
        " Rome",
    )
    found, said = run("a.json", NESTED, "--column fact.prompt --group-by fact.subject")
    assert (
        list(found[-1]["summary"]["groups"]) == ["Mary", "John"]
        and "--template-column fact.prompt" in said
    )
    assert "'fact.prompt'" in run("a.json", NESTED, "", status=2)[1]


@pytest.mark.parametrize("line", ["--template '{} is'", "--template '{key} is'"])
def test_a_records_key_is_a_column(run, line):
    records = {"Mary": {"city": "Paris"}, "John": {"city": "Rome"}}
    assert tracked_in(run("a.json", records, f"{line} --track-column city")[0]) == [
        ("Mary is", " Paris"),
        ("John is", " Rome"),
    ]


def test_another_run_on_the_same_file_keeps_a_stopped_runs_progress(
    lexframe, folder, home, monkeypatch
):
    Path("a.csv").write_text("prompt,a\n" + "ab, Rome\n" * 3)
    patch, usual, seen = (
        f"patch -m {folder} --input a.csv --json --source cd",
        lfr.Patching.to_json,
        [],
    )

    def interrupted(result):
        if len(seen) == 1:
            raise KeyboardInterrupt
        seen.append(result)
        return usual(result)

    with monkeypatch.context() as patched:
        patched.setattr(lfr.Patching, "to_json", interrupted)
        lexframe(patch, status=130)
    lexframe(f"score -m {folder} --input a.csv --json --target-column a --method logit")
    lexframe(patch, "--part", "mlp")
    assert "2 prompts are done" in lexframe(patch, "--resume").stderr
