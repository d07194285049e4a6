"""Data sets on the command line: the field's files, bad rows, summaries and resuming."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lexframe_remote as lfr

FILES = {
    "ids.csv": (
        ',clean,corrupted,correct_idx,incorrect_idx\n0,"a, b","a, cd b",7,8\n1,c b,d b,9,8\n',
        "patch --column clean --source-column corrupted --target-column correct_idx "
        "--against-column incorrect_idx --answers ids",
        ["a, b", "c b"],
    ),
    "nested.json": (
        '{"about": "x", "items": [{"prompt": "a is ", "target": "Rome", "more": []},'
        '{"prompt": "b is ", "target": ["4", "x"], "more": ["y"]}]}',
        "read --track-column target --trim",
        ["a is", "b is"],
    ),
    "samples.json": (
        '{"prompt_templates": ["{} is"], "samples": [{"subject": "ab", "object": "Rome"},'
        '{"subject": "cde", "object": "Paris"}]}',
        "attribute --template '{} is' --target-column object --at-column subject",
        ["ab is", "cde is"],
    ),
    "named.tsv": (
        "who\twhat\tanswer\nab\tc\tRome of\nd\te\tParis\n",
        "score --template '{what} of {who}' --target-column answer",
        ["c of ab", "e of d"],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_results_and_a_summary(name, lexframe, folder):
    text, line, prompts = FILES[name]
    Path(name).write_text(text)
    more = f"--input {name} --json --summary-csv s.csv --plot s.png --model"
    *results, last = map(json.loads, lexframe(f"{line} {more}", folder).stdout.splitlines())
    assert [each["prompt"]["text"] for each in results] == prompts
    assert last["summary"]["count"] == 2 and Path("s.png").exists() and Path("s.csv").exists()
    if "effects" in results[0] and "position" in results[0]:
        assert [each["position"] for each in results] == [1, 2]
        means = np.mean([each["effects"] for each in results], 0)
        np.testing.assert_allclose(last["summary"]["effects"]["mean"], means, atol=1e-6)


@pytest.mark.parametrize(
    "name, text",
    [
        ("in.csv", "prompt,at\nab,a\nab\n,a\nab,x\ncd,d\n"),
        (
            "in.jsonl",
            '{"prompt":"ab","at":"a"}\n\n{"pro\n{"at":"a"}\n{"prompt":"ab","at":"x"}\n{"prompt":"cd","at":"d"}',
        ),
    ],
)
def test_bad_rows_are_named_and_can_be_skipped(name, text, lexframe, folder):
    Path(name).write_text(text)
    line = f"attribute --input {name} --at-column at --json --model {folder}"
    refused = lexframe(line, status=2)
    assert "line 3" in refused.stderr and not refused.stdout
    done = lexframe(f"{line} --skip-bad-rows")
    assert len(done.stdout.splitlines()) == 2
    assert [done.stderr.count(f"line {number}") for number in (3, 4, 5)] == [1, 1, 1]


def test_a_killed_run_resumes_to_the_same_files(lexframe, folder):
    Path("in.txt").write_text("".join(f"prompt {i}\n" for i in range(400)))
    line = f"attribute --input in.txt --json --csv out.csv --summary --model {folder}"
    unbroken = lexframe(line).stdout, Path("out.csv").read_bytes()
    command = [sys.executable, "-m", "lexframe_remote_cli", *line.split()]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # as here, or sums round otherwise
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=one_thread) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert "other settings" in lexframe(f"{line} --resume --order 0", status=2).stderr
    resumed = lexframe(f"{line} --resume")
    assert re.search("Resuming: [1-9]", resumed.stderr)
    assert (resumed.stdout, Path("out.csv").read_bytes()) == unbroken


def test_generate_writes_and_reads_a_reply(lexframe, folder):
    vector = np.random.default_rng(0).normal(size=32)
    np.save("v.npy", vector)
    line = "generate abc --chat --max-new-tokens 4 --ablate 1-2:mlp --add v.npy --layers 2,3 --json"
    edits = [
        lfr.Ablate([1, 2], "mlp", position="generated"),
        lfr.Add([2, 3], vector, position="generated"),
    ]
    chat = [{"role": "user", "content": "abc"}]
    expected = lfr.LexFrame(folder).generate(chat, edits=edits, max_new_tokens=4)
    plain, read = (
        json.loads(lexframe(f"{line} {more} --model", folder).stdout) for more in ("", "--read")
    )
    assert plain["ids"] == read["ids"] == expected.ids.tolist() and plain["text"] == expected.text
    assert [top[0] for top in read["output"]["ids"]] == expected.ids.tolist()
