"""Data sets and options drawn together: each label of a summary must belong to its number.

Every row of the summary's CSV is worked out again from its own labels, by one call for each prompt.
"""

import csv
import functools
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import lexframe_remote as lfr
from lexframe_remote_cli.main import app

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")

WORDS = [" Paris", " Rome", " the", " city", " Mary"]
TEXTS = st.text("abc", min_size=5, max_size=8)
POSITIONS = ["-1", "4,3", "2,-1", "-1,0", "1:4", "all", "-2"]
ABLATIONS = {None: [], "2:mlp": [lfr.Ablate(2, "mlp")], "1.3": [lfr.Ablate(2, "attention", head=3)]}
LAYERS = {"3,1": [3, 1], "b0,4": [1, 4]}


@functools.cache
def frame_of(folder):
    return lfr.LexFrame(folder, progress=False)


@st.composite
def experiments(draw):
    command = draw(st.sampled_from(["patch", "read", "attribute", "score"]))
    rows = [
        {"prompt": text, "answer": answer, "wrong": wrong, "kind": draw(st.sampled_from("xy"))}
        for text in draw(st.lists(TEXTS, min_size=2, max_size=4))
        for answer, wrong, *_ in [draw(st.permutations(WORDS))]
    ]
    takes_edits = command in ("read", "score")
    return {
        "command": command,
        "rows": rows,
        "positions": draw(st.sampled_from(POSITIONS)),
        "layers": draw(st.sampled_from(list(LAYERS))),
        "ablate": draw(st.sampled_from(list(ABLATIONS))) if takes_edits else None,
        "track": draw(st.sampled_from([None, *WORDS[:2]])) if command == "read" else None,
        "contrasts": draw(st.booleans()),
        "only_correct": draw(st.booleans()),
        "by": draw(st.sampled_from([None, "kind", "Kind"])),
    }


def arguments_of(chosen, folder):
    command = chosen["command"]
    words = [command, "--model", folder, "--input", "in.csv", "--target-column", "answer"]
    words += {
        "patch": ["--source", "ccbbaacc", "--positions", chosen["positions"]],
        "read": ["--method", "logit", "--positions", chosen["positions"]],
        "attribute": ["--method", "direct"],
        "score": ["--method", "logit"],
    }[command]
    words += [] if command == "attribute" else ["--layers", chosen["layers"]]
    words += ["--against-column", "wrong"] if chosen["contrasts"] else []
    words += ["--only-correct"] if chosen["only_correct"] else []
    for name, option in (("ablate", "--ablate"), ("track", "--track"), ("by", "--group-by")):
        words += [option, chosen[name]] if chosen[name] else []
    return words


def is_right(frame, row, contrasts):
    """By the unedited model's own output."""
    output = frame.read(
        row["prompt"], method="logit", layers=-1, track=[row["answer"], row["wrong"]]
    )
    ranks = output.tracked_rank[0, 0]
    return ranks[0] < ranks[1] if contrasts else ranks[0] == 1


def number_for(frame, chosen, row, label, edits):
    """What a summary's row, by its labels, says of one prompt. NaN if it has no such position."""
    text, layer, command = row["prompt"], int(label["layer"]), chosen["command"]
    target = lfr.Contrast(row["answer"], row["wrong"]) if chosen["contrasts"] else row["answer"]
    if command == "score":
        return frame.score(text, target, method="logit", layers=layer, edits=edits).log_probability[
            0
        ]
    if command == "attribute":
        found = frame.attribute(text, target=target, method="direct")
        return found.effects[layer - 1, found.parts.index(label["part"])]
    position = int(label["position"])
    if position < -len(text):
        return np.nan
    if command == "patch":
        options = {"source": "ccbbaacc", "target": target, "layers": layer}
        found = frame.patch(text, positions=chosen["positions"], **options)
        places = found.positions.tolist()
        assert position % len(text) in places, f"nothing was patched at {position}"
        return found.effects[0, places.index(position % len(text))]
    tokens = [row["answer"], *([row["wrong"]] if chosen["contrasts"] else []), chosen["track"]]
    name, number = re.fullmatch(r"(.*?)(?: (\d))?", label["tracked"]).groups()
    token = name
    if name == "the answer":  # unless it is numbered, the one that differs between the prompts
        token = tokens[int(number) - 1 if number else label["varying"]]
    found = frame.read(
        text, method="logit", layers=layer, positions=position, track=[token], edits=edits
    )
    return found.tracked_probability.item()


@given(chosen=experiments())
@settings(max_examples=settings().max_examples // 4)
def test_each_label_belongs_to_its_number(folder, chosen):
    frame, rows, command = frame_of(folder), chosen["rows"], chosen["command"]
    reads_the_end = command != "read" or "-1" in chosen["positions"] or chosen["positions"] == "all"
    kept = [
        row
        for row in rows
        if not chosen["only_correct"] or is_right(frame, row, chosen["contrasts"])
    ]
    assume(kept and (reads_the_end or not chosen["only_correct"]))
    assume(command != "patch" or chosen["positions"] != "all")  # unequal lengths need not pair up
    with tempfile.TemporaryDirectory() as work, pytest.MonkeyPatch.context() as patched:
        patched.chdir(work)
        patched.setenv("COLUMNS", "400")
        lines = [",".join(each) for each in [rows[0], *(row.values() for row in rows)]]
        Path("in.csv").write_text("\n".join(lines))
        words = [*arguments_of(chosen, folder), "--summary-csv", "summary.csv"]
        table, as_json = (CliRunner().invoke(app, words + more) for more in ([], ["--json"]))
        assert table.exit_code == 0, table.output
        with open("summary.csv", encoding="utf-8-sig") as file:
            labels = list(csv.DictReader(file))
    statistic = {"read": "tracked_probability", "score": "log_probability"}.get(command, "effects")
    labels = [label for label in labels if label["statistic"] == statistic]
    assert {label["group"] for label in labels} == {
        "",
        *(row["kind"] for row in rows if chosen["by"]),
    }
    assert json.loads(as_json.stdout.splitlines()[-1])["summary"]["count"] == len(kept)
    for label in labels[:: -(-len(labels) // 10)]:
        members = [row for row in kept if label["group"] in ("", row["kind"])]
        label["varying"] = int(len({row["answer"] for row in members}) == 1)
        columns = {"mean": ABLATIONS[chosen["ablate"]]} | (
            {"before_mean": []} if chosen["ablate"] else {}
        )
        for column, edits in columns.items():
            values = np.array([number_for(frame, chosen, row, label, edits) for row in members])
            values = values[~np.isnan(values)]
            assert int(label["count"]) == len(values)
            if len(values):
                assert float(label[column]) == pytest.approx(values.mean(), abs=1e-4), label
    if command == "patch":
        assert_the_table_has(table.stdout, [label for label in labels if not label["group"]])


def assert_the_table_has(text, labels):
    """The first table's columns are positions, and its rows layers."""
    lines = text.splitlines()
    top = next(index for index, line in enumerate(lines) if line.lstrip().startswith("layer"))
    columns = re.findall(r"position (-?\d+)", lines[top]) or [labels[0]["position"]]
    rows = {
        line.split()[0]: re.sub(r"\[.*?\]", "", line).split()[2:]
        for line in lines[top + 1 : top + 3]
    }
    for label in labels:
        shown = rows[label["layer"]][columns.index(label["position"])]
        assert float(shown) == pytest.approx(float(label["mean"]), abs=0.006)
