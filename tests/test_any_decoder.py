"""The general route: types that the engine has no code for, and models that break its premises."""

import copy
import functools

import numpy as np
import peft
import pytest
import reference
import torch
import zoo
from any_model import tiny_any
from conftest import calibrated
from numpy.testing import assert_allclose
from pretend_sandbox import sandboxed
from reference import on_output, on_state, whole_distribution
from test_edits import shifted
from tiny_models import (
    DEPTH,
    FAMILIES,
    VOCABULARY,
    WIDTH,
    random_ids,
    random_sequences,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.engine.routes.mixing import Mixer
from lexframe_remote.models.families import TESTED_TYPES

IDS, SOURCE = random_ids(9), random_ids(9, seed=1)
# Beside the tested types: a scan, layers without a mixer, scaled writes and logits, a convolution,
# norms after the sum, and a wrapper that is no causal type.
OTHER_STRUCTURES = ["mamba2", "nemotron_h", "granite", "lfm2", "bart", "mistral3"]


def frame_of(model, **options):
    return lfr.LexFrame(copy.deepcopy(model), tokenizer=tiny_tokenizer(), progress=False, **options)


@functools.cache
def calibrated_any(kind):
    model = tiny_any(kind)
    frame = frame_of(model)
    frame.calibrate(random_sequences(), cache=False)
    return frame, model


@pytest.mark.parametrize("kind", [*TESTED_TYPES[len(FAMILIES) :], *OTHER_STRUCTURES])
def test_a_type_equals_hooks_and_keeps_the_identities(kind):
    frame, model = calibrated_any(kind)
    zoo.assert_right(frame.with_calibration(), model)
    prompts = [lfr.Prompt(random_ids(length), positions="all") for length in (14, 5)]
    for found in frame.compare_many(prompts, methods=["order0", "order1", "order2"]):
        for order, reading in enumerate(found.values()):
            assert max(reading.kl[DEPTH - order :].max(), reading.kl[:, 0].max()) < 1e-5
            assert reading.info.route == "general"
        assert found["order0"].kl[0].max() > 1e-4, "the mixers must matter"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_routes_agree(family):
    opened, general = calibrated(family)[0], calibrated(family, "general")[0]
    assert opened.fingerprint == general.fingerprint
    ids, edits = (
        random_ids(30),
        [lfr.Ablate(2, "attention", head=1), lfr.Patch(3, SOURCE, part="mlp")],
    )
    for call in (
        lambda f: whole_distribution(
            f.read(ids, order=2, positions="all", top_k=VOCABULARY, edits=edits)
        ),
        lambda f: f.attribute(ids, heads=True).head_effects,
        lambda f: f.patch(IDS, source=SOURCE, part="attention", heads=True).head_effects,
        lambda f: f.readout(ids, [5]).vectors,
    ):
        assert_allclose(call(general), call(opened), atol=2e-4)


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text", "opt", "granite", "gpt_oss"])
def test_interventions_equal_hooks(kind):
    frame, model = calibrated_any(kind)
    states, logits = reference.run(model, IDS)
    top = int(logits[0, -1].argmax())

    def output(*hooks):
        return reference.run(model, IDS, hooks)[1][0, -1]

    def ours(*edits):
        return frame.read(IDS, method="logit", layers=-1, track=[top], edits=edits)

    mixer, projection = reference.attention(model, 1), reference.projection(model, 1)
    has_post_norm = kind == "gemma4_text"
    writer = reference.blocks(model)[0].post_attention_layernorm if has_post_norm else mixer
    silenced = output(on_output(writer, lambda _, a: torch.cat([a[:, :-1], 0 * a[:, -1:]], 1)))
    found = ours(lfr.Ablate(1, "attention", propagate=True))
    assert found.probability(top) == pytest.approx(float(silenced.softmax(-1)[top]), abs=1e-5)

    keep = 0.8 if has_post_norm else 1.0
    without_layer = on_state(model, 2, shifted(-1, keep * states[1, 0, -1] - states[2, 0, -1]))
    found = ours(lfr.Ablate(2))
    assert found.probability(top) == pytest.approx(
        float(output(without_layer).softmax(-1)[top]), abs=1e-5
    )
    effects = frame.attribute(IDS, order="inf").effects
    assert effects[1, 0] == pytest.approx(
        (ours().coefficient(top) - found.coefficient(top)).item(), abs=1e-4
    )

    if not has_post_norm:
        (here, _), (there, _) = (reference.seen(model, ids, projection) for ids in (IDS, SOURCE))
        here[0, 4, 8:16] = there[0, 4, 8:16]
        swapped = output(on_output(projection, lambda *_: projection.forward(here)))
        expected = (swapped - logits[0, -1])[top] - (swapped - logits[0, -1]).mean()
        patched = frame.patch(IDS, source=SOURCE, layers=1, positions=4, heads=True)
        assert patched.head_effects[0, 0, 1] == pytest.approx(float(expected), abs=1e-4)

    generated = frame.generate(IDS, max_new_tokens=3).ids.tolist()
    assert generated == reference.run(model, IDS + generated)[1][0, 8:-1].argmax(-1).tolist()


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text", "gpt_oss", "olmo_hybrid"])
def test_readouts_equal_autograd_with_gradients_or_without(kind):
    frame, model = calibrated_any(kind)
    states = reference.run(model, IDS)[0][:, 0]
    moved = states[1].clone().requires_grad_()
    final = reference.transport(model, states, 1, 1, frame.calibration, moved, IDS)[-1]
    expected = torch.autograd.grad(reference.coefficients(model, final)[5], moved)[0][-1]
    assert_allclose(frame.readout(IDS, [5], layers=1).vectors[0, 0], expected, atol=1e-4)
    with sandboxed():
        found = frame.readout(IDS, [5], layers=1)
    assert found.info.derivatives == "central differences"
    assert np.linalg.norm(found.vectors[0, 0] - expected.numpy()) < 0.01 * expected.norm()


def test_a_mixer_that_counts_positions_itself_is_caught_past_the_check():
    """Llama 4 scales its queries by position from ``floor_scale`` on, here beyond the check."""
    model, ids = tiny_any("llama4_text", floor_scale=40, attn_scale=3.0), random_ids(30)
    frame = frame_of(model)
    found = frame.read(ids, order="inf", positions="all", layers=0)
    assert frame._backend.checked["layers"][1]["side_by_side"] and found.kl.max() < 1e-6


def test_attention_goes_side_by_side(monkeypatch):
    frame = calibrated_any("gpt_oss")[0]
    monkeypatch.setattr(Mixer, "row_by_row", None)
    assert frame.read(IDS, order="inf", positions="all").kl.max() < 1e-6


def looped(model):
    layers = model.model.layers
    layers[-1].register_forward_hook(
        lambda layer, x, named, out: layer.forward(out, **named), with_kwargs=True
    )


def leaking_mlp(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, x, out: out + 0.1 * out.cumsum(1))


def shared_keys(model):
    one, other = (model.model.layers[index].self_attn for index in (0, 2))
    kept = {}
    one.k_proj.register_forward_hook(lambda _, x, keys: kept.update(keys=keys))
    other.k_proj.register_forward_hook(lambda *_: kept["keys"])


@pytest.mark.parametrize(
    "kind, changes, damage, reason",
    [
        ("bloom", {}, None, "residual inside"),
        ("bert", {}, None, "residual inside"),
        ("bert", {"is_decoder": False}, None, "not causal"),
        ("gemma3n_text", {}, None, "several streams"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, None, "keys shared between layers"),
        ("falcon_h1", {}, None, "several mixers"),
        ("rwkv", {}, None, "outside the mixer"),
        ("olmo", {}, looped, "looped"),
        ("olmo", {}, leaking_mlp, "outside the mixer of layer 2"),
        ("olmo", {}, shared_keys, "keys shared between layers"),
    ],
)
def test_a_broken_premise_is_refused_with_its_reason(kind, changes, damage, reason):
    model = tiny_any(kind, **changes)
    if damage:
        damage(model)
    with pytest.raises(lfr.InputError, match=reason):
        lfr.LexFrame(model, tokenizer=tiny_tokenizer()).read(IDS, method="logit")


@pytest.mark.parametrize(
    "kind, changes, call, missing",
    [
        ("mamba", {}, lambda f: f.attribute(IDS, heads=True), "no heads"),
        ("opt", {"do_layer_norm_before": False}, lambda f: f.attribute(IDS), "no writes"),
        (
            "opt",
            {"do_layer_norm_before": False},
            lambda f: f.read(IDS, edits=[lfr.Ablate(1)]),
            "no writes",
        ),
    ],
)
def test_what_a_model_lacks_is_refused_before_it_is_calibrated(kind, changes, call, missing, home):
    with pytest.raises(lfr.InputError, match=missing):
        call(frame_of(tiny_any(kind, **changes)))
    assert not list(home.rglob("*.safetensors"))


def test_a_hybrids_missing_heads_are_undefined():
    found = calibrated_any("lfm2")[0].attribute(IDS, heads=True).head_effects
    assert np.isnan(found[::2]).all() and np.isfinite(found[1::2]).all()


def test_a_user_describes_a_model(lexframe, tmp_path):
    model = tiny_any("dbrx")
    with pytest.raises(lfr.InputError, match="structure="):
        frame_of(model).read(IDS, method="logit")
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert (
        "general route"
        in lexframe(
            "read abc --order inf --structure mixer=norm_attn_norm.attn --model", tmp_path
        ).stdout
    )
    found = frame_of(model, structure=lfr.Structure(mixer="norm_attn_norm.attn")).read(
        IDS, order="inf", top_k=VOCABULARY
    )
    true = model(torch.tensor([IDS])).logits[0, -1:].softmax(-1)
    assert np.abs(whole_distribution(found) - true.numpy()).max() < 1e-5


def test_longrope_is_read_within_its_first_length():
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}
    model = tiny_any(
        "phi3",
        original_max_position_embeddings=24,
        rope_parameters={"rope_type": "longrope", **factors},
    )
    zoo.assert_right(frame := frame_of(model), model)
    with pytest.raises(lfr.InputError, match="24 at most"):
        frame.read(random_ids(25))


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scale", linear.weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("packed", (linear.weight / self.scale).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.packed * self.scale).T


@pytest.mark.parametrize("route", ["opened", "general"])
def test_adapters_and_quantised_weights_are_read_as_they_are(route):
    model = tiny_model("olmo2").requires_grad_(False)
    for layer in model.model.layers:
        layer.mlp.up_proj, layer.self_attn.k_proj = (
            Int8Linear(layer.mlp.up_proj),
            Int8Linear(layer.self_attn.k_proj),
        )
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config).eval().requires_grad_(False)
    frame = frame_of(adapted, route=route)
    zoo.assert_right(frame, model)
    assert np.isfinite(frame.basis(IDS, [5], layers=1).vectors).all()
    model.model.layers[0].mlp.up_proj.packed[0, 0] //= 2
    assert frame_of(adapted).fingerprint != frame.fingerprint


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_text", "gemma4_text"])
def test_bfloat16_from_a_folder(kind, tmp_path):
    exact, model = calibrated_any(kind)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    frame = lfr.LexFrame(tmp_path, dtype="bfloat16", calibration=exact.calibration)
    found = [each.read(IDS, positions="all", top_k=VOCABULARY) for each in (frame, exact)]
    assert np.abs(np.subtract(*map(whole_distribution, found))).max(-1).mean() < 0.01
    assert frame.attribute(IDS, method="direct", heads=True).head_effects.shape == (DEPTH, 4)
    assert frame.read_vectors(np.ones(WIDTH), layer=1, prompt=IDS).kl > 0


def test_long_work_on_a_recurrent_mixer_is_announced(capsys):
    frame = lfr.LexFrame(tiny_any("mamba"), tokenizer=tiny_tokenizer())
    frame.read(random_ids(60), order="inf", positions="all")
    assert "150 forward passes" in capsys.readouterr().err
