"""The quick reading against a plain reference, and shared and cached runs against plain ones."""

from unittest import mock

import numpy as np
import pytest
import reference
import torch
from any_model import tiny_any
from conftest import calibrated
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from test_ledger import general
from tiny_models import (
    DEPTH,
    VOCABULARY,
    WIDTH,
    random_ids,
    random_sequences,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.backends.local import LocalBackend
from lexframe_remote.engine.driver import Driver
from lexframe_remote.engine.transport import recurrence
from lexframe_remote.operations import reading as reading_operation

IDS, OTHER = random_ids(27), random_ids(27, seed=1)
WHOLE = {"top_k": VOCABULARY, "positions": "all"}
VECTORS = np.random.default_rng(0).normal(size=(3, WIDTH))


def plain_quick(frame, model, ids, start, below, above):
    """The keys and values of each prefix are mixed by hooks on the model's own projections."""
    true = reference.run(model, ids)[0][:, 0]
    top, streams, share = true[start], {below: true[below]}, (start - below) / (above - below)
    is_own = torch.eye(len(ids), dtype=torch.bool)[..., None]
    for k in range(below + 1, DEPTH + 1):
        if k == above + 1:
            streams[above] = true[above]
        if k > start:
            block, hooks = reference.blocks(model)[k - 1], []
            ends = [
                block.input_layernorm(x) for x in (streams[below], streams.get(above, true[k - 1]))
            ]
            for part in (block.self_attn.k_proj, block.self_attn.v_proj):
                mixed = torch.lerp(*map(part, ends), share)
                hooks.append(
                    reference.on_output(part, lambda _, own, mixed=mixed: own.where(is_own, mixed))
                )
            hooks.append(reference.on_state(model, k - 1, lambda x, top=top: top.expand_as(x)))
            top = reference.run(model, [ids] * len(ids), hooks)[0][k].diagonal().T
        typical = frame.calibration.maps[k]
        streams = {
            a: reference.through_layer(model, k, x[None], typical)[0] for a, x in streams.items()
        }
    return reference.probabilities(model, top)


@pytest.mark.parametrize("route", ["auto", "general"])
def test_quick_reads_keys_and_values_between_its_anchors(route):
    frame, model = calibrated("llama", route)
    for anchors, start, around in [
        ([0, 3], 1, (0, 3)),
        ([0, 1], 2, (1, DEPTH)),
        (1, 3, (0, DEPTH)),
    ]:
        expected = plain_quick(frame, model, IDS, start, *around)
        for layers in ([start], range(DEPTH + 1)):
            found = frame.read(IDS, method="quick", anchors=anchors, layers=layers, **WHOLE)
            assert_allclose(
                reference.whole_distribution(found)[list(layers).index(start)], expected, atol=1e-4
            )


def test_quick_is_order_1_at_its_anchors_and_only_there(each_family):
    frame = each_family[0]
    found = frame.compare(IDS, methods=["order0", "quick", "order1"], anchors=[2], **WHOLE)
    quick, exact = (reference.whole_distribution(found[name]) for name in ("quick", "order1"))
    assert found["quick"].info.anchors == (0, 2) and found["order1"].info.anchors == ()
    assert_allclose(quick[[0, 2, 4]], exact[[0, 2, 4]], atol=1e-4)
    assert abs(quick[1] - exact[1]).max() > 1e-3


@pytest.mark.parametrize("route", ["auto", "general"])
def test_quick_serves_attribution_and_directions(route):
    frame = calibrated("olmo3", route)[0]
    calls = [
        lambda **how: frame.attribute(IDS, heads=True, **how).head_effects,
        lambda **how: frame.basis(IDS, [5], layers=[1, 3], **how).vectors,
        lambda **how: frame.steer(IDS, layer=1, **how).edit.vector,
    ]
    for call in calls:
        assert_allclose(call(method="quick", anchors=DEPTH), call(order=1), atol=2e-3)
    how = {"method": "quick", "anchors": [0, 3]}
    slope = frame.readout(IDS, [5], layers=2, **how).vectors[0, 0] @ VECTORS[0]
    x = frame.states([IDS], layers=2)[0, 0]
    moved = [x + 1e-2 * VECTORS[0], x - 1e-2 * VECTORS[0]]
    found = frame.read_vectors(moved, layer=2, prompt=IDS, mode="replace", top_k=VOCABULARY, **how)
    plus, minus = found.promoted.change[found.promoted.ids == 5]
    assert_allclose((plus - minus) / 2e-2, slope, rtol=0.02)


def test_quick_does_not_depend_on_the_memory_budget(frame, model):
    small = lfr.LexFrame(frame.model, calibration=frame.calibration, memory_budget="100kB")
    found = [each.read(IDS, method="quick", anchors=2, **WHOLE).kl for each in (frame, small)]
    assert_allclose(*found, atol=1e-4)
    with pytest.raises(lfr.InputError, match="Anchors serve the quick method"):
        frame.read(IDS, anchors=2)


def test_a_slow_reading_names_quick(monkeypatch, capsys):

    frame = lfr.LexFrame(tiny_model("gpt2", num_hidden_layers=24), tokenizer=tiny_tokenizer())
    frame.calibrate(random_sequences(), cache=False)
    frame.read(IDS)
    monkeypatch.setattr(reading_operation, "LONG_WORK_OPERATIONS", 0)
    frame.read(IDS, layers=5)
    assert "quick" not in capsys.readouterr().err
    frame.read(IDS)
    assert '"quick"' in capsys.readouterr().err


EDITS = [
    lfr.Add(1, VECTORS[0], position="all"),
    lfr.Add(1, VECTORS[1], position="all"),
    lfr.Add(2, VECTORS[1], position=9),
    lfr.Ablate(2, "attention", head=1, position=[3, -1]),
    lfr.Patch(1, OTHER, position=[2, -1], part="mlp"),
    lfr.Swap([1, 2], *VECTORS[:2], position="all"),
    lfr.Remove(3, VECTORS[2], position="generated"),
    lfr.Ablate(3, "attention", sources=[1, 9], position="all"),
]
EDIT_LISTS = st.lists(st.sampled_from(EDITS), max_size=2, unique_by=id)
FRAMES = st.sampled_from(["olmo3", "gpt2", "mistral", "gemma2-general", "gpt_oss", "gemma4_text"])


def frame_of(name):
    return (general(name) if "_" in name else calibrated(*name.split("-")))[0]


@settings(max_examples=30)
@given(
    FRAMES,
    st.lists(
        st.tuples(st.sampled_from([0, 12, 20, 27]), st.integers(0, 3), st.none() | EDIT_LISTS),
        min_size=2,
        max_size=4,
    ),
    EDIT_LISTS,
    st.sampled_from([-1, "all", [-1, 4, 4]]),
)
def test_prompts_that_start_alike_read_as_they_do_alone(name, shapes, edits, positions):
    frame = frame_of(name)
    prompts = [
        lfr.Prompt(IDS[:common] + random_ids(own + 12 * (common == 0), seed), edits=changes)
        for seed, (common, own, changes) in enumerate(shapes)
    ]
    how = {"methods": ["order0", "order1", "order2", "native", "quick"], "anchors": 2}
    how |= {"positions": positions, "edits": edits}
    for prompt, together in zip(prompts, frame.compare_many(prompts, **how), strict=True):
        for method, alone in frame.compare(prompt, **how).items():
            assert_allclose(together[method].probs, alone.probs, atol=2e-4)


@pytest.mark.parametrize("name", ["olmo3", "gemma2-general", "gemma4_text", "qwen3_5_text"])
def test_other_operations_share_a_start_too(name):
    frame = frame_of(name)
    prompts = [IDS + random_ids(1 + seed, seed) for seed in range(3)]
    for call, field, how in [
        ("attribute", "effects", {"source": IDS + OTHER[:2], "heads": True}),
        ("patch", "effects", {"source": IDS + OTHER[:2], "positions": -1, "part": "attention"}),
        ("ledger", "sources", {}),
    ]:
        together = getattr(frame, f"{call}_many")(prompts, **how)
        for prompt, result in zip(prompts, together, strict=True):
            alone = getattr(frame, call)(prompt, **how)
            assert_allclose(getattr(result, field), getattr(alone, field), atol=2e-3)


def work_of(call):
    """The tokens of the model's own passes, and the rows that our streams take through a layer."""
    tokens, rows = [], []
    usual_ids, usual_typical = Driver.inputs, recurrence.typical_output

    def ids(driver):
        tokens.append(usual_ids(driver)["input_ids"].numel())
        return usual_ids(driver)

    def typical(layer, maps, y, where):
        rows.append(y.shape[0] * y.shape[1])
        return usual_typical(layer, maps, y, where)

    with (
        mock.patch.object(Driver, "inputs", ids),
        mock.patch.object(recurrence, "typical_output", typical),
    ):
        call()
    return sum(tokens), sum(rows)


def test_a_common_start_runs_once_unless_an_edit_makes_it_differ(frame):
    frame.read("warm")
    prompts, start = [[*IDS, token, 9] for token in range(4)], len(IDS)
    per_token = work_of(lambda: frame.read(IDS))[1] // start
    assert work_of(lambda: frame.read_many(prompts)) == (start + 8, (start + 8) * per_token)
    assert work_of(lambda: frame.read_many(prompts, edits=EDITS[:1]))[0] == start + 8
    differing = [
        lfr.Prompt(ids, edits=[lfr.Add(1, ids[-2] * VECTORS[0], position=15)]) for ids in prompts
    ]
    assert work_of(lambda: frame.read_many(differing))[0] == 15 + 4 * (start - 15 + 2)


@settings(max_examples=30)
@given(
    FRAMES | st.just("qwen3_5_text"),
    st.lists(st.sampled_from(EDITS[:-1]), max_size=3, unique_by=id),
)
def test_generation_over_a_cache_is_that_without(name, edits):
    edits = [*edits, lfr.Add(2, VECTORS[2], position=[11, 14])]
    frame, how = frame_of(name), {"edits": edits, "max_new_tokens": 7, "temperature": 1, "seed": 0}
    with mock.patch.object(LocalBackend, "cache_name", lambda _: None):
        expected = frame.generate(IDS[:12], **how).ids
    assert frame.generate(IDS[:12], **how).ids.tolist() == expected.tolist()


def test_a_new_token_runs_alone_unless_a_function_must_see_the_text(frame):
    frame.read("warm")
    assert work_of(lambda: frame.generate(IDS, max_new_tokens=3))[0] == len(IDS) + 2
    assert (
        work_of(lambda: frame.generate(IDS, max_new_tokens=3, edits=[lambda _: None]))[0]
        == 3 * len(IDS) + 3
    )


@pytest.mark.parametrize(
    ("kind", "is_used"),
    [("gpt_oss", True), ("qwen3_5_text", True), ("moshi", False), ("recurrent_gemma", False)],
)
def test_a_cache_is_used_only_where_it_gives_the_plain_pass(kind, is_used):
    model = tiny_any(kind, **({"sliding_window": 3000} if kind == "moshi" else {}))
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False)
    fingerprint = frame.fingerprint
    frame.generate("abc", max_new_tokens=2)
    assert bool(frame._backend.cache_name()) == is_used and frame.fingerprint == fingerprint
