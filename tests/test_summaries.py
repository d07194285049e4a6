"""Which results may share a mean, which prompts count, and what each mean is called."""

import csv
import itertools
import json
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.text import Text
from numpy.testing import assert_allclose
from tiny_models import DEPTH, HEADS, WIDTH, random_ids

import lexframe_remote as lfr

PROMPTS = [random_ids(14, seed) for seed in range(3)]


def texts_in(figure):
    return " ".join(each.get_text() for each in figure.findobj(Text)).replace("\n", " ")


def summary_json(lexframe, line, *more):
    return json.loads(lexframe(f"{line} --json", *more).stdout.splitlines()[-1])["summary"]


@pytest.mark.parametrize(
    "positions, labels",
    [([9, -1], [9, -1]), ("4,3", [4, 3]), ("2:4", [2, 3]), (":-12", [-14, -13]), ("12:", [-2, -1])],
)
def test_a_position_keeps_its_name(frame, positions, labels):
    found = frame.patch_many(PROMPTS, source=random_ids(14, 9), positions=positions, heads=True)
    summary = lfr.summarise(found)
    rows = summary.to_pandas().query("statistic == 'effects' and layer == 1")
    assert rows["position"].tolist() == labels
    assert_allclose(rows["mean"], np.mean([each.effects[1] for each in found], axis=0), atol=1e-6)
    for label in labels:
        assert f"position {label}" in summary._repr_html_()
        assert f"head, position {label}" in texts_in(summary.plot())


def test_positions_that_differ_get_no_number(frame):
    named = frame.read_many(["a Rome b", "aa Rome bbb"], positions=lfr.At("Rome"))
    own = frame.read_many([lfr.Prompt("abcd", positions=1), lfr.Prompt("abcd", positions=2)])
    assert lfr.summarise(named).to_json()["positions"] == ["Rome"]
    assert "each prompt&#39;s own" in lfr.summarise(own)._repr_html_()
    books = lfr.summarise(frame.ledger_many(PROMPTS, position=2))
    assert books.to_pandas()["position"].dropna().unique().tolist() == [-14, -13, -12]


@pytest.mark.parametrize("operation", ["read", "score"])
def test_the_unedited_model_says_which_prompts_are_right(frame, operation):
    tops = [int(each.output_ids[0, 0]) for each in frame.read_many(PROMPTS)]
    prompts = [
        lfr.Prompt(ids, target=top + i // 2)
        for i, (ids, top) in enumerate(zip(PROMPTS, tops, strict=True))
    ]
    ruin = lfr.Add(DEPTH, 100 * np.ones(WIDTH))
    assert frame.read(PROMPTS[0], edits=[ruin]).output_ids[0, 0] != tops[0]
    summary = lfr.summarise(frame.stream(operation, prompts, edits=[ruin]), only_correct=True)
    assert (summary.count, summary.seen) == (2, 3) and "Add(layer=4" in summary._repr_html_()


@pytest.mark.parametrize(
    "command, statistic", [("read", "tracked_probability"), ("score", "log_probability")]
)
def test_a_summary_under_edits_has_before_and_after(lexframe, folder, command, statistic):
    Path("in.csv").write_text("prompt,answer\nab, Rome\ncd, the\n")
    line = f"{command} -m {folder} --input in.csv --target-column answer --method logit --summary"
    plain, edited = summary_json(lexframe, line), summary_json(lexframe, line, "--ablate", "2")
    assert (
        edited["before"].get("logit", edited["before"])[statistic]
        == plain.get("logit", plain)[statistic]
    )
    shown = lexframe(line, "--ablate", "2", "--plot", "p.svg").stdout
    assert all(
        word in text
        for word in ("before", "Ablate(")
        for text in (shown, Path("p.svg").read_text())
    )


@pytest.mark.parametrize(
    "one, other",
    [
        (lfr.Ablate(1), lfr.Ablate(3)),
        (lfr.Add(1, np.ones(WIDTH)), lfr.Add(1, -np.ones(WIDTH))),
        (lfr.Ablate(1), lfr.Ablate(1, mean=PROMPTS)),
    ],
)
def test_different_edits_share_no_mean(frame, one, other):
    prompts = [
        lfr.Prompt("ab", edits=[edit], columns={"Edit": i}) for i, edit in enumerate([one, other])
    ]
    readings = frame.read_many(prompts)
    with pytest.raises(lfr.InputError, match="different edits"):
        lfr.summarise(readings)
    apart = lfr.summarise(readings, by="edit")
    assert_allclose(apart.groups["1"]["kl"].mean, readings[1].kl)
    assert set(apart.to_pandas()["group"]) == {"0", "1"} and apart.plot()
    with pytest.raises(lfr.InputError, match="only they have means"):
        apart["kl"]


def test_an_edit_whose_place_differs_by_prompt_is_one_experiment(frame):
    edits = [lfr.Patch(2, PROMPTS[1], position=3), lfr.Patch([2], PROMPTS[2], position=5)]
    summary = lfr.summarise(frame.read(PROMPTS[0], edits=[edit]) for edit in edits)
    assert summary.count == 2 and "position=3" not in summary.info.edits[0]


def test_each_thing_asked_for_has_its_column(lexframe, folder):
    Path("in.csv").write_text("prompt,answer\nab,Paris\ncd,Rome\nef,Paris\n")
    line = f"read -m {folder} --input in.csv --track-column answer --method logit --summary"
    alone, both = (
        summary_json(lexframe, line, *more)["logit"] for more in ([], ["--track", " Paris"])
    )
    assert both["tracked"] == [" Paris", "the answer"]
    assert_allclose(
        np.array(both["tracked_probability"]["mean"])[..., 1:], alone["tracked_probability"]["mean"]
    )


@pytest.mark.parametrize("command", ["read", "attribute", "score", "ledger", "patch --source xy"])
def test_with_a_contrast_right_is_to_beat_it(lexframe, folder, command):
    rank = (
        lfr.LexFrame(folder).read("ab", method="logit", track=[" Rome", " the"]).tracked_rank[-1, 0]
    )
    good, bad = (" Rome", " the") if rank[0] < rank[1] else (" the", " Rome")
    assert rank.min() > 1
    Path("in.csv").write_text(f"prompt,good,bad,kind\nab,{good},{bad},x\nab,{bad},{good},y\n")
    line = f"{command} -m {folder} --input in.csv --target-column good --against-column bad"
    shown = lexframe(line, "--only-correct", "--group-by", "KIND", "--summary-csv", "s.csv").stdout
    assert "the 1 of 2 prompts" in shown and "y: the 0 of 1 prompts" in " ".join(shown.split())
    rows = csv.DictReader(Path("s.csv").read_text("utf-8-sig").splitlines())
    assert {row["count"] for row in rows if row["group"] == "y"} == {"0"}


def test_a_bad_row_is_skipped_for_before_and_after_alike(lexframe, folder):
    Path("in.txt").write_text("ab\nhello there\nanother long one\n")
    line = f"read -m {folder} --method logit --json --ablate 2 --ablate-positions 5"
    found = lexframe(line, "--input", "in.txt", "--skip-bad-rows")
    assert found.stderr.count("Skipped") == 1
    for shown, text in zip(
        found.stdout.splitlines(), ["hello there", "another long one"], strict=True
    ):
        alone = json.loads(lexframe(line, text).stdout)["before"]["output"]
        assert_allclose(json.loads(shown)["before"]["output"]["probs"], alone["probs"], atol=1e-5)


def test_a_large_summary_keeps_to_its_memory(frame):
    book, random = frame.ledger(PROMPTS[0], heads=True), np.random.default_rng(0)
    books = [replace(book, head_sources=random.normal(size=(DEPTH, HEADS, 2500))) for _ in range(5)]
    tracemalloc.start()
    try:
        lfr.summarise(books)
        assert tracemalloc.get_traced_memory()[1] < 200e6, "all resamples of all cells are 320 MB"
    finally:
        tracemalloc.stop()


def test_figures_leave_their_curves_and_labels_clear(frame):
    methods = ["order0", "order1", "order2", "order3", "native"]
    figure = lfr.summarise(frame.compare_many(PROMPTS, methods=methods, track=[5, 6])).plot()
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert not any(legend.get_window_extent().overlaps(axes.bbox) for axes in figure.axes)
    wide = lfr.summarise(frame.patch_many(PROMPTS, source=random_ids(14, 9)))
    assert "intervals" not in texts_in(wide.plot())
    deep = replace(
        frame.ledger(PROMPTS[0]),
        layers=np.arange(1, 81),
        steps=np.ones(80),
        sinks=np.zeros(80),
        sources=np.ones((80, 14)),
    )
    figure = deep.plot()
    figure.set_figheight(4)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].get_yticklabels()]
    assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))


def test_attention_over_several_lengths_has_true_cells(frame):
    found = frame.attention_many(
        [random_ids(length, length) for length in range(3, 8)], heads="1.1"
    )
    summary = lfr.summarise(found)
    weights = summary["weights"]
    np.testing.assert_allclose(weights.mean.sum(-1), 1, atol=1e-5)
    assert weights.count[0, 0, :, 0].tolist() == [1, 2, 3, 4, 5, 5, 5]
    assert weights.mean[0, 1, -1, 0] == pytest.approx(found[-1]["1.1"][-1, 0] / 5)
    assert summary.positions == tuple(range(-7, 0)) and summary.tokens[0] is None
    assert "(1 of 5) -7" in texts_in(summary.plot())


def test_the_figure_of_paths_numbers_its_panels_alike(frame):
    paths = frame.paths("abc", source="abd", to="output")
    curve, heads = lfr.summarise([paths, paths]).plot().axes[:2]
    across, up = (
        [" ".join(each.get_text().split()) for each in labels]
        for labels in (curve.get_xticklabels(), heads.get_yticklabels())
    )
    assert across == up and curve.get_xlabel() == heads.get_ylabel()


def test_a_summary_says_that_it_leaves_neurons_out(frame):
    with pytest.warns(lfr.LexFrameWarning, match="neurons"):
        lfr.summarise([frame.attribute("abc", method="direct", neurons=3)])


def test_a_group_with_an_underscore_is_in_the_legend_and_a_summary_prints_as_its_table(frame):
    prompts = [lfr.Prompt("abc", columns={"kind": kind}) for kind in ("_control", "test")]
    for results in (
        frame.sweep_many(prompts, {"no": lfr.Ablate(1)}),
        frame.score_many(prompts, answer=5),
    ):
        summary = lfr.summarise(results, by="kind")
        assert summary.plot().legends[0].get_texts()[0].get_text() == "_control"
        assert str(summary).startswith("Means and 95% intervals") and "array" not in str(summary)
