"""Readouts, basis vectors, steering and users' vectors against autograd, NumPy and SciPy."""

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from numpy.testing import assert_allclose, assert_array_equal
from pretend_sandbox import sandboxed
from scipy.sparse.linalg import lsmr
from test_edits import shifted
from tiny_models import DEPTH, WIDTH, random_ids, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.engine.derivatives import copies, solvers, vocabulary

IDS, TOKENS = random_ids(8), [5, 60, 200]


def jacobian(frame, model, layer, order, position=-1, head=None):
    """Of the normed last state, or of its products with the rows of ``head``."""
    states = reference.run(model, IDS)[0][:, 0]
    moved = states[layer].clone().requires_grad_()
    final = reference.transport(
        model, states, layer, order, order != "inf" and frame.calibration, moved
    )
    normed = reference.final_norm(model)(final[position])
    outputs = normed if head is None else torch.from_numpy(head) @ normed.double()
    rows = [torch.autograd.grad(each, moved, retain_graph=True)[0][position] for each in outputs]
    return torch.stack(rows).double().numpy()


def unembedding(model):
    return model.get_output_embeddings().weight.double().numpy()


@pytest.mark.parametrize("order, position", [(0, -1), (0, 0), (1, 5), (2, -1), ("inf", -1)])
def test_readouts_equal_autograd(each_family, order, position):
    frame, model = each_family
    centred = (unembedding(model) - unembedding(model).mean(0))[TOKENS]
    found = frame.readout(IDS, TOKENS, layers=[DEPTH, 1], order=order, position=position)
    expected = [jacobian(frame, model, layer, order, position, centred) for layer in (DEPTH, 1)]
    assert_allclose(found.vectors, expected, atol=1e-4, rtol=1e-3)
    assert found.info.derivatives == "autograd"


def test_the_exact_basis_equals_a_dense_solve(each_family):
    frame, model = each_family
    rows, matrix = unembedding(model), jacobian(frame, model, 2, 1)
    found = frame.basis(IDS, TOKENS, layers=[2])
    for token, vector in zip(TOKENS, found.vectors[0], strict=True):
        target = np.linalg.solve(rows.T @ rows, rows[token])
        damping = 1e-3 * np.square(matrix.T @ target).sum() / np.square(target).sum()
        delta = np.linalg.solve(matrix.T @ matrix + damping * np.eye(WIDTH), matrix.T @ target)
        delta /= (rows[token] - rows.mean(0)) @ matrix @ delta
        assert np.linalg.norm(vector - delta) < 1e-3 * np.linalg.norm(delta)
    assert found.solver == "exact"


@pytest.mark.parametrize("steps", [1, 7, 30])
def test_lsmr_equals_scipy(steps):
    random = np.random.default_rng(0)
    matrix, target = np.eye(200) + random.normal(size=(200, 200)) / 18, random.normal(size=200)
    expected = lsmr(matrix, target, damp=0.1, maxiter=steps, atol=0, btol=0, conlim=0)[0]
    found = solvers.lsmr(
        *(torch.tensor(each) for each in (matrix, target[None], np.array([[0.01]]))), steps
    )
    assert_allclose(found[0], expected, atol=1e-9)


def test_the_lsmr_basis_equals_scipy_and_the_gram_matrix_is_made_once(frame, model, monkeypatch):
    """After four steps, which are far from the exact solution and not yet ruled by rounding."""
    exact = frame.basis(IDS, TOKENS, layers=[0])
    monkeypatch.setattr(vocabulary, "_gram", None)
    monkeypatch.setattr(solvers.lsmr, "__defaults__", (4,))
    found = frame.basis(IDS, TOKENS, layers=[0], solver="lsmr")
    rows, matrix = unembedding(model), jacobian(frame, model, 0, 1)
    for token, vector, other in zip(TOKENS, found.vectors[0], exact.vectors[0], strict=True):
        target = np.linalg.solve(rows.T @ rows, rows[token])
        damping = 1e-3 * np.square(matrix.T @ target).sum() / np.square(target).sum()
        delta = lsmr(matrix, target, damp=damping**0.5, maxiter=4, atol=0, btol=0, conlim=0)[0]
        delta /= (rows[token] - rows.mean(0)) @ matrix @ delta
        assert np.linalg.norm(vector - delta) < 1e-3 * np.linalg.norm(delta)
        assert np.linalg.norm(other - delta) > 0.1 * np.linalg.norm(delta)
    assert found.solver == "lsmr"


def test_a_wrong_jacobian_of_the_experts_is_refused(monkeypatch):
    usual, frame = copies.Copier._expert_jacobian, calibrated("mixtral")[0]
    monkeypatch.setattr(copies.Copier, "_expert_jacobian", lambda *given: usual(*given).T)
    with sandboxed(), pytest.raises(lfr.LexFrameError, match="derivative of its experts"):
        frame.readout(IDS, TOKENS, layers=[1])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_inference_mode_gives_the_same_vectors(family):
    usual = calibrated(family)[0]
    with torch.inference_mode():
        frame = lfr.LexFrame(tiny_model(family), tokenizer=tiny_tokenizer(), progress=False)
        frame.calibrate(random_sequences(), cache=False)
        readout, steered = frame.readout(IDS, TOKENS), frame.steer(IDS, layer=1)
    assert_allclose(readout.vectors, usual.readout(IDS, TOKENS).vectors, atol=2e-3)
    assert_allclose(steered.edit.vector, usual.steer(IDS, layer=1).edit.vector, atol=2e-3)


@pytest.mark.parametrize("mode", ["add", "replace"])
def test_vectors_are_read_through_the_transport(frame, model, mode):
    vectors = torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(0))
    states = reference.run(model, IDS)[0][:, 0]
    found = frame.read_vectors(vectors, layer=1, prompt=IDS, mode=mode, scale=0.3)

    def read(change):
        moved = shifted(-1, change)(states[1][None])[0]
        return reference.coefficients(
            model, reference.transport(model, states, 1, 1, frame.calibration, moved)[-1]
        )

    for index in (0, 299):
        x, vector = states[1, -1], vectors[index]
        change = read(
            0.3 * x.norm() * vector / vector.norm() if mode == "add" else vector - x
        ) - read(0)
        assert_array_equal(found.promoted.ids[index], change.topk(5).indices)
        assert_allclose(
            found.suppressed.change[index], change.topk(5, largest=False).values, atol=1e-4
        )


def test_vectors_at_position_0_warn(frame):
    with pytest.warns(lfr.LexFrameWarning, match="order has no effect"):
        frame.read_vectors(np.ones(WIDTH), layer=1, prompt=IDS, position=0)


@pytest.mark.parametrize("direction", ["basis", "readout"])
def test_steering_is_judged_in_the_complete_model(each_family, direction):
    frame, model = each_family
    states, before = reference.run(model, IDS)
    top, runner_up = before[0, -1].topk(2).indices.tolist()
    found = frame.steer(IDS, layer=2, direction=direction)
    move = torch.tensor(found.edit.vector)

    def logits(share):
        return reference.run(model, IDS, [reference.on_state(model, 2, shifted(-1, share * move))])[
            1
        ][0, -1]

    index = found.steps.tolist().index(found.step)
    assert found.flipped and logits(1).argmax() == runner_up
    assert index == 0 or logits(found.steps[index - 1] / found.step).argmax() != runner_up
    assert move.norm() / states[2, 0, -1].norm() == pytest.approx(found.step, rel=1e-4)
    others = [i for i in range(before.shape[-1]) if i not in (top, runner_up)]
    old, new = before[0, -1, others].softmax(-1), logits(1)[others].softmax(-1)
    assert found.side == pytest.approx(float((old * (old / new).log()).sum()), abs=1e-5)
    assert frame.generate(IDS, edits=[found.edit], max_new_tokens=1).ids[0] == runner_up


def test_a_steer_that_does_not_flip_is_no_failure(frame):
    unlikely = frame.read(IDS, top_k=300).output_ids[0, -1]
    found = frame.steer(IDS, toward=unlikely, layer=0, method="logit", direction="readout")
    assert not found.flipped and np.isnan(found.step) and np.isnan(found.side)
    assert "did not flip" in found._repr_html_()
