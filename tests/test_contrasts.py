"""Two answers: at the first token that differs, as whole answers, and as whole sentences."""

import json
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import lexframe_remote as lfr

ALIKE = lfr.Contrast(lfr.Answer("(A)"), lfr.Answer("(B)"))
CALLS = {
    "attribute": lambda f, p, t, source: f.attribute(p, target=t, source=source).effects,
    "patch": lambda f, p, t, source: f.patch(p, target=t, source=source).effects,
    "ledger": lambda f, p, t, _: f.ledger(p, target=t).sources,
    "read": lambda f, p, t, source: f.read(p, track=[t], edits=[lfr.Patch(1, source)]).differences,
}


def log_probability(model, before, answer):
    logits = reference.run(model, before + answer)[1][0, len(before) - 1 : -1]
    return float(logits.log_softmax(-1)[range(len(answer)), answer].sum())


@pytest.mark.parametrize("name", CALLS)
def test_answers_that_start_alike_are_contrasted_after_that_start(frame, name):
    with pytest.warns(lfr.LexFrameWarning, match="first token that differs"):
        found = CALLS[name](frame, "ab:", ALIKE, "cd:")
    assert np.abs(found).max() > 0.01
    assert_allclose(found, CALLS[name](frame, "ab: (", lfr.Contrast("A", "B"), "cd: ("), atol=1e-6)


@pytest.mark.parametrize(
    "target, options, cause",
    [
        (lfr.Contrast(5, 5), {}, "tells them apart"),
        (lfr.Contrast(lfr.Answer("ab"), lfr.Answer("abc")), {}, "tells them apart"),
        (lfr.Contrast(lfr.AnyOf([lfr.Answer("ab"), 7]), lfr.Answer("cd")), {}, "tells them apart"),
        (ALIKE, {"position": 1}, "past the prompt's end"),
        (ALIKE, {"position": -2}, "count from the end"),
    ],
)
def test_where_no_token_differs_the_row_is_bad(frame, target, options, cause):
    with pytest.raises(lfr.InputError, match=cause):
        frame.attribute("ab:", target=target, **options)


def test_a_score_of_a_contrast(frame, model):
    ids, (good, bad) = frame.tokenize("ab").ids.tolist(), ([5, 6, 7], [5, 8])
    found = frame.score("ab", lfr.Contrast(good, bad), order=0)
    expected = log_probability(model, ids, good) - log_probability(model, ids, bad)
    assert_allclose([found.log_probability[-1], found.output_log_probability], expected, atol=1e-4)
    apart = [frame.score("ab", each, order=0).log_probability for each in (good, bad)]
    assert_allclose(found.log_probability, apart[0] - apart[1], atol=1e-4)
    assert "less that of" in found._repr_html_() and found.plot()


@pytest.mark.parametrize("option", ["--target-column", "--column"])
def test_pairs_of_whole_sentences(lexframe, folder, option):
    pairs = [{"good": "Mary is", "bad": "Mary of"}, {"good": "a city", "bad": "a Rome"}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    line = f"score -m {folder} --input in.jsonl {option} good --against-column bad --method logit"
    summary = json.loads(lexframe(line, "--summary", "--json").stdout.splitlines()[-1])["summary"]
    frame = lfr.LexFrame(folder)
    differences = [
        np.subtract(
            *(
                log_probability(frame.model._module, [0], frame.tokenize(text).ids.tolist())
                for text in pair.values()
            )
        )
        for pair in pairs
    ]
    assert summary["log_probability"]["mean"][-1] == pytest.approx(np.mean(differences), abs=1e-4)
    assert summary["above_zero"]["mean"][-1] == np.mean(np.greater(differences, 0))


def test_a_tracked_contrast(frame, model):
    contrast, prompts = lfr.Contrast(" Rome", " Paris"), ["ab", "cde", "f"]
    readings = frame.read_many(prompts, method="logit", track=["a", contrast])
    rome, paris = frame.tokenize(" Rome Paris").ids
    logits = [
        reference.uncapped_logits(
            model, reference.run(model, each.prompt.ids.tolist())[0][:, 0, -1]
        )
        for each in readings
    ]
    expected = np.array([each[:, rome] - each[:, paris] for each in logits])
    assert_allclose([each.coefficient(contrast)[:, 0] for each in readings], expected, atol=1e-4)
    summary = lfr.summarise(readings)
    assert_allclose(summary["difference"].mean[:, 0, 0], expected.mean(0), atol=1e-4)
    assert_allclose(summary["above_zero"].mean[:, 0, 0], (expected > 0).mean(0))
    assert_allclose(readings[0].to_pandas()["difference"].dropna(), expected[0], atol=1e-4)
    assert "logit difference" in readings[0]._repr_html_() and "above zero" in summary._repr_html_()
