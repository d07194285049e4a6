"""Every operation on pretend GPUs and on any real one, against the CPU; and what only they show."""

import functools
import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from any_model import tiny_any
from conftest import calibrated, in_half
from numpy.testing import assert_allclose
from pretend_gpus import PretendGpus, place
from pretend_sandbox import sandboxed
from tiny_models import WIDTH, random_ids, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.engine import maps
from lexframe_remote.models import loading

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is here")
IDS, SOURCE = random_ids(9), random_ids(9, seed=1)
ALIKE = [random_ids(40, seed=2) + random_ids(2 + seed, seed) for seed in range(3)]
CONTRAST = lfr.Contrast(lfr.AnyOf([5, 6]), 7)
EDITS = [
    lfr.Ablate(2, "attention", head=1),
    lfr.Ablate(1, "mlp", mean=[SOURCE, IDS], propagate=True),
    lfr.Ablate(4, "attention", sources=[0, 1], position="all"),
    lfr.Patch(3, SOURCE, part="layer"),
    lfr.Add(1, np.ones(WIDTH)),
    lfr.Remove(2, np.eye(WIDTH)[:2]),
    lfr.Swap(3, *np.eye(WIDTH)[4:6]),
]
INNER_EDITS = [
    lfr.Keep(["0.1", "2.2"], mean=[SOURCE, IDS]),
    lfr.Mask([2, 4], [1, 7], head=2),
    lfr.Noise(1, 0.2),
    lfr.Patch(3, SOURCE, part="mlp", neuron=[1, 2]),
]
PAIR = lfr.Prompt(IDS, source=SOURCE, target=CONTRAST)
EDGES = [lfr.Patch("0.1->2.3.k", SOURCE, position="all"), lfr.Ablate("1.0->3.mlp")]
KEPT = ["embedding->1.2.v", "embedding->0.mlp", "1.2->output", "0.mlp->3.mlp", "3.mlp->output"]


@functools.cache
def tuned():
    """On the CPU, wherever the frame is that it is compared with."""
    return lfr.LexFrame(tiny_model("olmo3", seed=1), tokenizer=tiny_tokenizer(), progress=False)


METHODS = "logit,order0,order1,order2,native,quick,carrier,broadcast"
OPERATIONS = {
    "compare": lambda f: [
        each.tracked_coefficient
        for each in f.compare(IDS, methods=METHODS, positions="all", track=[CONTRAST]).values()
    ],
    "edits": lambda f: f.read(IDS, edits=EDITS, track=[5], words_only=True).kl,
    "batches": lambda f: [each.kl for each in f.read_many([*ALIKE, IDS], edits=EDITS[:1])],
    "score": lambda f: f.score(IDS, lfr.Contrast([5, 6], [7])).log_probability,
    "states": lambda f: f.states([IDS, SOURCE[:4]], edits=EDITS[:2]),
    "activations": lambda f: np.concatenate(
        [
            f.logits([IDS, SOURCE[:4]], edits=[lfr.Patch("1.2", model=f, source=SOURCE[:4])]),
            *f.activations([IDS, SOURCE], "0.1,1.mlp", position="1:", pool="mean").values(),
            f.activations([IDS], "3.neurons", edits=lfr.Patch(1, values=np.ones(WIDTH)))[
                "3.neurons"
            ],
            f.examples([IDS, SOURCE], np.eye(WIDTH)[:2], layer=2, skip=1).values,
        ],
        axis=None,
    ),
    "diff": lambda f: [
        each.patched_kl + each.kl
        for each in f.diff_many(tuned(), [IDS, SOURCE[:4]], positions="-2:", method="logit")
    ],
    "attribute": lambda f: [
        f.attribute(IDS, target=CONTRAST, heads=True, source=SOURCE, **how).head_effects
        for how in ({}, {"method": "direct"}, {"linear": True})
    ],
    "patch": lambda f: [
        f.patch(IDS, source=SOURCE, part=part, heads=True).head_effects
        for part in ("state", "attention", "layer")
    ],
    "sweep": lambda f: f.sweep(IDS, dict(enumerate(EDITS + INNER_EDITS)), target=CONTRAST).values,
    "late sweep": lambda f: (
        f.sweep(
            IDS, dict(enumerate([*EDITS[:2], *EDITS[3:], *INNER_EDITS[1:]])), target=CONTRAST
        ).values
    ),
    "paths": lambda f: [
        f.paths(IDS, source=SOURCE, to=to, through_mlps=through, edits=INNER_EDITS).head_effects
        for to in ("2.2.k,3.mlp", "output")
        for through in (False, True)
    ],
    "edges": lambda f: [
        f.sweep(PAIR, {1: EDGES, 2: EDGES + EDITS[3:], 3: lfr.Keep(KEPT)}, metric="kl").values,
        f.generate(IDS, edits=EDGES, max_new_tokens=3).ids,
    ],
    "circuit": lambda f: [
        f.circuit([PAIR], method=method, edits=EDITS[3:]).scores
        for method in ("gradient", "integrated")
    ],
    "learned": lambda f: f.circuit([PAIR], method="learned", steps=2).learned[:3],
    "faithfulness": lambda f: f.faithfulness([PAIR], KEPT).values,
    "attention": lambda f: f.attention(IDS, edits=INNER_EDITS).weights,
    "neurons": lambda f: [
        *(f.attribute(IDS, method=each, neurons=5).neuron_effects for each in ("direct", "order1")),
        f.read_vectors([f"{block % 4}.mlp.3" for block in range(5)]).kl,
    ],
    "an edited model": lambda f: [
        f.attribute(IDS, order="inf", heads=True, edits=INNER_EDITS + EDITS[:1]).head_effects,
        f.attribute(IDS, method="direct", heads=True, edits=EDITS[3:]).head_effects,
        f.patch(
            IDS, source=SOURCE, layers="1:", positions="5:", window=2, edits=INNER_EDITS
        ).effects,
    ],
    "samples": lambda f: [
        each.ids
        for each in f.generate_many(
            [IDS, IDS[:4]], max_new_tokens=2, temperature=1, top_p=0.9, seed=0
        )
    ],
    "ledger": lambda f: f.ledger(IDS, heads=True).head_sources,
    "readout": lambda f: [f.readout(IDS, [5], method=each).vectors for each in ("order1", "logit")],
    "basis": lambda f: f.basis(IDS, [5], layers=[3]).vectors / 100,
    "steer": lambda f: f.steer(IDS, layer=2, direction="readout").margins,
    "fisher": lambda f: f.steer(IDS, layer=2, direction="fisher", toward=5).margins,
    "changes": lambda f: f.steer(IDS, layer=2, direction="fisher", changes={5: 0.2}).changes,
    "vectors": lambda f: [
        f.read_vectors(lfr.Vectors(np.eye(WIDTH)[:2], 2, part, ("a", "b")), words_only=True).kl
        for part in ("state", "attention")
    ],
    "generate": lambda f: [
        f.generate(IDS, edits=edits, max_new_tokens=3, temperature=1, seed=0).ids
        for edits in (EDITS, EDITS[3:])
    ],
    "calibrate": lambda f: (
        f.with_calibration().calibrate(random_sequences(), rank=4, cache=False).maps[3]["a_mean"]
    ),
    "lenses": lambda f: [
        f.with_calibration().fit_lens(kind, random_sequences(2), **options).maps[2]["matrix"]
        for kind, options in (("jacobian", {}), ("tuned", {"steps": 1}))
    ],
}


@functools.cache
def on_gpus(route, layout):
    model = place(tiny_model("olmo3"), layout)
    with PretendGpus():
        calibration = calibrated("olmo3", route)[0].calibration
        return lfr.LexFrame(
            model, tokenizer=tiny_tokenizer(), route=route, calibration=calibration, progress=False
        )


@functools.cache
def on_the_cpu(name, route):
    return OPERATIONS[name](calibrated("olmo3", route)[0])


@pytest.mark.parametrize("layout", ["cuda", "spread", "mps"])
@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_gives_the_cpus_numbers(name, route, layout, tmp_path, monkeypatch):
    expected, frame = on_the_cpu(name, route), on_gpus(route, layout)
    monkeypatch.setenv("LEXFRAME_HOME", str(tmp_path))  # away from the lenses that the CPU fitted
    with PretendGpus():
        assert frame.model.device.type == ("mps" if layout == "mps" else "cuda")
        found = OPERATIONS[name](frame)
    assert_allclose(found, expected, atol=2e-3)


@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("name", OPERATIONS)
@needs_a_gpu
def test_an_operation_on_a_real_gpu(name, route, home):
    calibration = calibrated("olmo3", route)[0].calibration
    options = {"tokenizer": tiny_tokenizer(), "route": route, "progress": False}
    frame = lfr.LexFrame(tiny_model("olmo3").cuda(), calibration=calibration, **options)
    assert_allclose(OPERATIONS[name](frame), on_the_cpu(name, route), atol=2e-3)


@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
@pytest.mark.parametrize("gpu", ["pretend", pytest.param("real", marks=needs_a_gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["olmo3", "llama", "gpt2"])
def test_half_precision_on_a_gpu_errs_no_more_than_on_a_cpu(family, dtype, gpu):
    """Fused norms and attention, and products in two halves, against float32 of those weights."""

    def measured(frame):
        late = {k: lfr.Ablate(k, "mlp", propagate=True) for k in (1, 2, 3, 4)}
        return [
            frame.read(IDS, positions="all").kl,
            np.stack([each.kl for each in frame.read_many([*ALIKE, IDS], order=2)]),
            frame.sweep(IDS, late, target=CONTRAST).effects,
            frame.ledger(IDS, target=5, heads=True).head_sources,
            frame.readout(IDS, [5, 6]).vectors,
            frame.basis(IDS, [5], layers=[3]).vectors,
        ]

    half, whole, _ = in_half(family, "auto", dtype)
    options = {"tokenizer": tiny_tokenizer(), "calibration": half.calibration, "progress": False}
    true = measured(whole.with_calibration(half.calibration) if dtype == torch.bfloat16 else whole)
    model = tiny_model(family).to(dtype)
    model = model.cuda() if gpu == "real" else place(model, "cuda")
    with nullcontext() if gpu == "real" else PretendGpus():
        on_a_gpu = measured(lfr.LexFrame(model, **options))
    for found, on_a_cpu, expected in zip(on_a_gpu, measured(half), true, strict=True):
        floor = 4 * torch.finfo(dtype).eps * np.linalg.norm(expected)
        assert np.linalg.norm(found - expected) < 2 * np.linalg.norm(on_a_cpu - expected) + floor


@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
@pytest.mark.parametrize("where", [nullcontext, sandboxed])
@pytest.mark.parametrize("route, layout", [("auto", "spread"), ("general", "cuda")])
def test_half_precision_gives_the_cpus_effects_and_noise(route, layout, where):
    def measured(frame):
        native, paired = {"order": "inf", "heads": True}, {"source": SOURCE, "target": CONTRAST}
        results = [
            frame.sweep(IDS, {0: EDITS[:2], 1: EDITS[2], 2: lambda _: None}, target=CONTRAST),
            frame.attribute(IDS, propagate=True, **native, **paired),
            frame.attribute(IDS, method="direct", heads=True, edits=EDITS[:1]),
            frame.patch(IDS, part="attention", positions=[3, -1], **paired),
            frame.patch(IDS, positions=-1, window=2, **paired),
            *(frame.paths(IDS, to=to, **paired) for to in ("output", "3.mlp")),
        ]
        numbers = [[*each.pooled(each.measures())[:3], each.noise] for each in results]
        numbers.append(frame.read(IDS, order="inf", positions="all").kl[1, -4:])
        if route == "auto":
            steered = frame.steer(IDS, layer=3, order="inf", direction="readout")
            numbers.append([*steered.margins[:3], steered.noise])
        return numbers

    model, options = tiny_model("olmo3").bfloat16(), {"tokenizer": tiny_tokenizer(), "route": route}
    with where():
        expected = measured(lfr.LexFrame(model, **options))
    model = place(tiny_model("olmo3").bfloat16(), layout)
    with PretendGpus(), where():
        assert_allclose(measured(lfr.LexFrame(model, **options)), expected, atol=0.05)


def test_a_mask_too_large_to_hold_over_several_gpus():
    ids, edits = random_ids(60), [lfr.Mask([2, 4], [0, 57], position="all", head=1)]
    model = place(tiny_model("olmo3"), "spread")
    with PretendGpus():
        frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), memory_budget="40kB")
        found = frame.states([ids], edits=edits)
    assert_allclose(found, calibrated("olmo3")[0].states([ids], edits=edits), atol=1e-4)


@pytest.mark.parametrize("gradients", ["cuts", "refuses", "carries"])
@pytest.mark.parametrize("route", ["auto", "general"])
def test_a_sandboxs_derivatives_over_several_gpus(route, gradients):
    frame = on_gpus.__wrapped__(route, "spread")
    for name in ("readout", "ledger"):
        with PretendGpus(), sandboxed(gradients):
            found = OPERATIONS[name](frame)
        assert_allclose(found, on_the_cpu(name, route), atol=0.02)


@pytest.mark.parametrize(
    "layout, name, planted, fault",
    [
        ("cuda", "compare", (maps, "place", lambda *_: None), "same device"),
        ("mps", "basis", (torch.Tensor, "cpu", lambda tensor: tensor.double()), "float64|numpy"),
    ],
)
def test_a_planted_fault_is_caught(layout, name, planted, fault, monkeypatch):
    frame = on_gpus.__wrapped__("auto", layout)
    monkeypatch.setattr(*planted)
    with PretendGpus(), pytest.raises((RuntimeError, TypeError), match=fault):
        OPERATIONS[name](frame)


def test_a_layer_without_a_mixer_writes_its_zero_on_its_own_gpu():
    def patched(model, mode):
        model.set_experts_implementation("eager")  # the others ask the GPU what it is
        with mode:
            frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer())
            return frame.patch(IDS, source=SOURCE, part="layer", positions=-1).effects

    spread = patched(place(tiny_any("nemotron_h"), "spread"), PretendGpus())
    assert_allclose(spread, patched(tiny_any("nemotron_h"), nullcontext()), atol=1e-4)


def test_flash_attention_gets_no_mask_of_four_axes():
    usual = transformers.AttentionInterface()["sdpa"]

    def flash(module, query, key, value, mask, **options):
        seen.append(0 if mask is None else mask.dim())
        return usual(module, query, key, value, None, **options)

    seen, model = [], tiny_model("llama")
    transformers.AttentionInterface.register("pretend_kernel", flash)
    model.set_attn_implementation("pretend_kernel")
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route="general", progress=False)
    assert frame.read(IDS, order="inf", positions="all").kl.max() < 1e-4
    assert max(seen) < 4, "on CUDA, such a mask ruins the process"


def test_products_are_exact_inside_a_call_whatever_the_caller_chose(monkeypatch):
    model, seen = tiny_model("llama"), set()
    model.lm_head.register_forward_hook(lambda *_: seen.add(torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("high")
    try:
        lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route="general").attribute(
            IDS, method="direct"
        )
        assert seen == {"highest"} and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "quantisation, size",
    [
        ({"quant_method": "mxfp4"}, 13.8e9),
        ({"quant_method": "awq", "bits": 4}, None),
        (None, 41.8e9),
    ],
)
def test_a_model_is_sized_from_its_checkpoint(quantisation, size, tmp_path, monkeypatch):
    """The configuration of gpt-oss-20b, which names no dtype."""
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32).to_dict()
    config |= {"quantization_config": quantisation} if quantisation else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tiny_tokenizer().save_pretrained(tmp_path)
    if size:
        index = {"metadata": {"total_size": size}, "weight_map": {"a": "absent.safetensors"}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(loading, "choose_device", lambda _: "cuda")
    monkeypatch.setattr(loading, "memory_of", lambda _: (size or 13.1e9) + 3e9)
    assert lfr.LexFrame(tmp_path).depth == 24
    monkeypatch.setattr(loading, "memory_of", lambda _: size or 13.1e9)
    with pytest.raises(lfr.LexFrameError, match="of memory in bfloat16"):
        lfr.LexFrame(tmp_path)


def test_free_memory_is_by_torchs_own_figures(monkeypatch):
    for name, value in {
        "mem_get_info": (10, 80),
        "memory_reserved": 60,
        "memory_allocated": 15,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 21)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 4)
    assert (loading.memory_of("cuda"), loading.memory_of("mps")) == (55, 17)


def test_the_callers_precision_is_as_it_was_after_a_call(frame):
    for library in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        library.fp32_precision = "none"  # as in a new process, whatever an earlier test has set
    try:
        torch.backends.fp32_precision = "tf32"
        frame.read(IDS, method="logit")
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
    finally:
        torch.backends.fp32_precision = "none"


@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("passes_before", [0, 2, 4])
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
        torch.OutOfMemoryError("CUDA"),
    ],
)
def test_running_out_of_memory_is_called_that(error, passes_before, route):
    model, passes = tiny_model("llama"), []

    def fail(*_):
        passes.append(None)
        if len(passes) > passes_before:
            raise error

    model.model.embed_tokens.register_forward_hook(fail)
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), route=route, memory_budget="40kB")
    with pytest.raises(lfr.LexFrameError, match="ran out of memory, even for the smallest"):
        frame.generate(IDS)
