"""Half precision, against float32 of the same weights, on a model with large logits."""

import copy
import functools
import math
from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from live_page import serving
from pretend_sandbox import sandboxed
from test_summaries import texts_in
from tiny_models import (
    DEPTH,
    HEADS,
    WIDTH,
    random_ids,
    random_sequences,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.engine.head import float32_norm

pytestmark = pytest.mark.filterwarnings("ignore:Most of these:lexframe_remote.LexFrameWarning")

IDS, SOURCE, TARGET = random_ids(9), random_ids(9, seed=1), lfr.Contrast(8, 9)
ABLATIONS = {
    f"{block}.{head}": [lfr.Ablate(f"{block}.{head}", propagate=True)]
    for block in range(DEPTH)
    for head in range(HEADS)
}
CALLS = {
    "sweep": lambda f: f.sweep(IDS, ABLATIONS, target=TARGET),
    "attribute": lambda f: f.attribute(IDS, target=TARGET, order="inf", heads=True),
    "hook": lambda f: f.attribute(IDS, target=TARGET, order="inf", heads=True, propagate=True),
    "direct": lambda f: f.attribute(IDS, target=TARGET, method="direct", heads=True),
    "patch": lambda f: f.patch(IDS, source=SOURCE, target=TARGET, part="attention", heads=True),
    "window": lambda f: f.patch(IDS, source=SOURCE, target=TARGET, part="mlp", window=2),
    "to the output": lambda f: f.paths(IDS, source=SOURCE, target=TARGET, to="output"),
    "to an MLP": lambda f: f.paths(IDS, source=SOURCE, target=TARGET, to="3.mlp"),
}
TEXT = "the city of Rome is"
PLACES = {"here": nullcontext, "sandbox": sandboxed}


def loud_model(dtype):
    """Its logits lie near -100, where bfloat16 moves in steps of 0.5."""
    model = tiny_model("gpt2", tie_word_embeddings=False).requires_grad_(False)
    model.lm_head.weight[:, 0], model.transformer.ln_f.bias[0] = -1, 100
    return model.to(dtype)


@functools.cache
def frames(route="auto", dtype=torch.bfloat16):
    found = [
        lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route=route, progress=False)
        for model in (loud_model(dtype), loud_model(dtype).float())
    ]
    for frame in found:
        frame.calibrate(random_sequences(), cache=False)
    return found


def rms(values):
    return math.sqrt(np.nanmean(np.square(values)))


def effects_of(result):
    return np.concatenate([np.ravel(v) for k, v in result.measures().items() if "effects" in k])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("name", CALLS)
def test_the_head_rounds_no_effect_away_and_the_noise_is_known(name, route, place):
    half, whole = frames(route)
    with PLACES[place]():
        found = CALLS[name](half)
    expected = CALLS[name](whole)
    error = rms(effects_of(found) - effects_of(expected))
    assert error < 0.04, "the head's own steps would give 0.2"
    assert error / 4 < found.noise < 4 * error and expected.noise == 0.0


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.filterwarnings("ignore:The steps are unsplit")
def test_nor_a_kl_nor_a_step(route, place):
    small = {"small": [lfr.Add(3, np.full(WIDTH, 0.05) * np.resize([1, -1], WIDTH))]}
    vector = np.random.default_rng(0).normal(size=WIDTH)

    def measured(frame):
        return {
            "sweep": frame.sweep(IDS, small).kl,
            "reading": frame.read(IDS, order="inf", positions="all").kl,
            "vector": frame.read_vectors(vector, layer=3, order="inf", scale=0.02).kl,
        }, frame.ledger(IDS, target=TARGET).steps

    half, whole = frames(route)
    with PLACES[place]():
        kls, steps = measured(half)
    true_kls, true_steps = measured(whole)
    for name, kl in kls.items():
        assert np.abs(kl - true_kls[name]).max() < 0.002, name
    assert rms(steps - true_steps) < 0.05


@pytest.mark.parametrize("place", PLACES)
def test_what_changes_nothing_has_no_effect(place):
    half = frames()[0]
    variants = {"none": [lfr.Add(1, np.zeros(WIDTH))], "function": [lambda model: None]}
    with PLACES[place]():
        sweep = half.sweep(IDS, variants | ABLATIONS, target=TARGET)
        paths = half.paths(IDS, source=IDS, target=TARGET, to="3.1.q")
        embedding = half.patch(IDS, source=[3, *IDS[1:]], target=TARGET, layers=[0])
        alike = half.sweep_many([[*random_ids(40), end] for end in (5, 6)], variants, target=TARGET)
    assert np.abs([each.effects for each in alike]).max() < 1e-4
    assert np.abs(sweep.effects[:2]).max() < 1e-4 and sweep.kl[:2].max() < 1e-6
    assert np.nanmax(np.abs(paths.head_effects)) < 1e-4
    assert embedding.effects[0, 0] and not embedding.effects[0, 1:].any()


def test_a_function_may_still_change_the_logits():
    def raise_a_token(model):
        model.lm_head.output[..., 8] += 4

    assert frames()[0].sweep(IDS, {"up": raise_a_token}, target=TARGET).effects == pytest.approx(
        4, abs=0.01
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_generation_stays_what_transformers_writes(dtype):
    half, model, differing = frames(dtype=dtype)[0], loud_model(dtype), 0
    for seed in range(12):
        ids = random_ids(6, seed)
        expected = model.generate(torch.tensor([ids]), max_new_tokens=4, do_sample=False)[0, 6:]
        reply = half.generate(ids, max_new_tokens=4)
        assert reply.ids.tolist() == expected.tolist()
        reading = half.read(ids, method="logit", layers=-1)
        assert reading.greedy_ids[0] == expected[0]
        differing += reading.output_ids[0, 0] != expected[0]
    assert differing or dtype == torch.float16, "some prompt must have a tie"


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "olmo3"])
def test_the_copy_of_a_norm_is_the_norm_in_float32(family):
    norm = reference.final_norm(tiny_model(family).bfloat16()).requires_grad_(False)
    x = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))
    copied, exact = float32_norm(norm, x, torch.bfloat16), copy.deepcopy(norm).float()
    for states in (x, x / 300):  # the second is small enough for the epsilon to matter
        assert rms((copied(states) - exact(states)).numpy()) < 1e-3
    odd = torch.nn.Sequential(norm, torch.nn.Tanh())
    assert torch.equal(float32_norm(odd, x, torch.bfloat16)(x), odd(x.bfloat16()))


@pytest.mark.parametrize("name", ["sweep", "attribute", "patch", "to an MLP"])
def test_views_show_what_lies_under_the_noise(name, tmp_path):
    half, whole = frames()
    found = CALLS[name](half) if name != "sweep" else half.sweep(IDS, {"none": []} | ABLATIONS)
    summary = lfr.summarise([found] * 4)
    assert summary.noise == pytest.approx(found.noise / 2) == summary.to_json()["noise"]
    for shown in (found, summary):
        assert "may be rounding" in " ".join(str(shown).split())
        assert "may be rounding" in texts_in(shown.plot())
        assert set(shown.to_pandas()["noise"]) == {shown.noise}
        shown.save(tmp_path / "result")
        assert lfr.load(tmp_path / "result").noise == shown.noise
    exact = CALLS[name](whole)
    assert "~" not in str(exact) and "rounding" not in texts_in(exact.plot())


def test_a_table_and_a_map_mark_just_the_small_effects():
    half = frames()[0]
    lines = str(half.sweep(IDS, {"none": [], "all": [lfr.Ablate("1:")]})).splitlines()
    none, whole = (
        next(line for line in lines if line.startswith(name)) for name in ("none", "all")
    )
    assert "~" in none and "~" not in whole
    paths = CALLS["to an MLP"](half)
    crosses = paths.plot().axes[0].lines[0].get_xydata()
    effects = np.c_[paths.head_effects, paths.mlp_effects]
    assert {(row, column) for column, row in crosses} == set(
        map(tuple, np.argwhere(np.abs(effects) < 2 * paths.noise))
    )


def test_a_notice_says_when_most_effects_are_noise():
    half = frames()[0]
    faint = {n: [lfr.Add(1, np.full(WIDTH, 1e-4 * n))] for n in range(5)}
    with lfr.Context(on_notice=lambda _: None) as clear:
        half.sweep(IDS, {"all": [lfr.Ablate("1:")]})
    with lfr.Context(on_notice=lambda _: None) as noisy:
        lfr.summarise([half.sweep(IDS, faint)])
    assert not clear.notices
    assert ["float32" in each.text and "noise" in each.text for each in noisy.notices] == [True] * 2


def test_the_page_marks_the_noise(page):
    with serving(frames()[0]) as server:
        page.open(server.address)
        page.type("#prompt", TEXT)
        page.press("What caused it")
        found = frames()[0].attribute(TEXT, order="inf", heads=True)
        under = np.abs(found.head_effects[::-1].ravel()) < 2 * found.noise
        assert "may be rounding" in page.find("body").text and under.any()
        assert [text.endswith("~") for text in page.texts("#head-map tbody td")] == under.tolist()
        page.driver.get("about:blank")


@pytest.mark.parametrize("direction", ["basis", "fisher"])
def test_steering_does_not_chase_the_noise(direction):
    half, whole = frames()
    options = {"layer": 2, "order": "inf", "direction": direction}
    with pytest.warns(lfr.LexFrameWarning, match="under twice the noise.*float32"):
        faint = half.steer(IDS, changes={8: -0.002, 9: 0.002}, **options)
    assert not faint.edit.vector.any() and not faint.changes.any() and faint.kl < 1e-6
    assert not faint.met and "another layer" not in faint.verdict
    clear = half.steer(IDS, changes={8: -0.3, 9: 0.3}, **options)
    assert clear.met
    true = whole.sweep(IDS, {"steered": clear.edit}, target=TARGET).effects
    assert true == pytest.approx(-0.6, abs=0.08) == clear.changes[0] - clear.changes[1]


@pytest.mark.parametrize("seed", range(4))
def test_a_flip_holds_in_the_models_own_rounding(seed):
    half, ids = frames()[0], random_ids(7, seed)
    steered = half.steer(ids, layer=3, order="inf", direction="fisher")
    assert steered.flipped
    assert half.generate(ids, edits=[steered.edit], max_new_tokens=1).ids == steered.target.ids[0]
