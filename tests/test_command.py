"""The command, as a user types it."""

import csv
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from rich.cells import cell_len

import lexframe_remote as lfr

COMMAND = [sys.executable, "-m", "lexframe_remote_cli"]


@pytest.fixture
def on_tiny(lexframe, folder):
    return lambda line, *more, **options: lexframe(line, *more, "--model", folder, **options)


def strict_json(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def test_the_table(on_tiny):
    lines = on_tiny("read 'the city of'").stdout.splitlines()
    header = next(index for index, line in enumerate(lines) if line.startswith("layer"))
    assert lines[header].split() == [
        "layer",
        "logit",
        "lens",
        "KL",
        "order",
        "0",
        "KL",
        "order",
        "1",
        "KL",
    ]
    assert [line.split()[0] for line in lines[header + 1 : header + 6]] == list("01234")
    assert sum(word.startswith("*") for word in lines[header + 5].split()) == 3
    assert "Order 0 is what the state holds" in lines[-1] and "\x1b" not in "".join(lines)


@pytest.mark.parametrize(
    "line",
    [
        "read 'the city of 中文\n' --positions all --track ' Paris'",
        "read abc --methods logit,order0,order1,order2,native --top-k 3 --track a",
        "attribute abc --heads --target ' Paris' --against ' Rome'",
        "patch abcdefghijklmn --source nbcdefghijklma --heads",
        "steer abc --max-new-tokens 2",
        "eval readings --sequences 2 --length 16",
    ],
)
def test_every_table_fits_80_columns_and_has_json(on_tiny, line):
    assert 40 < max(map(cell_len, on_tiny(line).stdout.splitlines())) <= 80
    (found,) = strict_json(on_tiny(line, "--json").stdout)
    assert found["schema"] == 1 and found["dtype"] == "float32"


def test_json_holds_what_python_gives(on_tiny, folder):
    (found,) = strict_json(
        on_tiny("read abcd --json --layers 0,2:4 --positions 1:3 --track ' Paris' --top-k 2").stdout
    )
    expected = lfr.LexFrame(folder).read(
        "abcd", layers=[0, 2, 3], positions=[1, 2], track=[" Paris"], top_k=2
    )
    own = found["readings"]["order1"]
    assert (found["layers"], found["positions"], found["calibration"]["rank"]) == (
        [0, 2, 3],
        [1, 2],
        32,
    )
    assert found["prompt"]["tokens"] == list("abcd") and own["tokens"] == expected.tokens.tolist()
    assert_allclose(own["kl"], expected.kl, atol=1e-6)
    assert own["tracked"][0]["rank"] == expected.rank(" Paris").tolist()


def test_ablate_shows_before_and_after(on_tiny, folder):
    assert on_tiny("read abc --ablate 2:mlp").stdout.count("logit lens") == 2
    (found,) = strict_json(on_tiny("read abc --ablate 2:attention:1 --order 0 --json").stdout)
    for each, edits in ((found["before"], []), (found, [lfr.Ablate(2, "attention", head=1)])):
        expected = lfr.LexFrame(folder).read("abc", order=0, edits=edits)
        assert_allclose(each["readings"]["order0"]["probs"], expected.probs, atol=1e-6)


def test_chat(on_tiny):
    (found,) = strict_json(on_tiny("read Hi --chat --system Brief --prefill It --json").stdout)
    assert found["prompt"]["text"] == "<s>[system]Brief\n[user]Hi\n[assistant]It"


def test_a_file_of_prompts_carries_its_columns(on_tiny, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt,answer,layer\n7,=1+1, Paris,x\n8,中文,,y\n")
    found = strict_json(
        on_tiny("read --input in.csv --track-column answer --json --csv out.csv").stdout
    )
    assert [item["prompt"]["columns"]["id"] for item in found] == ["7", "8"]
    assert [len(item["readings"]["logit"]["tracked"]) for item in found] == [1, 0]
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["id"], row["prompt"], row["input_layer"]) for row in rows} == {
        ("7", "'=1+1", "x"),
        ("8", "中文", "y"),
    }
    assert len(rows) == 3 * 5 * (6 + 5)


def test_standard_input(on_tiny):
    found = strict_json(on_tiny("read --input - --json", stdin=b" one\r\n\r\ntwo\r\n").stdout)
    assert [item["prompt"]["text"] for item in found] == [" one", "two"]


def test_all_rows_are_checked_first_and_no_file_is_lost(on_tiny, tmp_path):
    (tmp_path / "in.txt").write_text("fine\n" * 200 + "x" * 999)
    (tmp_path / "out.csv").write_text("earlier work")
    result = on_tiny("read --input in.txt --csv out.csv", status=2)
    assert "in.txt, line 201" in result.stderr and not result.stdout
    assert (tmp_path / "out.csv").read_text() == "earlier work"
    assert "overwritten" in on_tiny("read --input in.txt --csv in.txt", status=2).stderr


def test_an_interruption_keeps_what_was_finished(on_tiny, tmp_path, monkeypatch):
    usual = lfr.LexFrame.stream

    def interrupted(*arguments, **options):
        yield next(usual(*arguments, **options))
        raise KeyboardInterrupt

    monkeypatch.setattr(lfr.LexFrame, "stream", interrupted)
    result = on_tiny("read --input - --json --csv out.csv --save out", stdin="one\ntwo", status=130)
    assert len(strict_json(result.stdout)) == len(lfr.load("out")) == 1
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == 3 * 5 * 5


def test_calibrate_and_cache(on_tiny, lexframe, home, tmp_path):
    (tmp_path / "own.md").write_text(np.random.default_rng(0).bytes(600).hex())
    (made,) = strict_json(
        on_tiny("calibrate --text own.md --sequences 4 --rank 8 --output c --json").stdout
    )
    (used,) = strict_json(on_tiny("read abc --calibration c --json").stdout)
    assert used["calibration"] == {"rank": 8, "fingerprint": made["calibration"]["fingerprint"]}
    (home / "calibrations" / "notes.txt").write_text("mine")
    assert "rank 8, 512 tokens" in lexframe("cache").stdout
    assert "Removed 1" in lexframe("cache clear").stdout
    assert (
        not lexframe("cache list --json").stdout and (home / "calibrations" / "notes.txt").exists()
    )


@pytest.mark.parametrize(
    "line, cause",
    [
        ("read ''", "empty"),
        ("read", "No prompt"),
        ("read abc --layers 99", "Layer 99"),
        ("read abc --positions 2:x", "Cannot read"),
        ("read abc --order 1 --methods logit", "Both"),
        ("read abc --ablate 1:2:3:4", "--ablate"),
        ("read abc --ablate 1:mlp:3", "head"),
        ("read abc --rank 99", "rank"),
        ("read abc --device tpu", "no device"),
        ("read abc --calibration missing", "no file"),
        ("read abc --plot out.gif", "png"),
        ("read abc --csv no/such/out.csv", "writable"),
        ("read abc --methods tuned", "lexframe fit tuned"),
        ("attribute abc --target Paris", "5 tokens"),
        ("patch abc --source abcd", "pair up"),
        ("eval readings --sequences 999", "needs 999 sequences"),
        ("eval readings --pairs 9", "takes no --pairs"),
    ],
)
def test_bad_input_is_one_line_and_status_2(on_tiny, line, cause, home):
    (message,) = on_tiny(line, status=2).stderr.splitlines()
    assert message.startswith("Error: ") and cause in message


def test_an_unknown_model_without_a_network(lexframe):
    (message,) = lexframe("read abc --model nobody/nothing", status=2).stderr.splitlines()
    assert "nobody/nothing" in message and "network" in message


@pytest.mark.parametrize(
    "line", ["--help", "read --help", "read x --order one", "read x --layers a", "models", "cache"]
)
def test_torch_is_not_imported_for_help_or_bad_arguments(line):
    found = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *line.split()],
        capture_output=True,
        text=True,
    )
    imported = {each.rpartition("|")[2].strip() for each in found.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported and "Traceback" not in found.stderr


def test_shell_completion():
    words = {
        "_LEXFRAME_COMPLETE": "complete_bash",
        "COMP_WORDS": "lexframe read --model ol",
        "COMP_CWORD": "3",
    }
    assert subprocess.check_output(COMMAND, env=os.environ | words, text=True).split() == ["olmo3"]


def test_a_terminal_takes_prompt_after_prompt(folder):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n" + b"x" * 999 + b"\ntwo\n\x04")
    command = [*COMMAND, "read", "--model", folder, "--json"]
    found = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=200)
    assert [each["prompt"]["text"] for each in strict_json(found.stdout)] == ["one", "two"]
    assert found.returncode == 0 and "999 tokens" in found.stderr
