"""Readings against transformers' forward pass and the plain reference."""

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import whole_distribution
from tiny_models import (
    DEPTH,
    FAMILIES,
    VOCABULARY,
    random_ids,
    random_sequences,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.engine import cpu as products
from lexframe_remote.engine.routes import block as opened
from lexframe_remote.engine.routes.norms import fused_norm

EVERYTHING = {"positions": "all", "top_k": VOCABULARY}
ORDERS = ["order0", "order1", "order2"]
TOLERANCE = 2e-5


@pytest.mark.parametrize("length", [9, 30])  # each side of where attention becomes fused
def test_orders_match_the_reference(each_family, length):
    frame, model = each_family
    ids = random_ids(length)
    states = reference.run(model, ids)[0][:, 0]
    found = frame.compare(ids, methods=ORDERS, **EVERYTHING)
    for order, method in enumerate(ORDERS):
        finals = [
            reference.transport(model, states, k, order, frame.calibration)
            for k in range(DEPTH + 1)
        ]
        expected = reference.probabilities(model, torch.stack(finals))
        assert_allclose(whole_distribution(found[method]), expected, atol=TOLERANCE)


@pytest.mark.parametrize(("onednn", "intel"), [(True, False), (True, True), (False, False)])
def test_a_reading_of_many_rows_matches_the_reference(onednn, intel, monkeypatch):
    """Enough rows to take the large form of every product, with each library that serves it."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    monkeypatch.setattr(products, "prefers_mkl", lambda: intel)
    monkeypatch.setattr(products, "LEAST_WEIGHTS", 0)
    frame, model = calibrated("llama")
    ids = random_ids(opened.FEW_ROWS // 2 + 1)
    states = reference.run(model, ids)[0][:, 0]
    finals = [reference.transport(model, states, k, 1, frame.calibration) for k in (0, 1)]
    found = frame.read(ids, layers=[0, 1], **EVERYTHING)
    expected = reference.probabilities(model, torch.stack(finals))
    assert_allclose(whole_distribution(found), expected, atol=TOLERANCE)


def test_many_lengths_make_few_sizes_of_product(monkeypatch):
    """oneDNN keeps what it compiles for each size, which would be a leak over many prompts."""
    sizes = set()

    def recorded(x, weight, *_):
        sizes.update((len(x), len(weight)))
        return x @ weight.T

    frame, _ = calibrated("llama")
    monkeypatch.setattr(products, "has_onednn", lambda: True)
    monkeypatch.setattr(products, "prefers_mkl", lambda: False)
    monkeypatch.setattr(products, "LEAST_WEIGHTS", 0)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", recorded, raising=False)
    for length in range(100, 112):
        frame.read(random_ids(length), layers=[0, 1, 2], positions="all")
    assert 128 in sizes and not any(size % 8 for size in sizes - {1, VOCABULARY})


@pytest.mark.parametrize("shape", [(), (1,), (3, 7), (33,), (2, 50)])
@pytest.mark.parametrize("intel", [True, False])
def test_our_product_is_torchs(shape, intel, monkeypatch):
    monkeypatch.setattr(products, "prefers_mkl", lambda: intel)
    torch.manual_seed(0)
    x, weight, bias = torch.randn(*shape, 300), torch.randn(260, 300), torch.randn(260)
    with torch.no_grad():
        assert_allclose(products.linear(x, weight, bias), x @ weight.T + bias, atol=1e-4)
        _, change = torch.func.jvp(lambda x: products.linear(x, weight), (x,), (2 * x,))
        assert_allclose(change, 2 * x @ weight.T, atol=2e-4)
    products.linear(x.requires_grad_(), weight).sum().backward()
    assert_allclose(x.grad, weight.sum(0).expand_as(x), atol=1e-4)


def test_identities(each_family):
    frame, model = each_family
    ids = random_ids(12)
    states, logits = reference.run(model, ids)
    true = logits[0].softmax(-1).numpy()
    found = frame.compare(ids, methods=["logit", *ORDERS, "order9", "native"], **EVERYTHING)
    probs = {method: whole_distribution(reading) for method, reading in found.items()}
    for order, method in enumerate(ORDERS):
        errors = np.abs(probs[method] - true).max(-1)
        assert errors[DEPTH - order :].max() < TOLERANCE
        assert errors[:, 0].max() < TOLERANCE
        assert errors[: DEPTH - order].max(1).min() > 10 * TOLERANCE, "attention must matter"
    assert np.abs(probs["native"] - true).max() < TOLERANCE
    assert np.abs(probs["order9"] - true).max() < TOLERANCE
    assert_allclose(probs["logit"], reference.probabilities(model, states[:, 0]), atol=TOLERANCE)
    assert_allclose(probs["logit"][-1], true, atol=TOLERANCE)


def test_order_0_depends_on_the_state_alone(each_family):
    frame, _ = each_family
    source = random_ids(7, seed=1)
    patched = frame.read(random_ids(12), order=0, layers=2, edits=[lfr.Patch(2, source)])
    assert_allclose(patched.probs, frame.read(source, order=0, layers=2).probs, atol=TOLERANCE)


@settings(max_examples=60)
@given(st.data())
def test_any_selection_in_any_batch_is_part_of_the_whole(data):
    frame, _ = calibrated(data.draw(st.sampled_from(FAMILIES)))
    layers = data.draw(st.lists(st.integers(-DEPTH - 1, DEPTH), min_size=1, max_size=4))
    names = st.sampled_from(["logit", *ORDERS, "order3", "native"])
    methods = data.draw(st.lists(names, min_size=1, max_size=3, unique=True))
    prompts = []
    for length in data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)):
        positions = st.lists(st.integers(-length, length - 1), min_size=1, max_size=30)
        prompts.append(
            lfr.Prompt(random_ids(length, length), positions=data.draw(positions), track=[7])
        )
    batch = frame.compare_many(prompts, methods=methods, layers=layers)
    for prompt, found in zip(prompts, batch, strict=True):
        for method in methods:
            whole = frame.read(prompt.text, method=method, positions="all", track=[7])
            for each in (lambda r: r.kl, lambda r: r.probability(7), lambda r: r.next_probability):
                assert_allclose(
                    each(found[method]), each(whole)[layers][:, prompt.positions], atol=TOLERANCE
                )


def test_a_tiny_budget_changes_nothing(each_family):
    frame, _ = each_family
    small = lfr.LexFrame(
        frame.model,
        calibration=frame.calibration,
        memory_budget="100kB",
        route=frame.read("a").info.route,
    )
    ids = random_ids(28)
    for call in (
        lambda each: each.read(ids, order=2, positions="all").probs,
        lambda each: each.attribute(ids, heads=True).head_effects,
        lambda each: each.patch(ids[:6], source=ids[6:12]).effects,
        lambda each: each.readout(ids, [5, 6]).vectors,
    ):
        assert_allclose(call(small), call(frame), atol=1e-4)


def test_statistics_follow_their_definitions():
    frame, model = calibrated("gemma2")
    ids = random_ids(8)
    states, logits = reference.run(model, ids)
    true, probs = logits[0].softmax(-1), reference.probabilities(model, states[:, 0])
    found = frame.read(ids, method="logit", positions="all", track=[" Paris", 9])
    assert_allclose(found.kl, (true * (true / probs).log()).sum(-1), atol=1e-5)
    assert_allclose(found.entropy, -(probs * probs.log()).sum(-1), atol=1e-5)
    assert_allclose(
        found.coefficient(9), reference.coefficients(model, states[:, 0])[..., 9], atol=1e-5
    )
    assert_array_equal(found.rank(9), (probs > probs[..., 9:10]).sum(-1) + 1)
    assert_allclose(found.next_probability[:, :-1], probs[:, range(7), ids[1:]], atol=1e-6)
    assert np.isnan(found.next_probability[:, -1]).all() and np.isnan(found.next_rank[:, -1]).all()
    assert_allclose(
        found.probability(" Paris"), probs[..., frame.tokenize(" Paris").ids[0]], atol=1e-6
    )


def test_the_top_tokens_of_a_large_vocabulary():
    model, ids = tiny_model("llama", vocab_size=12_800), random_ids(60)
    found = lfr.LexFrame(model, tokenizer=tiny_tokenizer()).read(
        ids, method="logit", positions="all"
    )
    with torch.no_grad():
        expected = reference.probabilities(model, reference.run(model, ids)[0][:, 0])
    assert_allclose(found.probs, expected.topk(5).values, rtol=1e-4)
    assert_allclose(found.probs, np.take_along_axis(expected.numpy(), found.ids, -1), rtol=1e-4)


def test_gemma_2_follows_the_attention_that_transformers_runs():
    """With SDPA, some versions leave the cap on scores out. A reading follows the model."""
    model, ids = tiny_model("gemma2"), random_ids(30)
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    found = lfr.LexFrame(model, tokenizer=tiny_tokenizer()).read(ids, order="inf", **EVERYTHING)
    true = reference.run(model, ids)[1].detach().softmax(-1)
    assert np.abs(whole_distribution(found) - true.numpy()).max() < TOLERANCE


@pytest.mark.parametrize(
    "family, changes",
    [("gpt_neox", {"use_parallel_residual": False}), ("gpt2", {"scale_attn_weights": False})],
)
def test_other_settings_of_a_family(family, changes):
    frame = lfr.LexFrame(tiny_model(family, **changes), tokenizer=tiny_tokenizer())
    assert frame.read(random_ids(10), order="inf", positions="all").kl.max() < 1e-6


@pytest.mark.parametrize("family", ["olmo3", "gpt2", "mixtral"])
def test_bfloat16_works_within_its_rounding(family, tmp_path):
    exact, ids = calibrated(family)[0], random_ids(30)
    frame = lfr.LexFrame(tiny_model(family).bfloat16(), tokenizer=tiny_tokenizer(), progress=False)
    frame.calibrate(random_sequences())
    found = frame.read(ids, **EVERYTHING)
    assert found.info.dtype == "bfloat16"
    difference = whole_distribution(found) - whole_distribution(exact.read(ids, **EVERYTHING))
    assert np.abs(difference).max(-1).mean() < 0.01
    assert np.isfinite(frame.basis(ids, [5], layers=2).vectors).all()
    assert frame.states([ids]).dtype == np.float32
    found.save(tmp_path / "reading")
    assert_array_equal(lfr.load(tmp_path / "reading").probs, found.probs)


def test_streaming_reads_ahead_by_a_bounded_amount(frame):
    taken = []
    prompts = (taken.append(i) or random_ids(3, i) for i in range(10_000))
    first = next(frame.iter_compare(prompts, methods=["order1"]))
    assert len(taken) <= 64
    assert_allclose(first["order1"].probs, frame.read(random_ids(3, 0)).probs, atol=TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "olmo3", "qwen3"])
def test_the_quicker_norm_rounds_as_the_models_does(family):
    model = tiny_model(family).bfloat16()
    norm, x = lfr.LexFrame(model, tokenizer=tiny_tokenizer()).model.model.norm, torch.randn(99, 32)
    with torch.no_grad():
        ours, own = fused_norm(norm)(x.bfloat16()), model.model.norm(x.bfloat16())
    assert (ours == own).float().mean() > 0.99
