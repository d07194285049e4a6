"""Steering with least harm, and stated changes. Transformers alone judges."""

import json

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from numpy.testing import assert_allclose
from test_directions import IDS, jacobian, unembedding
from test_edits import shifted
from tiny_models import WIDTH

import lexframe_remote as lfr
from lexframe_remote.engine.derivatives import fisher
from lexframe_remote.operations import runner
from lexframe_remote.operations.directions import Fisher, FisherOptions


def moved(model, edit=None):
    """The log-probabilities, by transformers."""
    move = shifted(-1, torch.tensor(edit.vector) if edit else 0)
    return (
        reference.run(model, IDS, [reference.on_state(model, edit.layer if edit else 1, move)])[1][
            0, -1
        ]
        .log_softmax(-1)
        .double()
    )


def kl_without(before, after, tokens):
    others = [token for token in range(len(before)) if token not in tokens]
    before, after = before[others].log_softmax(-1), after[others].log_softmax(-1)
    return float(before.exp() @ (before - after))


def nth(model, rank):
    return int(moved(model).argsort(descending=True)[rank])


@pytest.mark.parametrize("order", [1, "inf"])
def test_the_direction_equals_a_dense_solve(frame, model, order):
    q, rows = moved(model).exp().numpy(), unembedding(model) @ jacobian(frame, model, 2, order)
    likeliest, rest = np.split(np.argsort(-q), [fisher.LIKELIEST])
    groups = np.vstack([rows[likeliest], q[rest] @ rows[rest] / q[rest].sum()])
    b = np.sqrt([*q[likeliest], q[rest].sum()])[:, None] * (groups - q @ rows)
    damped = b.T @ b + fisher.DAMPING * np.linalg.norm(b, 2) ** 2 * np.eye(WIDTH)
    operation = Fisher(frame._supplier, FisherOptions([5], layers=[2], order=order))
    found = runner.run(operation, [operation.check(IDS)])[0].vectors[0, 0]
    expected = np.linalg.solve(damped, rows[5] - q @ rows)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("order", [1, "inf"])
def test_a_flip_lands_on_its_margin(each_family, order):
    frame, model = each_family
    found = frame.steer(IDS, layer=3, direction="fisher", order=order)
    before, after, toward = moved(model), moved(model, found.edit), found.target.ids[0]
    assert found.flipped and found.met and int(after.argmax()) == toward == nth(model, 1)
    assert_allclose([-after.topk(2).values.diff().item(), found.margin], 0.1, atol=0.01)
    assert_allclose(found.kl, kl_without(before, after, [toward]), atol=1e-4)
    assert_allclose(found.side, kl_without(before, after, found.target.ids), atol=1e-4)
    assert frame.generate(IDS, edits=[found.edit], max_new_tokens=1).ids[0] == toward
    assert frame.read(IDS, edits=[found.edit], method="logit").output_ids[0, 0] == toward


def test_at_one_margin_it_harms_less_than_the_readout(frame, model):
    how = {"toward": nth(model, 8), "layer": 3, "order": "inf", "margin": 0.2}
    least, plain = (frame.steer(IDS, direction=each, **how) for each in ("fisher", "readout"))
    assert_allclose([least.margin, plain.margin], 0.2, atol=0.01)
    assert least.kl < plain.kl


@pytest.mark.parametrize("direction", ["fisher", "basis", "readout"])
def test_stated_changes_are_met(frame, model, direction):
    changes = {60: 0.3, 5: -0.2, 200: 0}
    found = frame.steer(IDS, changes=changes, layer=3, direction=direction)
    change = moved(model, found.edit) - moved(model)
    assert_allclose(found.changes, (change - change.mean())[list(changes)], atol=1e-4)
    assert_allclose(found.changes, list(changes.values()), atol=0.004)
    assert found.met and list(found.to_pandas()["asked"]) == list(changes.values())
    assert_allclose(
        found.kl, kl_without(moved(model), moved(model, found.edit), changes), atol=1e-4
    )


def test_an_edited_model_is_steered(frame, model):
    edits = [lfr.Ablate(4, "mlp"), lfr.Ablate(1, "mlp")]
    found = frame.steer(IDS, layer=2, direction="fisher", edits=edits)
    probs = frame.read(IDS, edits=[*edits, found.edit], method="logit").output_probs[0]
    assert_allclose(np.log(probs[0] / probs[1]), 0.1, atol=0.01)
    assert len(found.info.edits) == 2
    general = calibrated("llama", "general")[0].steer(IDS, layer=2, direction="fisher", edits=edits)
    assert_allclose(general.edit.vector, found.edit.vector, atol=1e-3)


def test_a_goal_out_of_reach_says_how_far_it_got(frame, model, tmp_path):
    with pytest.warns(lfr.LexFrameWarning, match=r"not met.* of \+500"):
        found = frame.steer(IDS, changes={5: 500}, layer=3, direction="fisher")
    change = moved(model, found.edit) - moved(model)
    assert not found.met and found.step <= 1
    assert_allclose(found.changes, (change - change.mean())[[5]], atol=1e-3)
    found.save(tmp_path / "steering")
    assert lfr.load(tmp_path / "steering").to_json() == found.to_json()
    far = frame.steer(IDS, layer=3, margin=500)
    assert not far.met and "--direction fisher" in far.verdict


@pytest.mark.parametrize(
    "options, message",
    [
        ({"changes": [(5, 1), (5, 2)]}, "two changes"),
        ({"changes": {5: float("nan")}}, "finite"),
        ({"changes": {5: float("inf")}}, "finite"),
        ({"changes": {5: "much"}}, "number"),
        ({"changes": {5: 1e30}}, "none above"),
        ({"changes": {5: 0}}, "not 0"),
        ({"changes": {}}, "Give some"),
        ({"changes": "abc"}, "Give some"),
        ({"changes": dict.fromkeys(range(99), 1)}, "at most"),
        ({"changes": {5: 1}, "toward": 6}, "no token to steer toward"),
        ({"changes": [(lfr.AnyOf([5, 6]), 1)]}, "not of a set"),
        ({"margin": -1}, "margin"),
    ],
)
def test_bad_goals(frame, options, message):
    with pytest.raises(lfr.InputError, match=message):
        frame.steer(IDS, layer=2, direction="fisher", **options)


def test_a_token_named_in_two_ways_has_two_changes(frame):
    with pytest.raises(lfr.InputError, match="two changes"):
        frame.steer(IDS, layer=2, changes={"a": 1, int(frame.tokenize("a").ids[-1]): 2})


def test_the_command(lexframe, folder):
    steer = f"steer abc --model {folder} --layer 3 --max-new-tokens 1 --direction fisher"
    found = json.loads(lexframe(f"{steer} --change a=0.2 --change ==-0.1 --json").stdout)
    assert found["changed_tokens"] == ["a", "="] and found["met"]
    assert_allclose(found["changes"], [0.2, -0.1], rtol=0.02)
    assert "achieved" in lexframe(f"{steer} --change a=0.2").stdout
    for bad, message in [("a", "no change"), ("a=nan", "finite"), ("a=1 --change a=2", "two")]:
        assert message in lexframe(f"{steer} --change {bad}", status=2).output
