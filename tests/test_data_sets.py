"""Many prompts at once, named positions, sets of tokens, scores and summaries."""

from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose, assert_array_equal
from pretend_sandbox import sandboxed
from scipy import stats
from test_large_models import opaque_frame
from tiny_models import DEPTH, random_ids

import lexframe_remote as lfr
from lexframe_remote.backends.local import LocalBackend

TARGETS = [None, 7, lfr.Contrast(8, 9), lfr.AnyOf([5, 6, 7]), lfr.Contrast(lfr.AnyOf([3, 4]), 9)]
PAIRS = [
    lfr.Prompt(
        [2, *random_ids(2 + i, i), 3, 4],
        source=[2, *random_ids(2 + i + i % 2, 10 + i), 3, 4],
        target=target,
        columns={"half": i % 2},
    )
    for i, target in enumerate(TARGETS)
]
SINGLES = [replace(each, source=None) for each in PAIRS]
CALLS = [
    ("attribute", PAIRS + SINGLES[:2], {"heads": True}),
    ("attribute", PAIRS, {"heads": True, "method": "direct"}),
    ("patch", PAIRS, {}),
    ("patch", PAIRS, {"heads": True, "part": "attention", "positions": [0, -1]}),
    ("score", [replace(each, target=each.text[1:-1]) for each in SINGLES], {}),
]


def assert_batches_equal_single_calls(frame, alone):
    for operation, prompts, options in CALLS:
        batch = getattr(frame, f"{operation}_many")(prompts, **options)
        for prompt, found in zip(prompts, batch, strict=True):
            for name, expected in getattr(alone, operation)(prompt, **options).measures().items():
                assert_allclose(found.measures()[name], expected, atol=2e-4)


def test_a_batch_equals_its_single_calls(each_family):
    assert_batches_equal_single_calls(each_family[0], each_family[0])


def test_in_a_sandbox_too():
    frame = opaque_frame("olmo3")
    with sandboxed():
        assert_batches_equal_single_calls(frame, frame)


def test_a_batch_shares_its_passes(frame, monkeypatch):
    tasks, run = [], LocalBackend.run
    monkeypatch.setattr(LocalBackend, "run", lambda *given: tasks.extend(given[1]) or run(*given))
    frame.attribute_many(PAIRS * 4), frame.patch_many(PAIRS * 4)
    assert len(tasks) == 2


def test_pairs_of_other_lengths_are_aligned(frame, model):
    prompt, source = "ab the Paris is", "abxyz is"
    found = frame.patch(prompt, source=source, target=7, layers=[2])
    assert found.alignment == "common start and end"
    assert found.to_json()["source_positions"] == [0, 1, None, None, 5]
    assert np.isnan(found.source_positions).tolist() == [False, False, True, True, False]
    assert np.isnan(found.effects[0]).tolist() == [False, False, True, True, False]

    named = frame.patch(prompt, source=source, target=7, layers=[2], positions=lfr.At("the Paris"))
    ids, other = (frame.tokenize(each).ids.tolist() for each in (prompt, source))
    theirs = reference.run(model, other)[0][2, 0, 4]
    hook = reference.on_state(
        model, 2, lambda x: x.index_copy(1, torch.tensor([3]), theirs[None, None])
    )
    ends = [reference.run(model, ids, hooks)[0][-1, 0, -1] for hooks in ([hook], [])]
    after, before = (reference.coefficients(model, x)[7] for x in ends)
    assert_allclose(named.effects.item(), after - before, atol=1e-4)


def test_positions_by_name(frame):
    def found(*given, **options):
        return frame.read("cat a cat, xy", positions=lfr.At(*given, **options)).positions.tolist()

    assert found("xy") == [12] and found("xy", token=0) == [11] and found("a") == [4]
    assert found("cat", token=None, occurrence=1) == [6, 7, 8]
    for text, cause in [("cat", "2 times"), ("dog", "not in the prompt")]:
        with pytest.raises(lfr.InputError, match=cause):
            found(text)


def test_a_set_adds_probabilities_and_takes_the_best_rank(frame):
    both, word = lfr.AnyOf([5, 6, 5]), lfr.Word("A")
    found = frame.read("abc", track=[both, 5, 6, word, "a", "A", lfr.Word("paris"), " Paris"])
    for whole, members in [(both, [5, 6]), (word, ["a", "A"]), (lfr.Word("paris"), [" Paris"])]:
        assert_allclose(found.probability(whole), sum(map(found.probability, members)), rtol=1e-5)
        assert_array_equal(found.rank(whole), np.min([found.rank(each) for each in members], 0))
        coefficients = np.logaddexp.reduce([found.coefficient(each) for each in members])
        assert_allclose(found.coefficient(whole), coefficients, atol=1e-5)
    with pytest.raises(lfr.InputError, match="No spelling"):
        frame.read("abc", track=[lfr.Word("Lima")])
    with pytest.raises(lfr.InputError, match="not of a set"):
        frame.readout("abc", [both])


def test_a_set_as_a_target(frame, model):
    ids, both = random_ids(6), lfr.AnyOf([5, 6])
    x = reference.run(model, ids)[0][-1, 0, -1].requires_grad_()
    value = reference.coefficients(model, x)[[5, 6]].logsumexp(0)
    direct = frame.attribute(ids, target=both, method="direct")
    assert_allclose(direct.base, value.item(), atol=1e-4)
    assert_allclose(
        direct.effects[:, 0].sum() + direct.embedding + direct.bias, direct.base, atol=1e-4
    )
    slope = torch.autograd.grad(value, x)[0] @ reference.write(model, ids, DEPTH, "mlp")[-1]
    assert_allclose(frame.attribute(ids, target=both, linear=True).effects[-1, 2], slope, atol=1e-4)


def test_a_score_is_transformers_own(each_family):
    frame, model = each_family
    found = frame.score("abc", " Rome, xy", order="inf")
    ids = frame.tokenize("abc Rome, xy").ids.tolist()
    log_probs = reference.run(model, ids)[1][0].log_softmax(-1)
    expected = sum(log_probs[t - 1, ids[t]] for t in range(3, len(ids)))
    assert_allclose([*found.log_probability, found.output_log_probability], expected, atol=1e-3)


def test_intervals_are_scipys(frame):
    halves = [0, 1, "0", " 1 "]
    prompts = [
        lfr.Prompt(random_ids(5, i), target=7, columns={"half": halves[i % 4]}) for i in range(30)
    ]
    results = frame.attribute_many(prompts, heads=True)
    summary = lfr.summarise(iter(results), by="half", resamples=4000)
    for part, some in [(summary, results), (summary.groups["1"], results[1::2])]:
        values, found = np.array([each.head_effects for each in some]), part["head_effects"]
        low, high = stats.bootstrap(
            (values,), np.mean, method="percentile", rng=5
        ).confidence_interval
        assert part.count == len(some)
        assert_allclose(found.mean, values.mean(0), atol=1e-6)
        assert (np.abs([found.low - low, found.high - high]) < 0.06 * (high - low)).all()


def test_a_summary_of_the_prompts_that_the_model_gets_right(frame):
    tops = [each.output_ids[0, 0] for each in frame.read_many([each.text for each in SINGLES])]
    prompts = [
        replace(each, target=top + i % 2)
        for i, (each, top) in enumerate(zip(SINGLES, tops, strict=True))
    ]
    for operation in ("read", "compare", "attribute", "score"):
        summary = lfr.summarise(frame.stream(operation, prompts), only_correct=True)
        assert (summary.count, summary.seen) == (3, 5)
    readings = frame.read_many(prompts)
    arrivals = [each.first_layer(each.tracked_ids[0]) for each in readings]
    assert_allclose(lfr.summarise(readings)["first_layer"].mean.item(), np.nanmean(arrivals))
    for early in (frame.read(prompts[0], positions=1), frame.attribute(prompts[0], position=1)):
        with pytest.raises(lfr.InputError, match="last position"):
            lfr.summarise([early], only_correct=True)
    with pytest.raises(lfr.InputError, match="differ in kind"):
        lfr.summarise([readings[0], frame.read(prompts[0], order=0)])


@pytest.mark.parametrize(
    "operation, prompts, options", [*CALLS, ("compare", SINGLES, {"positions": "all"})]
)
def test_a_summary_is_shown_and_stored(operation, prompts, options, frame, tmp_path):
    summary = lfr.summarise(frame.stream(operation, prompts[:5], **options), by="half")
    summary.save(tmp_path / "summary")
    assert lfr.load(tmp_path / "summary").to_json() == summary.to_json()
    assert "5 prompts" in summary._repr_html_() and summary.plot()._repr_png_()
    assert set(summary.to_pandas()["group"].dropna()) == {"0", "1"}


def projected(x, basis, coordinates=0):
    return x + (coordinates - x @ torch.linalg.pinv(basis)) @ basis


def test_edits_of_a_band_equal_hooks(each_family):
    frame, model = each_family
    ids, band = random_ids(6), [1, 2, 3]
    vectors = torch.randn(3, 2, frame.width, generator=torch.Generator().manual_seed(0))
    plain = reference.run(model, ids)[0]

    def swapped(x, k):
        basis = vectors[k - 1]
        return projected(x, basis, (plain[k] @ torch.linalg.pinv(basis)).flip(-1))

    for edit, change in [
        (lfr.Add(band, vectors[:, 0], position="all"), lambda x, k: x + vectors[k - 1, 0]),
        (lfr.Remove(band, vectors[0], position="all"), lambda x, k: projected(x, vectors[0])),
        (lfr.Remove(band, vectors, position="all"), lambda x, k: projected(x, vectors[k - 1])),
        (lfr.Swap(band, vectors[:, 0], vectors[:, 1], position="all"), swapped),
    ]:
        hooks = [reference.on_state(model, k, lambda x, k=k, f=change: f(x, k)) for k in band]
        expected = reference.run(model, ids, hooks)[0][:, 0].transpose(0, 1)
        assert_allclose(frame.states_by_position(ids, edits=[edit]), expected, atol=2e-4)


@pytest.mark.parametrize("position", [-1, "all"])
def test_mean_ablation_of_heads_equals_hooks(position, each_family):
    frame, model = each_family
    ids, others = random_ids(6), [random_ids(4 + i, i + 1) for i in range(3)]
    at = slice(-1, None) if position == -1 else slice(None)

    def written(prompt):
        return sum(reference.write(model, prompt, 2, "attention", head)[at] for head in (0, 3))

    expected = reference.run(model, ids)[0][2, 0]
    expected[at] += torch.cat(list(map(written, others))).mean(0) - written(ids)
    edit = lfr.Ablate(2, "attention", head=[0, 3], mean=others, position=position)
    assert_allclose(
        frame.states_by_position(ids, layers=2, edits=[edit])[:, 0], expected, atol=2e-4
    )
