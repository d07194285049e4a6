"""Sweeps, paths, attention, neurons and the edited model, against plain hooks."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from any_model import tiny_any
from conftest import calibrated
from hooked_edits import down_projection, hooks_for, on_input
from hooked_paths import patched_state
from numpy.testing import assert_allclose
from pretend_sandbox import sandboxed
from tiny_models import DEPTH, HEADS, WIDTH, random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr

IDS, SOURCE, THIRD = (random_ids(8, seed) for seed in range(3))
TARGET = lfr.Contrast(5, 6)
VECTORS = np.random.default_rng(0).normal(size=(3, WIDTH))
NEW_EDITS = {
    "keep": lfr.Keep({"0.1": "all", "1.2": [2, -1], "3.0": -1}, mean=[SOURCE, THIRD]),
    "keep from a source": lfr.Keep(["0.0", "2.3"], source=SOURCE),
    "mask": lfr.Mask([2, 3], [1, 6]),
    "mask of a head": lfr.Mask(1, [0, 5], position="all", head=2),
    "noise": lfr.Noise(0, 0.3, position=[2, 3], seed=4),
    "neurons": lfr.Ablate(2, "mlp", neuron=[3, 17]),
    "neurons' mean": lfr.Ablate(3, "mlp", neuron=[1], mean=[SOURCE, THIRD], position=[-2, -1]),
    "patched neurons": lfr.Patch(1, SOURCE, part="mlp", neuron=[0, 9], position=4),
    "by position": lfr.Add(2, by_position=VECTORS, position=[5, 1, -1]),
}
STUDIED = [
    [NEW_EDITS["mask"], NEW_EDITS["mask of a head"], NEW_EDITS["noise"], NEW_EDITS["neurons"]],
    [NEW_EDITS["keep"], lfr.Remove(3, VECTORS[:2])],
    [lfr.Ablate(3, "attention", head=1), lfr.Ablate(4, "mlp"), lfr.Patch(1, THIRD, position=3)],
]
# Norms after, both and before; grouped keys, windows and caps; fused and parallel layers.
MODELS = [
    "olmo3",
    "gemma2",
    "qwen3",
    "gpt2",
    "gpt_neox",
    "olmo3-general",
    "gptj-general",
    "llama-sandbox",
]


@pytest.fixture(params=MODELS)
def each(request):
    family, _, how = request.param.partition("-")
    with sandboxed() if how == "sandbox" else nullcontext():
        yield calibrated(family, "general") if how == "general" else calibrated(family)


def close(found, expected, atol=1e-3):
    assert_allclose(found, expected, atol=atol, rtol=1e-3)


def difference(model, x):
    logits = reference.uncapped_logits(model, x)
    return logits[..., 5] - logits[..., 6]


def value(model, edits, ids=IDS):
    return difference(model, reference.run(model, ids, hooks_for(model, ids, edits))[0][-1, 0, -1])


def test_a_sweep_equals_hooks(each):
    frame, model = each
    variants = {name: [edit] for name, edit in NEW_EDITS.items()} | dict(enumerate(STUDIED))
    variants |= {
        "none": [],
        "swap": [lfr.Swap(2, *VECTORS[:2])],
        "last": [lfr.Add(DEPTH, VECTORS[0])],
    }
    found = frame.sweep(IDS, variants, target=TARGET)
    plain = reference.run(model, IDS)[1][0, -1].log_softmax(-1)
    close(found.base, plain[5] - plain[6])
    for index, edits in enumerate(variants.values()):
        edited = reference.run(model, IDS, hooks_for(model, IDS, edits))[1][0, -1].log_softmax(-1)
        close(found.values[index], edited[5] - edited[6])
        close(found.probability[index], edited[5].exp())
        close(found.kl[index], (plain.exp() * (plain - edited)).sum())
        close(frame.read(IDS, method="logit", edits=edits).output_probs[0, 0], edited.exp().max())
    assert (
        found.names == tuple(variants) and (np.abs(found.effects) > 1e-4).sum() >= len(variants) - 2
    )


def test_a_sweep_takes_functions_sources_and_each_prompts_own_variants(frame, model):
    def halve(traced):
        traced.model.layers[1].mlp.output[:, -1] *= 0.5

    def variants(prompt):
        position = len(prompt.text) - 2
        return {
            "patch": lfr.Patch(2, position=position),
            "function": halve,
            "unread": lfr.Ablate(2, "attention", sources=0),
        }

    prompts = [lfr.Prompt(IDS, source=SOURCE), lfr.Prompt(IDS[:5], source=THIRD[:5])]
    for prompt, found in zip(prompts, frame.sweep_many(prompts, variants, target=7), strict=True):
        for edit, swept in zip(variants(prompt).values(), found.values, strict=True):
            alone = lfr.Prompt(
                prompt.text,
                source=prompt.source if isinstance(edit, lfr.Patch) else None,
                edits=[edit],
            )
            close(swept, frame.score(alone, [7], method="logit").output_log_probability)


def test_a_sweep_in_many_chunks_gives_the_same(frame):
    small = lfr.LexFrame(frame.model, memory_budget="100kB", progress=False)
    variants = {
        f"{k}.{h}": lfr.Ablate(f"{k}.{h}", position="all")
        for k in range(DEPTH)[::-1]
        for h in range(HEADS)
    }
    close(small.sweep(IDS, variants).values, frame.sweep(IDS, variants).values)


def test_the_share_is_a_ratio_of_means_with_a_paired_interval(frame):
    prompts = [random_ids(8, seed) for seed in range(40)]
    prompts = [
        each.prompt for each in frame.sweep_many(prompts, {0: []}, target=TARGET) if each.base > 0
    ]
    sweeps = frame.sweep_many(prompts, {"all": [], "some": NEW_EDITS["keep"]}, target=TARGET)
    share = lfr.summarise(sweeps)["share"]
    close(share.mean[1], np.mean([s.values[1] for s in sweeps]) / np.mean([s.base for s in sweeps]))
    close([share.low[0], share.high[0]], 1)
    assert share.low[1] < share.mean[1] < share.high[1]
    other = frame.sweep(prompts[0], {"all": [], "some": NEW_EDITS["mask"]}, target=TARGET)
    with pytest.raises(lfr.InputError, match="variants"):
        lfr.summarise([*sweeps, other])


@pytest.mark.parametrize("through_mlps", [False, True])
@pytest.mark.parametrize(
    "to",
    [["3.1.q"], ["1.0.k", "2.1.v", "2.1.q", "2.2.k"], ["2.mlp", "3.2.v"], ["2.mlp"], ["output"]],
)
def test_paths_equal_hooks(each, to, through_mlps):
    frame, model = each
    found = frame.paths(IDS, source=SOURCE, target=TARGET, to=to, through_mlps=through_mlps)
    last = DEPTH if to == ["output"] else int(to[-1][0])
    sees_own_heads = to == ["2.mlp"] and model.config.model_type not in ("gptj", "gpt_neox")
    assert np.isfinite(found.mlp_effects).tolist() == [block < last for block in range(DEPTH)]
    assert np.isfinite(found.head_effects).all(1).sum() == last + sees_own_heads
    for block in range(last + sees_own_heads):
        for head, effect in (
            (block, found.head_effects[block, block]),
            (None, found.mlp_effects[block]),
        ):
            if np.isfinite(effect):
                x = patched_state(model, IDS, SOURCE, (block + 1, head), to, through_mlps)
                close(effect, difference(model, x) - value(model, []))


@pytest.mark.parametrize("through_mlps", [False, True])
def test_paths_in_an_edited_model(each, through_mlps):
    (frame, model), to, edits = each, ["2.1.k", "2.mlp"], STUDIED[0]
    found = frame.paths(
        IDS, source=SOURCE, target=TARGET, to=to, through_mlps=through_mlps, edits=edits
    )
    for sender, effect in (((1, 2), found.head_effects[0, 2]), ((2, None), found.mlp_effects[1])):
        x = patched_state(
            model, IDS, SOURCE, sender, to, through_mlps, hooks_for(model, IDS, edits)
        )
        close(effect, difference(model, x) - value(model, edits))
    silenced = frame.paths(
        IDS, source=SOURCE, to="2.1.k", edits=[lfr.Ablate("2.1", position="all", propagate=True)]
    )
    if model.config.model_type not in (
        "olmo3",
        "gemma2",
    ):  # where a head still sets the norm's scale
        close(silenced.head_effects[:2], 0)


def test_a_fused_projection_on_the_general_route_is_refused_by_name():
    frame = calibrated("gpt2", "general")[0]
    with pytest.raises(lfr.InputError, match=r"2\.1\.q.*no separate projections"):
        frame.paths(IDS, source=SOURCE, to="2.1.q")
    close(
        *(
            f.paths(IDS, source=SOURCE, to="2.mlp").head_effects
            for f in (frame, calibrated("gpt2")[0])
        )
    )


@pytest.mark.parametrize("edits", [[], STUDIED[0]])
def test_attention_equals_transformers(each, edits):
    (frame, model), weights = each, []
    watchers = [
        lambda k=k: reference.attention(model, k).register_forward_hook(
            lambda *given: weights.append(given[2][1][0])
        )
        for k in range(1, DEPTH + 1)
    ]
    reference.run(model, IDS, hooks_for(model, IDS, edits) + watchers)
    found = frame.attention_many([IDS, IDS[:7] + SOURCE], edits=edits)[0]
    close(found.weights, torch.stack(weights), 2e-3)
    assert (found["2.1"] == found.weights[2, 1]).all()
    close(frame.attention(IDS, layers=[3, 1], edits=edits).weights, found.weights[[2, 0]])


def test_a_mixer_without_weights_has_nan_and_no_mask():
    frame = lfr.LexFrame(tiny_any("qwen3_5_text"), tokenizer=tiny_tokenizer(), progress=False)
    weights = frame.attention(IDS).weights
    assert np.isnan(weights[0]).all()
    close(weights[1].sum(-1), 1, 2e-3)
    with pytest.raises(lfr.InputError, match="layer 1 has no attention scores"):
        frame.sweep(IDS, {1: lfr.Mask(1, 2)})
    with pytest.raises(
        lfr.InputError, match=r"1\.0\.q"
    ):  # its queries' projection also makes a gate
        frame.paths(IDS, source=SOURCE, to="1.0.q")


def test_attention_past_the_budget_is_refused(frame):
    with pytest.raises(lfr.InputError, match="fewer layers"):
        lfr.LexFrame(frame.model, memory_budget="1MB").attention(random_ids(150))


def test_a_mask_under_sdpa_equals_one_under_eager():
    model = tiny_model("olmo3")
    model.set_attn_implementation("sdpa")
    frames = lfr.LexFrame(model, tokenizer=tiny_tokenizer()), calibrated("olmo3")[0]
    close(*(f.sweep(IDS, {0: STUDIED[0]}).values for f in frames))
    close(
        *(
            f.generate(IDS, edits=[lfr.Mask("1:", 6, position="generated")], max_new_tokens=4).ids
            for f in frames
        )
    )


@pytest.mark.parametrize("edits", STUDIED)
def test_attribution_and_patching_of_an_edited_model(each, edits):
    (frame, model), hooks = each, hooks_for(each[1], IDS, edits)
    found = frame.attribute(IDS, target=TARGET, order="inf", heads=True, edits=edits)
    close(found.base, value(model, edits))
    write = reference.write(model, IDS, 2, "attention", 3, hooks)[-1]
    close(found.head_effects[1, 3], found.base - value(model, [*edits, lfr.Add(2, -write)]))
    assert found.correct == (value(model, []) > 0)
    if edits is STUDIED[2]:
        close([found.head_effects[2, 1], found.effects[3, 2]], 0)
    direct = frame.attribute(IDS, target=TARGET, method="direct", edits=edits)
    close(
        direct.embedding + direct.effects[:, 0].sum() + direct.bias + (direct.added or 0),
        direct.base,
    )
    for part, head in (("state", None), ("mlp", None), ("attention", 2)):
        where = {"part": part, "layers": 2, "positions": [4, -1], "heads": head is not None}
        patched = frame.patch(IDS, source=SOURCE, target=TARGET, edits=edits, **where)
        effects = patched.effects[0] if head is None else patched.head_effects[0, :, head]
        for position, effect in zip((4, -1), effects, strict=True):
            one = lfr.Patch(2, SOURCE, part=part, head=head, position=position)
            close(effect, value(model, [*edits, one]) - patched.base)


@pytest.mark.parametrize("edits", STUDIED)
@pytest.mark.parametrize("family", ["olmo3", "gpt2"])
def test_orders_gradients_and_ledgers_follow_the_edits(family, edits):
    frame, _ = calibrated(family)
    options = {"target": TARGET, "heads": True, "edits": edits}
    native = frame.attribute(IDS, order="inf", **options)
    close(frame.attribute(IDS, order=DEPTH, **options).head_effects, native.head_effects)
    # Against a source that is nearly the prompt, a difference is its linear form.
    near = lfr.Prompt(IDS, edits=[*edits, lfr.Add(0, 0.003 * VECTORS[2], position="all")])
    small, linear = (
        frame.attribute(IDS, source=near, linear=each, **options).effects for each in (False, True)
    )
    close(linear, small, 0.05 * np.abs(small).max())
    book = frame.ledger(IDS, **options)
    close(book.base, frame.sweep(IDS, {0: edits}, target=TARGET).values[0])
    assert book.unsplit.tolist() == [edits is STUDIED[2] and layer == 3 for layer in book.layers]
    assert np.nanmax(book.error) < 0.05 * max(1, np.abs(book.steps).max())
    if edits is STUDIED[0]:
        close(book.sources[1:3, [1, 6]], 0)


def test_the_general_route_carries_edits_as_the_opened_one_does():
    frames = calibrated("olmo3", "general")[0], calibrated("olmo3")[0]
    close(*(f.attribute(IDS, edits=STUDIED[0]).effects for f in frames))
    close(*(f.ledger(IDS, edits=STUDIED[0]).sources for f in frames))
    close(*(f.ledger(IDS, edits=[NEW_EDITS["noise"]]).steps for f in frames))


@pytest.mark.parametrize(
    "part, windows", [("mlp", {1: [1, 2], 3: [2, 3, 4]}), ("state", {2: [1, 2, 3], 4: [3, 4]})]
)
def test_a_window_under_noise_is_a_causal_trace(each, part, windows):
    (frame, model), noise = each, NEW_EDITS["noise"]
    found = frame.patch(IDS, source=IDS, target=TARGET, part=part, window=3, edits=[noise])
    close(found.source, value(model, []))
    for layer, window in windows.items():
        patches = [lfr.Patch(k, IDS, part=part, position=3) for k in window]
        close(found.effects[layer, 3], value(model, [noise, *patches]) - value(model, [noise]))


def neuron_writes(model, ids, layer):
    """[neuron, d] at the last token."""
    down, norm = down_projection(model, layer), reference.writer(model, layer, "mlp")
    values, whole = (each[0, -1] for each in reference.seen(model, ids, down))
    shares = down(torch.diag(values)) - down(0 * values)
    if not hasattr(norm, "weight"):
        return shares
    gain = norm.weight + model.config.model_type.startswith("gemma")
    return gain * shares * (whole.square().mean() + model.config.rms_norm_eps) ** -0.5


@pytest.mark.parametrize("source", [None, SOURCE])
def test_neurons(each, source):
    frame, model = each
    writes = torch.stack([neuron_writes(model, IDS, k) for k in range(1, DEPTH + 1)])
    if source:
        writes -= torch.stack([neuron_writes(model, source, k) for k in range(1, DEPTH + 1)])
    norm, final = reference.final_norm(model), reference.run(model, IDS)[0][-1, 0, -1]
    centred = (lambda x: x - x.mean(-1, keepdim=True)) if hasattr(norm, "bias") else (lambda x: x)
    gain = norm.weight + model.config.model_type.startswith("gemma")
    rows = model.get_output_embeddings().weight
    effects = centred(writes) * gain / centred(final).square().mean().sqrt() @ (rows[5] - rows[6])
    largest = effects.abs().flatten().topk(6).indices.tolist()
    found = frame.attribute(IDS, target=TARGET, method="direct", neurons=6, source=source)
    assert found.neurons == tuple("{}.mlp.{}".format(*divmod(i, writes.shape[1])) for i in largest)
    close(found.neuron_effects, effects.flatten()[largest])
    total = frame.attribute(IDS, target=TARGET, order="inf", neurons=4, heads=True, source=source)
    for name, effect in total.effects_by_neuron().items():
        block, _, neuron = name.split(".")
        close(
            effect,
            total.base - value(model, [lfr.Add(int(block) + 1, -writes[int(block), int(neuron)])]),
        )
    every = frame.attribute(
        IDS, target=TARGET, order="inf", neurons=10_000, linear=True, source=source
    )
    assert set(every.neurons[:4]) == set(total.neurons) and total.head_effects.shape == (
        DEPTH,
        HEADS,
    )


def test_neurons_are_read_as_vectors_and_named_in_edits(frame, model):
    found = frame.read_vectors(["2.mlp.7", "0.mlp.3", "2.mlp.1"], prompt=IDS)
    for row, (layer, neuron) in enumerate([(3, 7), (1, 3), (3, 1)]):
        alone = frame.read_vectors(
            down_projection(model, layer).weight[:, neuron], layer=layer, prompt=IDS
        )
        close(found.promoted.change[row], alone.promoted.change[0])
    hook = on_input(down_projection(model, 3), lambda x: x.index_fill(-1, torch.tensor(7), 0))
    swept = frame.sweep(IDS, {0: lfr.Ablate("2.mlp.7", position="all")}, target=TARGET)
    close(swept.values[0], difference(model, reference.run(model, IDS, [hook])[0][-1, 0, -1]))
    with pytest.raises(lfr.InputError, match="no neurons"):
        calibrated("mixtral")[0].attribute(IDS, neurons=3)


def test_states_pool_a_span(frame):
    pooled = frame.states([IDS, SOURCE[:5]], position=slice(2, None), pool="mean")
    close(pooled[1], frame.states_by_position(SOURCE[:5])[2:].mean(0))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda f: f.paths(IDS, source=SOURCE, to="L2H1"), r'Did you mean "2\.1\.q"'),
        (lambda f: f.paths(IDS, source=SOURCE, to="2.1.value"), r'Did you mean "2\.1\.v"'),
        (lambda f: f.paths(IDS, source=SOURCE, to="mlp2"), r'Did you mean "2\.mlp"'),
        (lambda f: f.paths(IDS, source=SOURCE, to="4.0.q"), "blocks are 0 to 3"),
        (lambda f: f.paths(IDS, source=SOURCE, to="2.4.q"), r'the last is "2\.3\.q"'),
        (lambda f: f.paths(IDS, source=SOURCE, to="output,2.mlp"), "alone"),
        (lambda f: f.paths(IDS, source=SOURCE[:3], to="output"), "do not pair"),
        (lambda f: f.attention(IDS, heads="1.9"), "has 4 heads"),
        (lambda f: lfr.Keep([8.10]), "as text"),
        (lambda f: f.read(IDS, edits=[lfr.Keep(["1.1"])]), "the prompt's source"),
        (lambda f: f.read(IDS, edits=[lfr.Keep(["1.1"], mean=[IDS[:4]])]), "prompts of 8 tokens"),
        (lambda f: f.read(IDS, edits=[lfr.Mask(1, "all")]), "nothing to read"),
        (lambda f: f.read(IDS, edits=[lfr.Add(1, by_position=VECTORS)]), "at 1 positions"),
        (lambda f: f.sweep(IDS, [lfr.Ablate(1)]), "map names"),
        (lambda f: f.sweep(IDS, {"deep": lfr.Ablate(9)}), "variant 'deep'"),
        (lambda f: f.paths(IDS, source=SOURCE, to="output", edits=[print]), "function"),
        (lambda f: f.patch(IDS, source=SOURCE, heads=True, window=2), "no window"),
        (lambda f: lfr.Noise(0, np.nan), "finite"),
    ],
)
def test_bad_input_names_its_cause(frame, call, message):
    with pytest.raises(lfr.InputError, match=message):
        call(frame)


def test_results_are_saved_shown_drawn_and_summarised(frame, tmp_path):
    prompts = [lfr.Prompt(ids, source=SOURCE, target=TARGET) for ids in (IDS, THIRD)]
    for results in (
        frame.sweep_many(prompts, NEW_EDITS),
        frame.sweep_many(prompts, {0.5: lfr.Patch(1), 2: lfr.Keep(["0.0"])}),
        frame.paths_many(prompts, to="3.1.q"),
        frame.attention_many(prompts),
        frame.attention_many(prompts, heads=["1.1"]),
        frame.attribute_many(prompts, neurons=3, edits=[lfr.Keep(["0.0"])]),
    ):
        for result in (results[0], lfr.summarise(results)):
            result.save(tmp_path / "result")
            assert lfr.load(tmp_path / "result").to_json() == result.to_json()
            assert len(result.to_pandas()) and "<table" in result._repr_html_()
            assert result.plot()._repr_png_()


def test_the_commands(lexframe, folder, tmp_path):
    frame, text, aim = lfr.LexFrame(folder), "the city of Rome is", lfr.Contrast(" Paris", " Rome")

    def run(line, field):
        words = [text, "--json", "--model", folder]
        aimed = [] if line.startswith("attention") else ["--target", " Paris", "--against", " Rome"]
        return np.array(json.loads(lexframe(line, *words, *aimed).stdout)[field], float)

    np.save("v.npy", VECTORS[0])
    city = lfr.At("city", token=None)
    for line, variants in {
        "--ablate 1-2:mlp --ablate 2.1 --ablate 0.mlp.3": [
            lfr.Ablate([1, 2], "mlp"),
            lfr.Ablate("2.1"),
            lfr.Ablate("0.mlp.3"),
        ],
        "--ablate 1-2:mlp --window 3": [lfr.Ablate([1, 2], "mlp"), lfr.Ablate([1, 2, 3], "mlp")],
        "--mask city --window 2": [lfr.Mask(each, city) for each in ([1], [1, 2], [2, 3], [3, 4])],
        "--add v.npy --layers 2 --scales 0,-1.5 --at city": [
            lfr.Add(2, s * VECTORS[0], position=lfr.At("city")) for s in (0, -1.5)
        ],
    }.items():
        close(
            run(f"sweep {line}", "values"),
            frame.sweep(text, dict(enumerate(variants)), target=aim).values,
        )
    source = "the city of Mary is"
    expected = frame.paths(text, source=source, target=aim, to=["2.1.q", "3.0.v"])
    close(run(f"paths --source '{source}' --to 2.1.q,3.0.v", "head_effects"), expected.head_effects)
    close(run("attention --heads 1.2", "weights")[0, 2], frame.attention(text)["1.2"])
    trace = frame.patch(
        text, source=text, target=aim, window=2, edits=[lfr.Noise(0, 1, position=city)]
    )
    close(run("patch --noise 1 --noise-at city --window 2", "effects"), trace.effects)
    assert (
        "strongest neurons" in lexframe("attribute abc --neurons 2 --ablate 1.1 -m", folder).stdout
    )
    assert "their own layers" in lexframe("vectors 0.mlp.1,2.mlp.3 -m", folder).stdout
    (tmp_path / "f.csv").write_text(
        "prompt,subject,answer\nthe city of,city,Rome\nthe Mary is,Mary,John\n"
    )
    line = (
        "sweep --input f.csv --target-column answer --mask-column subject --summary --plot s.png -m"
    )
    assert "log-probability" in lexframe(line, folder).stdout and (tmp_path / "s.png").exists()
    assert "Give one kind" in lexframe("sweep abc -m", folder, status=2).stderr
