"""A reader gives what read gives, whatever it has read before, and runs only what is new."""

import numpy as np
import pytest
import torch
from conftest import calibrated
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from tiny_models import WIDTH, random_ids, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.engine.routes.block import Block

IDS = random_ids(40)
METHODS = ["logit", "order0", "order1", "order2", "quick", "native", "broadcast"]
VECTORS = np.random.default_rng(0).normal(size=(2, WIDTH))
EDITS = [
    lfr.Ablate(2, "mlp", position=1),
    lfr.Ablate(2, "attention", head=1),
    lfr.Ablate(1, "attention", position="all", mean=[IDS[5:9]], pool=True),
    lfr.Ablate(3, "attention", sources=0, position="1:"),
    lfr.Patch(1, IDS[20:], position=2),
    lfr.Mask([1, 3], 1, position="2:"),
    lfr.Add(1, VECTORS[0], position="all"),
    lfr.Add(1, VECTORS[1], position="all"),
    lfr.Swap(2, *VECTORS, position="all"),
    lfr.Noise(0, 0.3, position=-2),
]


def assert_same(found, expected):
    for method, reading in expected.as_comparison().items():
        own = found.as_comparison()[method]
        for name in ("kl", "probs", "next_probability", "tracked_coefficient", "output_probs"):
            assert_allclose(getattr(own, name), getattr(reading, name), atol=2e-4, err_msg=name)
        assert_array_equal(own.positions, reading.positions)
        assert (own.info, own.correct) == (reading.info, reading.correct)


def test_a_growing_text(each_family):
    frame, options = each_family[0], {"methods": ["order1", "order2", "quick"], "track": [5]}
    reader = frame.reader(**options)
    for ids in (IDS[:1], IDS[:2], IDS[:9], IDS[:10], IDS, [*IDS[:12], 7], IDS[:5]):
        assert_same(reader(ids), frame.compare(ids, **options))


@settings(max_examples=settings().max_examples // 4, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_any_history(data):
    frame = calibrated(*data.draw(st.sampled_from([["olmo3"], ["gpt2"], ["olmo3", "general"]])))[0]
    methods = data.draw(st.lists(st.sampled_from(METHODS), min_size=1, max_size=3))
    reader, ids, options = frame.reader(methods=methods), IDS[:6], {}
    choices = {
        "edits": st.lists(st.sampled_from(EDITS), max_size=2, unique_by=id),
        "positions": st.sampled_from([-1, "all", [2, -1, 2], 2]),
        "track": st.sampled_from([[], [5], [lfr.Contrast(6, 7)]]),
        "layers": st.sampled_from([None, None, [3, 1]]),
    }
    options["edits"] = data.draw(choices["edits"])
    for _ in range(5):
        name = data.draw(st.sampled_from(list(choices)))
        options[name] = data.draw(choices[name])
        ids = ids[: max(3, len(ids) - data.draw(st.sampled_from([0, 0, 0, 2])))]
        ids = ids + data.draw(st.lists(st.integers(3, 99), max_size=3))
        assert_same(reader(ids, **options), frame.compare(ids, methods=methods, **options))


@pytest.mark.parametrize("edits", [[], [lfr.Ablate(1, "mlp", position="3:")]])
def test_only_the_new_token_runs(frame, monkeypatch, edits):
    reader, rows, enter = frame.reader(positions="all", edits=edits), [], Block.enter
    reader(IDS[:-1])
    monkeypatch.setattr(
        Block, "enter", lambda block, s: rows.extend(x.shape[1] for x, _ in s) or enter(block, s)
    )
    lengths = []
    embed = torch.embedding
    monkeypatch.setattr(
        torch, "embedding", lambda w, ids, *a: lengths.append(ids.shape[1]) or embed(w, ids, *a)
    )
    reader(IDS)
    assert set(rows) == {1} and lengths == [1]
    rows.clear()
    reader(IDS, track=[5])
    assert not rows


def test_it_forgets_when_the_model_or_its_calibration_changes():
    model = tiny_model("llama")
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False)
    frame.calibrate(random_sequences(), cache=False)
    reader, lens = frame.reader(), frame.reader(order="inf")
    reader(IDS[:9]), lens(IDS[:9])
    frame.use_calibration(frame.calibration.control("zero"))
    assert_same(reader(IDS[:10]), frame.read(IDS[:10]))
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.mul_(2)
    assert_same(lens(IDS[:10]), frame.read(IDS[:10], order="inf"))


def test_a_stopped_reading_leaves_it_right(frame):
    reader = frame.reader()
    reader(IDS[:9])
    context = lfr.Context(on_progress=lambda progress: progress.share > 0.3 and context.stop())
    with context, pytest.raises(lfr.Stopped):
        reader([*IDS[:6], 7, 8, 9, 10])
    assert_same(reader(IDS[:10]), frame.read(IDS[:10]))


@pytest.mark.parametrize("budget", [100_000, 400_000, 700_000])
def test_it_keeps_to_the_budget(frame, budget):
    small = lfr.LexFrame(frame.model, calibration=frame.calibration, memory_budget=budget)
    reader, sizes = small.reader(order=2), []
    for length in (2, 10, 30, 39, 40):
        assert_same(reader(IDS[:length]), frame.read(IDS[:length], order=2))
        sizes.append(reader.kept_bytes)
    assert 0 < max(sizes) <= budget / 2
    reader.forget()
    assert reader.kept_bytes == 0


def test_a_function_edit_and_bad_options(frame):
    def silence(model):
        model.model.layers[1].mlp.output[:, -1] = 0

    reader = frame.reader(edits=iter([silence]))
    for ids in (IDS[:4], IDS[:5]):
        assert_same(reader(ids), frame.read(ids, edits=[silence]))
    with pytest.raises(lfr.InputError, match="no option 'layer'"):
        frame.reader(layer=3)
