"""What a call asks of a GPU, and the shortcuts that keep it little."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from conftest import calibrated, in_half
from counted_gpu import SummedInFloat32, counted, olmo3_7b
from numpy.testing import assert_allclose
from pretend_gpus import PretendGpus, place, tagged
from tiny_models import FAMILIES, WIDTH, random_ids, tiny_model, tiny_tokenizer
from torch.utils.flop_counter import FlopCounterMode

import lexframe_remote as lfr
from lexframe_remote.engine import maps
from lexframe_remote.engine.edits.layer import EditedLayer
from lexframe_remote.engine.edits.steps import AddVector, SetUnits, SetValue, step_at
from lexframe_remote.engine.products import float32_product
from lexframe_remote.engine.programs import sweeping
from lexframe_remote.engine.routes import attention
from lexframe_remote.engine.rows import whole_rows

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
IDS, OTHER, TARGET = random_ids(16), random_ids(16, seed=1), lfr.Contrast(5, 6)
CUDA = torch.device("cuda", 0)
WINDOWS = {k: lfr.Ablate([k, k + 1], "mlp", propagate=True) for k in range(1, 32)}
CALLS = {
    "read": lambda f: f.read(IDS),
    "all positions": lambda f: f.read(IDS, positions="all"),
    "many": lambda f: f.read_many([random_ids(6, seed) for seed in range(8)]),
    "sweep": lambda f: f.sweep_many([IDS, OTHER], WINDOWS, target=TARGET),
    "ledger": lambda f: f.ledger(IDS),
    "readout": lambda f: f.readout(IDS, [5], layers=[16]),
    "attention": lambda f: f.attention(IDS),
}


@functools.cache
def deep_frame():
    """As deep as OLMo 3 7B, on which launches and waits depend, and after its first use."""
    torch.manual_seed(0)
    model = transformers.Olmo3ForCausalLM(olmo3_7b(head_width=2)).bfloat16().eval()
    options = {"tokenizer": tiny_tokenizer(), "progress": False}
    with SummedInFloat32():
        text = torch.randint(2, 258, (4, 48))
        calibration = lfr.LexFrame(model, **options).calibrate(text, cache=False)
    with counted():
        frame = lfr.LexFrame(place(model, "cuda"), calibration=calibration, **options)
        frame.ledger(IDS[:2])
        frame.readout(IDS[:2], [5], layers=[16])
    return frame


@pytest.mark.parametrize("name", CALLS)
def test_a_call_waits_seldom_and_multiplies_in_half_precision(name):
    frame = deep_frame()
    with counted() as counts:
        CALLS[name](frame)
    assert 0 < counts["waits"] <= 15
    assert counts["float"] < 0.05 * counts["half"]
    assert name in ("ledger", "readout") or counts["launches"] <= 4500


@pytest.mark.parametrize("layout", ["cuda", "spread"])
def test_a_change_of_one_weight_is_seen_on_a_gpu(layout):
    model = place(tiny_model("llama"), layout)
    with PretendGpus():
        frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False)
        fingerprints = [frame.fingerprint, frame.fingerprint]
        # One is summed, one is too small for that, and one lies past the last whole row of sums.
        head = model.lm_head.weight.data.view(-1)
        for weight, index in ((head, 7), (model.model.norm.weight.data, 3), (head, -1)):
            weight[index] += 1
            fingerprints.append(frame.fingerprint)
    assert len(set(fingerprints)) == 4


@pytest.mark.parametrize("device", [CUDA, torch.device("mps", 0), torch.device("cpu")])
@pytest.mark.parametrize("size", [1e-9, 1, 1e7])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_product_and_its_derivative_equal_float64s(dtype, size, device):
    torch.manual_seed(0)
    weight, x, cotangents = (
        torch.randn(40, 24).to(dtype),
        torch.randn(2, 3, 24),
        torch.randn(5, 2, 3, 40),
    )
    x, cotangents = size * x, size * cotangents
    expected = [x.double() @ weight.double().T, cotangents.double() @ weight.double()]
    weight, x, cotangents = (tagged(each, device) for each in (weight, x, cotangents))
    with PretendGpus():
        value = float32_product(x.requires_grad_(), weight, 7)
    pulled = torch.vmap(lambda each: torch.autograd.grad(value, x, each, retain_graph=True)[0])
    for found, true in zip([value.detach(), pulled(cotangents)], expected, strict=True):
        assert found.dtype == torch.float32
        assert (found - true).norm() < 1e-5 * true.norm()


def test_typical_attention_in_half_precision_bears_huge_coordinates():
    torch.manual_seed(0)
    matrix, mean = torch.randn(32, 32) / 6, 3000 * torch.randn(32).sign()
    y = (mean + 30 * torch.randn(50, 32)).bfloat16()
    affine = {"matrix": matrix, "bias": -matrix @ mean, "y_mean": mean}
    true = (y.double() - mean) @ matrix.double().T
    for dtype in (torch.bfloat16, torch.float16):
        found = maps.apply_map(maps.for_dtype(affine, dtype, y.device), y.to(dtype))
        assert found.dtype == dtype
        assert (found - true).norm() < torch.finfo(dtype).eps * true.norm()


def test_a_calibration_without_its_mean_input_reads_alike():
    frame = in_half("olmo3", "auto", torch.bfloat16)[0]
    older = {
        layer: {name: each for name, each in affine.items() if name != "y_mean"}
        for layer, affine in frame.calibration.maps.items()
    }
    expected = frame.with_calibration(replace(frame.calibration, maps=older)).read(IDS, order=0).kl
    found = frame.read(IDS, order=0).kl
    assert_allclose(found, expected, rtol=0.1, atol=0.01)
    assert (found != expected).any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpus_attention_and_norms_give_the_cpus_readings(family, monkeypatch):
    def read(frame):
        prompts = [IDS, OTHER[:9], OTHER[:3]]
        many = frame.compare_many(prompts, methods="order1,native", positions="all")
        return np.concatenate([each[method].kl for each in many for method in each], axis=1)

    on_a_cpu = calibrated(family)[0]
    monkeypatch.setattr(attention, "MOST_SEQUENCES", 2)
    model = tiny_model(family)
    if hasattr(model.config, "num_local_experts") or hasattr(model.config, "num_experts"):
        model.set_experts_implementation("eager")  # the others ask the GPU what it is
    options = {"tokenizer": tiny_tokenizer(), "calibration": on_a_cpu.calibration}
    with PretendGpus():
        found = read(lfr.LexFrame(place(model, "cuda"), **options))
    assert_allclose(found, read(on_a_cpu), atol=1e-3)


def test_joined_steps_do_what_each_does_in_turn():
    random, rows = np.random.default_rng(0), whole_rows([4] * 5)

    def drawn():
        positions = sorted(random.choice(4, random.choice([1, 1, 3]), replace=False).tolist())
        at = step_at(1, "state", positions) | {"sequence": int(random.integers(5))}
        value = torch.tensor(random.normal(size=(random.choice([1, len(positions)]), 6))).float()
        units = torch.tensor(random.random((1, 3)) < 0.5)
        kinds = [SetValue(at), SetValue(at, value=value), AddVector(at, value), SetUnits(at, units)]
        return kinds[random.integers(4)]

    for _ in range(40):
        steps, values = [drawn() for _ in range(14)], torch.randn(2, rows.count, 6)
        expected = values
        for step in steps:
            expected = EditedLayer([step], rows, [4] * 5).apply("state", expected)
        assert torch.equal(EditedLayer(steps, rows, [4] * 5).apply("state", values), expected)


LATE_EDITS = [
    lfr.Ablate(2, "attention", head=1, position=-3),
    lfr.Ablate(1, "mlp", mean=[OTHER, IDS], propagate=True),
    lfr.Ablate(2, "attention", sources=[0, 1], position="-3:"),
    lfr.Patch(3, OTHER, part="layer", position=-3),
    lfr.Patch(0, OTHER, position=-3),
    lfr.Add([1, 4], np.ones(WIDTH)),
    lfr.Swap(3, *np.eye(WIDTH)[4:6]),
    lfr.Mask([2, 4], [1, 7], head=2),
    lfr.Noise(1, 0.2, position=-3),
    [lfr.Add(1, np.ones(WIDTH), position=-3), lfr.Ablate(3, "attention")],
    [],
]


@pytest.mark.parametrize("budget", ["2GB", "60kB"])
@pytest.mark.parametrize("family", FAMILIES)
def test_variants_from_their_first_position_equal_the_models_own_pass(family, budget, monkeypatch):
    frame = lfr.LexFrame(tiny_model(family), tokenizer=tiny_tokenizer(), memory_budget=budget)

    def swept():
        results = frame.sweep_many([IDS, OTHER], dict(enumerate(LATE_EDITS)), target=TARGET)
        return np.stack([[each.values, each.kl] for each in results])

    monkeypatch.setattr(sweeping, "saves_rows", lambda *_: True)
    by_later_rows = swept()
    monkeypatch.setattr(sweeping, "saves_rows", lambda *_: False)
    assert_allclose(by_later_rows, swept(), atol=2e-4)


def test_a_sweep_at_the_last_position_costs_little_more_in_a_longer_prompt():
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer())
    variants = {scale: lfr.Add(1, scale * np.ones(WIDTH)) for scale in range(200)}
    frame.sweep(IDS, variants)
    costs = []
    for length in (8, 32):
        with FlopCounterMode(display=False) as counter:
            frame.sweep(random_ids(length), variants)
        costs.append(counter.get_total_flops())
    assert costs[0] < costs[1] < 1.5 * costs[0]


def test_a_sweep_runs_a_users_hook_in_every_variant():
    """This one acts only on a state that a variant has made large, so no check can see it."""
    model = tiny_model("llama")
    model.model.layers[1].register_forward_hook(lambda _, __, x: x.clamp(max=50))
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer())
    variants = {k: lfr.Add(1, 500 * np.eye(WIDTH)[k] + 60) for k in range(6)}
    expected = [
        frame.read(IDS, edits=[edit], layers=-1, method="logit", track=[5]).tracked_probability
        for edit in variants.values()
    ]
    assert_allclose(frame.sweep(IDS, variants, target=5).probability, np.ravel(expected), rtol=1e-3)


def test_a_variant_that_changes_nothing_has_no_effect_in_half_precision():
    frame = in_half("olmo3", "auto", torch.bfloat16)[0]
    variants = {f"{k} {s}": lfr.Add(k, s * np.ones(WIDTH)) for k in (0, 2, 3) for s in (0, 1)}
    result = frame.sweep(IDS, variants, target=TARGET)
    assert np.abs(result.effects[::2]).max() < 1e-5 < np.abs(result.effects[1::2]).min()
    assert result.noise > 0


def test_a_mask_that_leaves_a_window_nothing_is_refused_in_a_sweep():
    frame = calibrated("olmo3")[0]
    window = frame.model.config.sliding_window
    masks = {k: lfr.Mask(k, list(range(16 - window, 16))) for k in (1, 2, 3)}
    with pytest.raises(lfr.LexFrameError, match="position 15 nothing to read"):
        frame.sweep(IDS, masks)
