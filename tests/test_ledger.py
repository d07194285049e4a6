"""The ledger and the ablation of sources, against autograd and hooks on transformers' own pass."""

import copy
import functools
import json

import numpy as np
import pytest
import reference
import torch
from any_model import tiny_any
from conftest import calibrated
from numpy.testing import assert_allclose
from pretend_sandbox import sandboxed
from tiny_models import DEPTH, HEADS, VOCABULARY, random_ids, random_sequences, tiny_tokenizer

import lexframe_remote as lfr

IDS, TARGET = random_ids(9), 17


@functools.cache
def general(kind, attention="eager"):
    frame = lfr.LexFrame(tiny_any(kind, attention), tokenizer=tiny_tokenizer(), progress=False)
    frame.calibrate(random_sequences(), cache=False)
    return frame, tiny_any(kind, "eager")


def what_was_read(model, ids, layer):
    """Eager attention's own weights [head, t, s], and c [head, t, s, d] without the bias.

    Each head's values are solved for from its outputs, so that no family's layout is assumed.
    """
    model = copy.deepcopy(model).double()
    model.set_experts_implementation("eager")
    found, output = [], reference.projection(model, layer)
    with reference.attention(model, layer).register_forward_hook(lambda *a: found.append(a[2][1])):
        mixed = reference.seen(model, ids, output)[0][0].double()
    weights = found[0][0].double()
    values = torch.linalg.solve(weights, mixed.view(len(ids), HEADS, -1).transpose(0, 1))
    apart = torch.block_diag(*values)
    written = (output(apart) - output(0 * apart)).float().view(HEADS, len(ids), -1)
    return (
        weights.float(),
        weights.float()[..., None] * written[:, None],
        output(0 * apart)[0].float(),
    )


def plain_ledger(frame, model, ids, layer):
    """A layer's step, its sources by head, and the sink's share."""
    maps = {
        k: {n: torch.tensor(m[n]) for n in ("matrix", "bias")}
        for k, m in frame.calibration.maps.items()
    }

    def typical(k, y):
        return y[0, -1] @ maps[k]["matrix"].T + maps[k]["bias"]

    def at_last(k, value):
        return reference.on_output(
            reference.attention(model, k),
            lambda y, a: torch.cat([a[:, :-1], value(y)[None, None]], 1),
        )

    def g(z):
        later = [at_last(k, functools.partial(typical, k)) for k in range(layer + 1, DEPTH + 1)]
        return reference.run(model, ids, [at_last(layer, lambda _: z), *later])[1][
            0, -1
        ].log_softmax(-1)[TARGET]

    y, a = reference.seen(model, ids, reference.attention(model, layer))
    real, usual = a[0, -1], typical(layer, y)
    points = [(usual + (i + 0.5) / 8 * (real - usual)).requires_grad_() for i in range(8)]
    slope = sum(torch.autograd.grad(g(z), z)[0] for z in points) / 8
    weights, read, bias = what_was_read(model, ids, layer)
    constant = (bias - usual) @ slope
    sources = read[:, -1] @ slope + weights[:, -1] / HEADS * constant
    return g(real) - g(usual), sources, (1 - weights[:, -1].sum() / HEADS) * constant


def assert_is_the_plain_ledger(frame, model, layers=range(1, DEPTH + 1)):
    book = frame.ledger(IDS, target=TARGET, heads=True)
    read = frame.read(IDS, order=0, track=[TARGET]).probability(TARGET)[:, 0]
    assert_allclose(book.log_probability, np.log(read), atol=2e-4)
    for layer in layers:
        step, sources, sink = plain_ledger(frame, model, IDS, layer)
        assert_allclose(book.steps[layer - 1], step, atol=2e-4)
        assert_allclose(book.head_sources[layer - 1], sources, atol=2e-3)
        assert_allclose(book.sinks[layer - 1], sink, atol=2e-3)
    assert_allclose(book.sources, book.head_sources.sum(1), atol=1e-5)
    assert_allclose(book.error, abs(book.sources.sum(1) + book.sinks - book.steps), atol=1e-5)
    return book


def test_the_ledger_is_the_plain_one(each_family):
    book = assert_is_the_plain_ledger(*each_family)
    assert not book.unsplit.any()
    assert np.median(book.error) < 0.02 * abs(book.steps).max()


@pytest.mark.parametrize(
    ("kind", "attention"), [("gpt_oss", "eager"), ("phi3", "sdpa"), ("deepseek_v3", "sdpa")]
)
def test_any_softmax_is_split_and_a_sink_has_its_own_column(kind, attention):
    book = assert_is_the_plain_ledger(*general(kind, attention))
    assert (abs(book.sinks).max() > 0.01) == (kind == "gpt_oss")


def test_a_mixer_without_weights_is_given_whole():
    frame, _ = general("qwen3_5_text")
    book = assert_is_the_plain_ledger(*general("qwen3_5_text"), layers=[])
    recurrent = [kind == "linear_attention" for kind in frame.model.config.layer_types]
    assert book.unsplit.tolist() == recurrent and 0 < sum(recurrent) < DEPTH
    assert np.isnan(book.sources[recurrent]).all() and np.isfinite(book.steps).all()
    assert np.nanmax(book.error) < 0.02
    table = book.to_pandas().query("kind not in ('step', 'head')")
    assert_allclose(table.nats.sum(), book.steps.sum(), atol=0.05)
    with pytest.raises(lfr.InputError, match="layer 1 shows no attention weights"):
        frame.read(IDS, edits=[lfr.Ablate(1, "attention", sources=0)])


@pytest.mark.parametrize(
    ("family", "how"),
    [("gemma2", "autograd"), ("gptj", "autograd"), ("olmo3-general", "central differences")],
)
def test_without_gradients_through_modules_it_is_the_same(family, how):
    frame = calibrated(*family.split("-"))[0]
    with sandboxed():
        book = frame.ledger(IDS, heads=True)
    assert_allclose(book.head_sources, frame.ledger(IDS, heads=True).head_sources, atol=3e-3)
    assert how in book.info.derivatives


def test_differences_that_disagree_leave_the_steps_whole(monkeypatch):
    frame = calibrated("olmo3", "general")[0]
    monkeypatch.setattr("lexframe_remote.engine.derivatives.differences.STEPS", (4, 1, 1e-7))
    with sandboxed(), pytest.warns(lfr.LexFrameWarning, match="unsplit"):
        book = frame.ledger(IDS)
    assert book.unsplit.all() and np.isnan(book.sources).all()
    assert_allclose(book.steps, frame.ledger(IDS).steps, atol=1e-4)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_batch_equals_its_single_calls(route):
    frame = calibrated("gpt2", route)[0]
    prompts = [
        lfr.Prompt(IDS, target=lfr.Contrast(5, 6)),
        lfr.Prompt(IDS, positions=0),
        lfr.Prompt(random_ids(12, 1), positions=6, target=lfr.AnyOf([5, 6])),
    ]
    books = frame.ledger_many(prompts)
    for prompt, book in zip(prompts, books, strict=True):
        assert_allclose(book.sources, frame.ledger(prompt).sources, atol=1e-3)
    five, six = (frame.ledger(IDS, target=token).sources for token in (5, 6))
    assert_allclose(books[0].sources, five - six, atol=1e-3)
    assert_allclose(books[1].steps, 0, atol=1e-4)
    summary = lfr.summarise(books)
    assert_allclose(summary["steps"].mean, np.mean([book.steps for book in books], 0), atol=1e-6)
    assert len(summary.plot().axes) == 3


def without_sources(model, layer, heads, positions, sources):
    """As a hook, for a pass whose earlier layers are as they are now."""
    weights, read, bias = what_was_read(model, IDS, layer)
    removed = torch.zeros(len(IDS), len(bias))
    for head in heads:
        pieces = read[head] + weights[head, ..., None] / HEADS * bias
        removed[positions] += pieces[positions][:, sources].sum(1)
    return reference.on_output(reference.attention(model, layer), lambda _, a: a - removed)


def assert_sources_are_taken_out(frame, model):
    edits = [
        lfr.Ablate(2, "attention", sources=[0, 6], position="all"),
        lfr.Ablate(2, "attention", sources=6, head=1),
        lfr.Ablate(3, "attention", sources=slice(5, 8), head=[0, 2], position=[6, 8]),
    ]
    with without_sources(model, 2, range(HEADS), list(range(9)), [0, 6])():
        states, _ = reference.run(
            model, IDS, [without_sources(model, 3, [0, 2], [6, 8], [5, 6, 7])]
        )
    assert_allclose(
        frame.states_by_position(IDS, edits=edits), states[:, 0].transpose(0, 1), atol=2e-3
    )


def test_an_ablated_source_is_taken_out_without_renormalising(each_family):
    assert_sources_are_taken_out(*each_family)


def test_a_source_is_taken_out_beside_a_sink():
    assert_sources_are_taken_out(*general("gpt_oss"))


def test_without_propagation_all_sources_are_the_whole_attention(frame):
    found = [
        frame.read(IDS, order="inf", top_k=VOCABULARY, edits=[lfr.Ablate(2, "attention", **more)])
        for more in ({}, {"sources": "all", "propagate": False})
    ]
    assert_allclose(*map(reference.whole_distribution, found), atol=1e-5)
    assert "of what it read at 'all'" in found[1].info.edits[0]


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (lambda: [lfr.Ablate(2, "mlp", sources=0)], 'Give the part "attention"'),
        (lambda: [lfr.Ablate(2, "attention", sources=5, position=3)], "cannot read the later"),
        (lambda: [lfr.Ablate(2, "attention", sources=5), lfr.Ablate(2)], "Keep one"),
    ],
)
def test_an_ablation_of_sources_that_has_no_meaning_is_refused(frame, edits, cause):
    with pytest.raises(lfr.InputError, match=cause):
        frame.read(IDS, edits=edits())


def test_the_command(lexframe, folder, tmp_path):
    line = f"ledger 'Mary is [b] of Rome' --target ' Paris' --heads -m {folder}"
    shown = lexframe(line, "--plot", "p.png", "--save", "book", "--csv", "t.csv").stdout
    book = lfr.load(tmp_path / "book")
    assert f"{book.sources.sum(0)[-1]:+.2f}" in shown and "[b]" in shown and "␣Rome" in shown
    assert json.loads(lexframe(line, "--json").stdout)["steps"] == pytest.approx(book.steps)
    (tmp_path / "in.csv").write_text("prompt,answer\nMary is,Paris\nJohn is of,Rome\n")
    many = lexframe(f"ledger --input in.csv --target-column answer --summary -m {folder}").stdout
    assert "over 2 prompts" in many and "step" in many
