"""Attribution and patching against PyTorch hooks."""

import numpy as np
import pytest
import reference
import torch
from numpy.testing import assert_allclose
from reference import coefficients, on_output, on_state, write, writer
from test_edits import shifted
from tiny_models import DEPTH, HEADS, random_ids

import lexframe_remote as lfr

IDS, SOURCE = random_ids(7), random_ids(7, seed=1)
LAYERS = range(1, DEPTH + 1)
PARTS = [
    ("layer", None),
    ("attention", None),
    ("mlp", None),
    *(("attention", h) for h in range(HEADS)),
]


def writes(model, ids, position):
    return torch.stack(
        [torch.stack([write(model, ids, k, *each)[position] for each in PARTS]) for k in LAYERS]
    )


def all_effects(attribution):
    return np.hstack([attribution.effects, attribution.head_effects])


def test_native_attribution_is_the_true_effect(each_family):
    frame, model = each_family
    states, logits = reference.run(model, IDS)
    top, removed = int(logits[0, 5].argmax()), writes(model, IDS, 5)

    def value(hooks):
        return coefficients(model, reference.run(model, IDS, hooks)[0][-1, 0, 5])[top]

    expected = [
        [value([]) - value([on_state(model, k, shifted(5, -q))]) for q in removed[k - 1]]
        for k in LAYERS
    ]
    found = frame.attribute(IDS, order="inf", position=5, heads=True)
    assert found.target.ids.tolist() == [top]
    assert_allclose(all_effects(found), expected, atol=1e-4)
    direct = coefficients(model, states[1:, 0, 5, None]) - coefficients(
        model, states[1:, 0, 5, None] - removed
    )
    assert_allclose(
        all_effects(frame.attribute(IDS, method="logit", position=5, heads=True)),
        direct[..., top],
        atol=1e-4,
    )


@pytest.mark.parametrize("order", [0, 1, 2])
def test_each_order_with_a_contrast_and_a_corrupt_prompt(frame, model, order):
    states = reference.run(model, IDS)[0][:, 0]
    removed = writes(model, IDS, -1) - writes(model, SOURCE, -1)

    def value(layer, q):
        moved = shifted(-1, -q)(states[layer][None])[0]
        own = coefficients(
            model, reference.transport(model, states, layer, order, frame.calibration, moved)[-1]
        )
        return own[5] - own[6]

    expected = [[value(k, 0) - value(k, q) for q in removed[k - 1]] for k in LAYERS]
    options = {"target": lfr.Contrast(5, 6), "order": order, "source": SOURCE, "heads": True}
    assert_allclose(all_effects(frame.attribute(IDS, **options)), expected, atol=1e-4)
    readouts = frame.readout(IDS, [5, 6], layers=LAYERS, order=order).vectors
    linear = np.einsum("lpd,ld->lp", removed, readouts[:, 0] - readouts[:, 1])
    assert_allclose(all_effects(frame.attribute(IDS, linear=True, **options)), linear, atol=1e-4)


@pytest.mark.parametrize("part", ["state", "layer", "attention", "mlp"])
def test_patching_equals_hooks(each_family, part):
    frame, model = each_family
    (states, logits), (others, _) = reference.run(model, IDS), reference.run(model, SOURCE)
    base = coefficients(model, states[-1, 0, -1])[5]
    found = frame.patch(IDS, source=SOURCE, target=5, part=part, heads=part == "attention")
    assert_allclose(
        [found.base, found.source], [base, coefficients(model, others[-1, 0, -1])[5]], atol=1e-4
    )
    assert np.isnan(found.effects[0]).all() == (part != "state")

    def measured(layer, position, head=None):
        if part == "state":
            change = others[layer, 0] - states[layer, 0]
        else:
            change = write(model, SOURCE, layer, part, head) - write(model, IDS, layer, part, head)
        shift = shifted(position, change[position])
        hook = (
            on_output(writer(model, layer, part), shift)
            if part in ("attention", "mlp")
            else on_state(model, layer, shift)
        )
        patched, new = reference.run(model, IDS, [hook])
        true = logits[0, -1].softmax(-1)
        return coefficients(model, patched[-1, 0, -1])[5] - base, (
            true * (true / new[0, -1].softmax(-1)).log()
        ).sum()

    for layer, position in [
        (0 if part == "state" else 1, 0),
        (1, 4),
        (2, 3),
        (3, 6),
        (DEPTH, 5),
        (DEPTH, 6),
    ]:
        cell = layer, position
        assert_allclose([found.effects[cell], found.kl[cell]], measured(*cell), atol=1e-4)
        if part == "attention":
            assert_allclose(found.head_effects[cell][2], measured(*cell, 2)[0], atol=1e-4)


def test_different_lengths_need_explicit_positions(frame):
    with pytest.raises(lfr.InputError, match="7 tokens and the source 4"):
        frame.patch(IDS, source=SOURCE[:4])
    found = frame.patch(IDS, source=SOURCE[:4], positions=[-1], layers=[-1])
    assert found.effects[0, 0] == pytest.approx(found.source - found.base, abs=1e-4)


def test_direct_attribution_equals_hooks_and_adds_up(each_family):
    frame, model = each_family
    states, norm = reference.run(model, IDS)[0][:, 0, 5], reference.final_norm(model)
    is_centred = isinstance(norm, torch.nn.LayerNorm)
    gain = norm.weight + model.config.model_type.startswith("gemma")
    rows = model.get_output_embeddings().weight

    def direct(q):
        q, x = (v - is_centred * v.mean(-1, keepdim=True) for v in (q, states[-1]))
        epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
        return gain * q / (x.square().mean() + epsilon).sqrt() @ (rows[5] - rows.mean(0))

    options = {"method": "direct", "target": 5, "position": 5, "heads": True}
    found = frame.attribute(IDS, **options)
    assert_allclose(all_effects(found), direct(writes(model, IDS, 5)), atol=1e-5)
    assert found.embedding == pytest.approx(float(direct(states[0])), abs=1e-5)
    total = found.embedding + found.effects[:, 0].sum() + found.bias
    assert total == pytest.approx(float(coefficients(model, states[-1])[5]), abs=1e-5)
    swapped = direct(writes(model, IDS, 5) - writes(model, SOURCE, 5))
    assert_allclose(all_effects(frame.attribute(IDS, source=SOURCE, **options)), swapped, atol=1e-5)


def test_blocks_stand_beside_layers_and_captions_give_the_sign(frame):
    attribution = frame.attribute(IDS, source=SOURCE, order="inf", heads=True)
    patching = frame.patch(IDS, source=SOURCE, part="mlp", positions=-1, heads=True)
    assert (attribution.blocks.tolist(), patching.to_json()["blocks"]) == (
        [0, 1, 2, 3],
        [-1, 0, 1, 2, 3],
    )
    assert_allclose(attribution.effects[:, 2], -patching.effects[1:, 0], atol=1e-4)
    for result, sign in ((attribution, "Unpatched minus patched"), (patching, "Patched minus unp")):
        heads = result.to_pandas().query("part == 'head' and layer == 3")
        assert heads["name"].tolist() == ["2.0", "2.1", "2.2", "2.3"] and set(heads["block"]) == {2}
        assert sign in result._repr_html_() and ">b2<" in result._repr_html_()
        assert sign in result.plot().get_supxlabel()
    assert (lfr.block(2), lfr.block(-1)) == (3, -1)
    assert frame.read(IDS, layers="b0,b2:").layers.tolist() == [1, 3, 4]
