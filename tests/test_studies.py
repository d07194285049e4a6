"""Each statistic on a case whose answer is known, and each study on a tiny model."""

import json

import numpy as np
import pytest
import reference
import scipy
import torch
from numpy.testing import assert_allclose
from scipy import sparse, stats
from test_edits import shifted
from tiny_models import DEPTH, random_sequences, save_tiny

import lexframe_remote as lfr
from lexframe_remote.results.bootstrap import bootstrap
from lexframe_remote.studies import statistics
from lexframe_remote.studies.substitution_study import neighbour_graph

TEXT = random_sequences(12, 24, seed=1)
SMALL = {"sequences": 4, "resamples": 300, "progress": False}
RANDOM = np.random.default_rng


def means(study, method):
    return {name: value["mean"] for name, value in study.methods[method].items()}


def test_calibration_error_by_a_worked_example():
    """Bin (0.87, 0.93]: confidence 0.9, half right. Bin (0.27, 0.33]: 0.3, all right."""
    gaps = statistics.calibration_gaps(np.array([0.9, 0.9, 0.3]), np.array([1, 0, 1]))
    assert statistics.calibration_error(gaps, 3) == pytest.approx(2 / 3 * 0.4 + 1 / 3 * 0.7)


def test_correlations_equal_scipys():
    one, other = RANDOM(0).integers(6, size=(2, 40)).astype(float)
    assert statistics.spearman(one, other) == pytest.approx(stats.spearmanr(one, other).statistic)
    assert statistics.pearson(one, other) == pytest.approx(stats.pearsonr(one, other).statistic)


def test_settled_and_skipped_by_a_worked_example():
    agrees = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]])
    confidence, layers = (
        np.array([[0.9, 0.5, 0.1], [0.2, 0.6, 0.2], [0.9, 0.9, 0.3]]),
        np.array([1, 2, 3]),
    )
    assert_allclose(statistics.settled_share(agrees), [1 / 3, 2 / 3, 0])
    assert statistics.exit_threshold(confidence, agrees, layers, 4) == 0.6
    assert_allclose(
        statistics.early_exits(confidence, agrees, layers, 4, 0.6), [[0.75, 0.5, 0], [1, 1, 1]]
    )


def test_the_interval_is_scipys():
    values = RANDOM(0).normal(size=50)
    found = bootstrap(lambda drawn: values[drawn].mean(), 50, 4000, 0)
    expected = stats.bootstrap(
        (values,), np.mean, method="percentile", rng=RANDOM(1)
    ).confidence_interval
    assert_allclose([found["low"], found["high"]], expected, atol=0.02)


def test_the_best_fixed_direction_meets_the_coherence_bound():
    readouts = statistics.unit(RANDOM(0).normal(size=(7, 5)) + 1)
    kappa = statistics.coherence(readouts @ readouts.T, np.arange(7))
    assert statistics.coherence_bound(kappa, 7) == pytest.approx(
        statistics.cosine(readouts, readouts.mean(0)).mean()
    )
    assert statistics.coherence(readouts @ readouts.T, np.array([0, 0, 1])) == pytest.approx(
        readouts[0] @ readouts[1]
    )


def test_exponential_fits_recover_their_rate():
    steps = np.arange(1.0, 20)
    assert_allclose(
        statistics.fit_exponential(steps, 70 * (1 - 0.85**steps), True), [70, 0.15, 1], rtol=1e-4
    )
    assert_allclose(
        statistics.fit_exponential(steps, 40 * 0.8**steps, False), [40, 0.2, 1], rtol=1e-4
    )


def test_geodesics_follow_a_half_circle_and_principal_directions_span_its_plane():
    angles = np.linspace(0, np.pi, 200)
    points = np.stack([np.cos(angles), np.sin(angles), np.full(200, 9)], axis=1)
    assert sparse.csgraph.dijkstra(neighbour_graph(points, 4), False, 0)[-1] == pytest.approx(
        np.pi, rel=1e-3
    )
    plane = statistics.principal_directions(points, 2)
    assert statistics.share_in(plane, np.array([3.0, 0, 4])) == pytest.approx(9 / 25)


def test_readings(frame, model):
    found = lfr.studies.readings(frame, TEXT, methods=["native", "order1"], controls=True, **SMALL)
    native = {
        "kl": 0,
        "top1": 1,
        "settled": 1,
        "skipped": 1 - 1 / DEPTH,
        "ece": found.details["model_ece"]["mean"],
    }
    assert means(found, "native") == pytest.approx(native, abs=1e-5)
    kl = np.array([each.kl for each in frame.read_many(TEXT[:4], layers="1:4", positions="all")])
    own = found.methods["order1"]["kl"]
    assert_allclose(own["by_layer"]["mean"], kl.mean((0, 2)), atol=1e-6)
    assert own["low"] < own["mean"] == pytest.approx(kl.mean()) and own["mean"] < own["high"]
    assert found.details["kl_by_position"]["order1"][1]["mean"] == pytest.approx(
        kl[..., 16:].mean()
    )
    assert own["mean"] < means(found, "order1:mean")["kl"] != means(found, "order1:zero")["kl"]


def test_controls_replace_attention_by_its_mean_or_zero(frame, model):
    a = reference.seen(model, random_sequences(), reference.attention(model, 2))[1]
    assert_allclose(frame.calibration.control("mean").maps[2]["bias"], a.mean((0, 1)), atol=1e-5)
    assert not frame.calibration.control("zero").maps[2]["bias"].any()


def test_several_calibrations_serve_the_study_alone(frame):
    before, texts = frame.calibration, [random_sequences(8, seed=2)]
    found = lfr.studies.readings(
        frame, TEXT, methods=["order1"], calibration_texts=texts, calibration_splits=2, **SMALL
    )
    assert frame.calibration is before
    for name, part in (("order1", texts[0][:4]), ("order1:text2", texts[0][4:])):
        frame.calibrate(part)
        assert means(found, name) == means(
            lfr.studies.readings(frame, TEXT, methods=["order1"], **SMALL), "order1"
        )


def test_the_probe_recovers_a_linear_map(frame, model):
    """At the last layer a coefficient is linear in the state, but for the norm's scale."""
    rows = model.lm_head.weight
    expected = ((rows - rows.mean(0)) * model.model.norm.weight)[[5, 6]].numpy()
    assert (
        statistics.cosine(lfr.studies.probe(frame, [5, 6], TEXT, layers=[-1])[0], expected).min()
        > 0.99
    )


def sampled_positions(count):
    """One seeded position in each test sequence, past its first eighth."""
    allowed = np.arange(max(1, TEXT.shape[1] // 8), TEXT.shape[1])
    draws = [np.random.default_rng([0, index]) for index in range(count)]
    return [int(random.choice(allowed, 1, replace=False)[0]) for random in draws]


def test_directions(frame):
    found = lfr.studies.directions(frame, TEXT, methods=["logit", "order1"], **SMALL)
    tokens, angles, cosines = found.settings["tokens"], [], []
    for ids, at in zip(TEXT, sampled_positions(SMALL["sequences"]), strict=False):
        ours, native = (
            torch.tensor(
                frame.readout(ids, tokens, layers=found.layers, order=order, position=at).vectors
            )
            for order in (1, "inf")
        )
        cosines.append(torch.cosine_similarity(ours.double(), native.double(), dim=-1).clamp(max=1))
        angles.append(cosines[-1].arccos().rad2deg().mean(1))
    assert means(found, "order1")["cosine"] == pytest.approx(float(torch.stack(cosines).mean()))
    fit = statistics.fit_exponential(
        np.array(found.layers), torch.stack(angles).mean(0).numpy(), False
    )
    assert found.details["fits"]["order1_to_native"]["rate"]["mean"] == pytest.approx(
        fit[1], abs=1e-4
    )
    assert means(found, "probe")["cosine"] < means(found, "native")["bound"] < 1


def test_substitution(frame, model):
    """Against hooks, with every other state of the text as a donor."""
    size = {"sequences": 2, "pairs": 2 * (TEXT.shape[1] - 1) - 1, "layers": [2], "resamples": 300}
    found = lfr.studies.substitution(frame, TEXT, methods=["order1"], **size)
    states, logits = reference.run(model, TEXT[:2])
    distances, effects = [], []
    for index, at in enumerate(sampled_positions(2)):
        host, true = states[2, index, at], logits[index, at].softmax(-1)
        for donor in (each for each in states[2, :, 1:].flatten(0, 1) if not each.equal(host)):
            hook = reference.on_state(model, 2, shifted(at, donor - host))
            swapped = reference.run(model, TEXT[index], [hook])[1][0, at].softmax(-1)
            effects.append(float((true * (true / swapped).log()).sum()))
            distances.append(float((donor - host).norm()))
    expected = scipy.stats.spearmanr(distances, effects).statistic
    assert means(found, "euclidean")["spearman"] == pytest.approx(expected, abs=1e-3)
    assert means(found, "order1")["spearman"] > expected


def test_selectivity_and_steering(frame):
    found = lfr.studies.selectivity(frame, TEXT, **SMALL)
    assert (
        means(found, "native-basis")["selective"]
        > 0.95
        > means(found, "native-readout")["selective"]
    )
    own = means(
        lfr.studies.steering(frame, TEXT, methods=["native"], layers=[2], **SMALL), "native-basis"
    )
    assert own["reach"] == own["clean"] == 1 and 0 < own["side"] < 0.1


def test_attribution(frame, model):
    found = lfr.studies.attribution(frame, TEXT, methods=["logit"], layers=[2], states=1, **SMALL)
    ours, true = [], []
    for ids, at in zip(TEXT, sampled_positions(SMALL["sequences"]), strict=False):
        states, logits = reference.run(model, ids)
        write, top = reference.write(model, ids, 2, "mlp")[at], logits[0, at].argmax()
        removed = reference.run(model, ids, [reference.on_state(model, 2, shifted(at, -write))])[0]
        for effects, layer in ((ours, 2), (true, -1)):
            pair = reference.coefficients(model, torch.stack([states, removed])[:, layer, 0, at])
            effects.append(float(pair[0, top] - pair[1, top]))
    assert means(found, "logit")["mlp"] == pytest.approx(np.corrcoef(ours, true)[0, 1], abs=1e-4)


def test_checkpoints_from_folders(lexframe, tmp_path):
    for seed in (0, 1):
        save_tiny(tmp_path / f"step{seed}", "llama", seed=seed)
    size = "--sequences 2 --length 24 --calibration-sequences 4 --resamples 300 --json"
    found = json.loads(
        lexframe(f"eval checkpoints --revisions step0,step1 --tokens 4 --plot c.png {size}").stdout
    )
    for name in ("step0", "step1"):
        alone = json.loads(lexframe(f"eval readings --model {name} --methods order1 {size}").stdout)
        assert found["methods"][f"{name}:order1"]["kl"]["mean"] == pytest.approx(
            alone["methods"]["order1"]["kl"]["mean"], abs=1e-6
        )
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_study_resumes(frame, home, monkeypatch):
    options = SMALL | {"methods": ["order1"], "states": 1}
    whole, usual, calls = (
        lfr.studies.attribution(frame, TEXT, **options),
        lfr.LexFrame.attribute,
        [],
    )

    def counted(*arguments, **more):
        calls.append(1)
        if len(calls) == 7:
            raise KeyboardInterrupt
        return usual(*arguments, **more)

    monkeypatch.setattr(lfr.LexFrame, "attribute", counted)
    with pytest.raises(KeyboardInterrupt):
        lfr.studies.attribution(frame, TEXT, **options)
    assert lfr.studies.attribution(frame, TEXT, **options).to_json() == whole.to_json()
    assert len(calls) == 1 + 4 * 3


def test_overlap_with_the_calibration_text_warns(frame):
    stream = random_sequences(1, 600, seed=9)[0]
    frame.calibrate(stream[:400].view(4, 100))
    with pytest.warns(lfr.LexFrameWarning, match="1 of 2 test sequences overlap"):
        lfr.studies.readings(
            frame, [stream[37:117], stream[500:580]], sequences=2, methods=["order0"]
        )
