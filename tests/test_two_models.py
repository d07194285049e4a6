"""Patches from an array or from another model, diffs, and an adapter as a second model."""

import copy
import functools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import plain_hooks
import pytest
import reference
import torch
from conftest import ON_BOTH_ROUTES, calibrated, in_half
from every_call import EDITS, close
from every_call import IDS as EDITED_IDS
from live_hooks import Edited
from plain_hooks import PROMPTS, changed_copy, hooked, kl, setting
from pretend_sandbox import sandboxed
from reference import on_state
from test_any_decoder import calibrated_any
from test_summaries import texts_in
from tiny_models import (
    DEPTH,
    FAMILIES,
    VOCABULARY,
    WIDTH,
    random_sequences,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
)

import lexframe_remote as lfr
from lexframe_remote.backends.base import Backend
from lexframe_remote.operations import diffing

IDS = PROMPTS[0]
VALUES = np.random.default_rng(0).normal(size=(2, 2, WIDTH)).astype("f")


def frame_of(model, tokenizer=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    return lfr.LexFrame(copy.deepcopy(model), tokenizer=tokenizer, progress=False, **options)


def calibrated_frame(model, **options):
    frame = frame_of(model, **options)
    frame.calibrate(random_sequences(), cache=False)
    return frame


@functools.cache
def both(family, route="auto"):
    """Our frame and model, and then the other's."""
    frame, model = calibrated(family, route)
    other = changed_copy(model)
    return frame, model, calibrated_frame(other, route=route), other


@pytest.fixture
def other():
    return both("llama")[2]


@pytest.mark.parametrize("which", [*FAMILIES, *(f"{each}-general" for each in ON_BOTH_ROUTES)])
def test_they_equal_hooks(which):
    plain_hooks.patches_values_and_models(*both(*which.split("-")))
    plain_hooks.diffs(*both(*which.split("-")))


@pytest.mark.parametrize("method", ["logit", "order1"])
def test_a_diff_by_other_methods_in_a_sandbox(method):
    with sandboxed():
        plain_hooks.diffs(*both("olmo3"), method)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2", "granite", "gemma4_text"])
def test_a_tuned_layer_is_located_in_other_structures(kind):
    frame, model = calibrated_any(kind)
    diff = frame.diff(frame_of(changed_copy(model, [2], head=False)), IDS, method="logit")
    close(diff.recovered, [0, 0, 1, 1, 1], 0.01)
    assert (diff.distance[:, 0] > 0).tolist() == [False, False, True, True, True]
    assert set(diff.rising[:2].ravel()) == {""} and "" not in diff.rising[2:]


@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
@pytest.mark.parametrize("name", EDITS)
def test_a_diff_under_an_edit(name):
    frame, model, other_frame, other = both("llama")
    ours, theirs = (Edited(each, EDITED_IDS, [EDITS[name]]) for each in (model, other))
    how = {"layers": [1, 2], "rank_by": "log_probability", "edits": ours.edits}
    diff = frame.diff(other_frame, EDITED_IDS, **how)
    readings = (
        reference.probabilities(
            each.model, torch.stack([each.transport(k, 0, own.calibration)[-1:] for k in (1, 2)])
        )
        for each, own in ((ours, frame), (theirs, other_frame))
    )
    plain_hooks.assert_diff_of(diff, ours.states[1:3, -1:], theirs.states[1:3, -1:], *readings)
    hooks = [*ours.hooks(0), *ours.hooks(1), *ours.hooks(2)]
    hooks += [on_state(model, 2, lambda _: theirs.states[2][None]), *ours.hooks(3), *ours.hooks(4)]
    patched = reference.run(model, EDITED_IDS, hooks)[1][0, -1].log_softmax(-1)
    close(diff.patched_kl[1, 0], kl(theirs.run()[1][0, -1].log_softmax(-1), patched), 1e-4)


def test_a_diff_in_pieces_is_the_whole(frame, other, monkeypatch):
    how = {"positions": "all", "layers": [3, 0, 3], "order": 1}
    whole = frame.diff_many(other, PROMPTS, **how)
    monkeypatch.setattr(diffing, "MOST_NUMBERS_AT_ONCE", 4 * 3 * VOCABULARY)
    for found, expected in zip(
        frame.stream("diff", PROMPTS, other=other, **how), whole, strict=True
    ):
        for name in ("kl", "cosine", "rising_change", "patched_kl", "output_kl"):
            close(getattr(found, name), getattr(expected, name), 1e-5)
        assert (found.rising == expected.rising).all() and (found.kl[0] == found.kl[2]).all()


def test_a_model_does_not_differ_from_itself(frame):
    diff = frame.diff(frame, IDS)
    assert not diff.kl.any() and not diff.distance.any() and (diff.rising_ids == -1).all()
    assert np.isnan(diff.recovered).all() and diff.to_json()["recovered"] == [None] * (DEPTH + 1)


@pytest.mark.parametrize(
    "how, words", [({"rank": 4}, "ranks 32 and 4"), ({"sequences": 4}, "from one text")]
)
def test_unlike_calibrations_get_a_warning(frame, how, words):
    twin = frame.with_calibration()
    twin.calibrate(random_sequences(), cache=False, **how)
    with pytest.warns(lfr.LexFrameWarning, match=words):
        assert frame.diff(twin, IDS).kl[0] > 1e-3


def test_carriers_words_and_lenses(frame, other):
    how = {"method": "broadcast", "top_k": VOCABULARY, "layers": [2]}
    ours, theirs = (reference.whole_distribution(f.read(IDS, **how)) for f in (frame, other))
    diff = frame.diff(other, IDS, **how | {"top_k": 3}, words_only=True, recovered=False)
    close(diff.kl, kl(*(torch.as_tensor(each).log() for each in (theirs, ours))), 1e-4)
    assert all(token.strip().isalnum() for token in diff.rising.ravel())
    assert (
        diff.recovered is None and "carrier text" in diff.caption and "recovered" not in str(diff)
    )

    other = other.with_calibration()
    frame.fit_lens("jacobian", random_sequences(), layers=[1, 2])
    other.fit_lens("jacobian", random_sequences(), layers=[2, 3])
    diff = frame.diff(other, IDS, method="jacobian")
    assert np.isfinite(diff.kl[:, 0]).tolist() == [False, False, True, False, True]
    assert diff.info.lens_fingerprint != diff.other_info.lens_fingerprint


def test_a_summary_of_diffs(frame, other, tmp_path):
    prompts = [lfr.Prompt(ids, columns={"kind": len(ids) > 5}) for ids in PROMPTS]
    diffs = frame.diff_many(other, prompts, positions="1:", top_k=20)
    summary = lfr.summarise(diffs, by="kind")
    whole = np.mean([each.output_kl.mean() for each in diffs])
    left = np.mean([each.patched_kl.mean(1) for each in diffs], axis=0)
    close(summary["recovered"].mean, 1 - left / whole, 1e-5)
    rising = np.concatenate([each.rising[2] for each in diffs])
    token, share = (each[2, 0] for each in vars(summary.frequent["rising"]).values())
    assert (
        share
        == (rising == token).any(1).mean()
        == max((rising == t).any(1).mean() for t in rising.ravel())
    )
    assert summary.to_pandas().query("statistic == 'rising_share'")["token"].notna().all()
    for result in (diffs[0], summary):
        result.save(tmp_path / "result")
        assert lfr.load(tmp_path / "result").to_json() == result.to_json()
        shown = [
            str(result),
            texts_in(result.plot()),
            result.to_pandas().to_csv(),
            result._repr_html_(),
        ]
        for text in shown:
            assert all(each[:6] in text for each in diffs[0].fingerprints)
    with pytest.raises(lfr.InputError, match="differ in kind, model"):
        lfr.summarise([diffs[0], frame.diff(frame, IDS, top_k=20)])


def test_half_precision_says_what_rounding_gives(recwarn):
    half, whole, model = in_half("llama", "auto", torch.bfloat16)
    tuned = changed_copy(model, [2], head=False, size=0.1).bfloat16()
    everywhere = changed_copy(model, size=0.02).bfloat16()
    spread = [(half, everywhere), (whole, copy.deepcopy(everywhere).float())]
    found = lfr.summarise(half.diff_many(calibrated_frame(tuned), PROMPTS))
    true = lfr.summarise(whole.diff_many(calibrated_frame(tuned.float()), PROMPTS))
    close(found["recovered"].mean, [0, 0, 1, 1, 1], 0.02)
    np.testing.assert_allclose(found["kl"].mean, true["kl"].mean, rtol=0.1)
    assert 0 < found["noise"].mean < 0.01 * found["output_kl"].mean and not recwarn.list

    pairs = (f.diff_many(frame_of(m), PROMPTS, method="logit") for f, m in spread)
    errors = [
        abs(a.recovered - b.recovered) / a.recovered_noise for a, b in zip(*pairs, strict=True)
    ]
    assert 0.1 < np.max(errors) < 2 and "Rounding may move" in str(
        half.diff(half, IDS, method="logit")
    )
    recwarn.clear()

    rounding = lfr.summarise(half.diff_many(whole, PROMPTS, positions="all"))
    assert 0.3 < rounding["output_kl"].mean / rounding["noise"].mean < 3
    assert "bfloat16 and the other in float32" in str(recwarn.pop().message)
    recwarn.clear()
    half.diff(half, IDS)
    assert "no more than rounding" in str(recwarn.pop().message)


def renamed(token):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([token], special_tokens=True)
    return tokenizer


def swapped_words():
    spelt = tiny_tokenizer().backend_tokenizer.to_str().replace("ĠRome", "ĠOslo")
    backend = type(tiny_tokenizer().backend_tokenizer).from_str(spelt)
    return type(tiny_tokenizer())(tokenizer_object=backend)


@pytest.mark.parametrize(
    "changes, tokenizer, words",
    [
        ({"num_hidden_layers": 3}, None, "llama in memory has 4 layers, and tuned has 3"),
        ({"hidden_size": 48}, None, "32 coordinates in a state, and tuned has 48"),
        ({"vocab_size": 310}, None, "300 tokens in its vocabulary, and tuned has 310"),
        ({}, swapped_words, "' Rome' in llama in memory, and ' Oslo' in tuned"),
        ({"max_position_embeddings": 8}, None, "tuned takes 8 at most"),
    ],
)
def test_other_shapes_are_refused_by_name(frame, changes, tokenizer, words):
    model = tiny_model("llama", name_or_path="tuned", **changes)
    other = frame_of(model, tokenizer and tokenizer())
    with pytest.raises(lfr.InputError, match=words):
        frame.diff(other, IDS, method="logit")
    with pytest.raises(lfr.InputError, match=words):
        frame.logits([IDS], edits=[lfr.Patch(2, model=other)])


def test_a_reserved_token_and_a_chat_template_of_one_model_alone(frame, model):
    other = frame_of(changed_copy(model), renamed("<think>"))
    assert frame.diff(other, IDS, method="logit").kl.min() > 0
    with pytest.raises(lfr.InputError, match="'<think>' in"):
        frame.diff(other, other.tokenize("a<think>").ids, method="logit")
    plain = tiny_tokenizer()
    plain.chat_template = None
    chat = [{"role": "user", "content": "hi"}]
    diff = frame_of(model, plain).diff(frame, chat, method="logit")
    assert diff.prompt.ids.tolist() == frame.tokenize(chat).ids.tolist()
    with pytest.warns(lfr.LexFrameWarning, match="would make other tokens"):
        frame.diff(frame_of(model, tiny_tokenizer(adds_bos=True)), "hi", method="logit")


def logits_under(model, *hooks):
    return reference.run(model, IDS, hooks)[1][0, -1]


def test_every_form_of_values(frame, model):
    def ours(*edits):
        return frame.logits([IDS], edits=edits)[0]

    def hook(name, positions, values):
        return setting(model, IDS, name, positions, values)

    by_layer = [
        hook(f"{block}.mlp", [5, -1], each) for block, each in zip((2, 0), VALUES, strict=True)
    ]
    found = ours(lfr.Patch([3, 1], part="mlp", values=VALUES, position=[5, -1]))
    close(found, logits_under(model, *by_layer))
    by_layer = [hook("2.mlp", -1, VALUES[0, 0]), hook("0.mlp", -1, VALUES[0, 1])]
    close(ours(lfr.Patch([3, 1], part="mlp", values=VALUES[0])), logits_under(model, *by_layer))
    neurons = [hook("1.mlp.9", -1, 4.0), hook("1.mlp.2", -1, -3.0)]
    close(
        ours(lfr.Patch(2, part="mlp", neuron=[9, 2], values=[4, -3])), logits_under(model, *neurons)
    )
    close(
        ours(lfr.Patch("1.mlp.9", values=4), lfr.Patch("1.mlp.2", values=-3)),
        logits_under(model, *neurons),
    )
    state = hooked(model, IDS, "0.state")[-1] + torch.tensor(VALUES[0, 0])
    found = ours(lfr.Patch(2, part="layer", values=VALUES[0, 0]))
    close(found, logits_under(model, hook("1.state", -1, state)))
    source = IDS[::-1]
    write = frame.activations([source], "0.1", position="all")["0.1"][0]
    edge = {"layer": "0.1->2.3.v", "position": "all"}
    close(ours(lfr.Patch(**edge, values=write)), ours(lfr.Patch(**edge, source=source)))
    close(
        ours(lfr.Patch(**edge, source=source, model=frame)), ours(lfr.Patch(**edge, source=source))
    )
    assert np.abs(ours(lfr.Patch(**edge, values=write)) - ours()).max() > 0.01


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda _: lfr.Patch(1, IDS, values=VALUES[0, 0]), "no source and no model"),
        (lambda _: lfr.Patch(1, values=[np.nan] * WIDTH), "NaN"),
        (lambda _: lfr.Patch(1, values=np.ones(5)), r"shape \[5\]. Give \[32\]"),
        (lambda _: lfr.Patch(1, values=VALUES[0], position="all"), r"\[9, 32\] for each of its 9"),
        (lambda _: lfr.Patch([1, 2], values=VALUES[0], position=[1, 2]), r"\[2, 2, 32\]"),
        (lambda _: lfr.Patch("1.mlp.3", values=VALUES[0, 0]), "Give a number"),
        (lambda _: lfr.Patch(1, part="attention", head=[0, 1], values=VALUES[0, 0]), "one head"),
        (lambda _: lfr.Patch(1, part="mlp", neuron=[1, 1], values=[1, 2]), "neuron twice"),
        (lambda _: [lfr.Patch(1, values=each) for each in VALUES[0]], "both set the state"),
        (lambda other: [lfr.Patch(1, model=other), lfr.Patch(1, IDS)], "both set the state"),
        (lambda _: lfr.Patch(1, model="smollm2"), "Give an lfr.LexFrame"),
        (lambda _: lfr.Ablate("1.state"), "Unknown component"),
        (
            lambda _: lfr.Patch("1.0", model=frame_of(tiny_model("llama", num_attention_heads=2))),
            "4 heads in block 1",
        ),
    ],
)
def test_bad_patches(frame, other, make, words):
    with pytest.raises(lfr.InputError, match=words):
        frame.logits([IDS], edits=make(other))


@pytest.mark.parametrize(
    "call",
    [
        lambda f, e: f.read(IDS, edits=e, through_edits=True).kl,
        lambda f, e: f.reader(edits=e)(IDS).kl,
        lambda f, e: f.attribute(IDS, edits=e, heads=True).head_effects,
        lambda f, e: f.patch(IDS, source=IDS[::-1], edits=e).effects,
        lambda f, e: f.paths(IDS, source=IDS[::-1], to="3.1.q", edits=e).mlp_effects,
        lambda f, e: f.ledger(IDS, edits=e).log_probability,
        lambda f, e: f.attention(IDS, edits=e).weights,
        lambda f, e: f.steer(IDS, layer=3, edits=e).edit.vector,
        lambda f, e: f.score(IDS, [5, 6], edits=e).log_probability,
        lambda f, e: f.generate(IDS, edits=e, max_new_tokens=4).ids,
        lambda f, e: f.read(f.generate(IDS, edits=e, max_new_tokens=2), positions="generated").kl,
        lambda f, e: f.circuit([lfr.Prompt(IDS, source=IDS[::-1], target=5)], edits=e).scores,
        lambda f, e: f.examples([IDS], "3.mlp.3", edits=e).values,
    ],
)
@pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
def test_every_call_takes_them_as_the_patch_of_a_source(frame, other, call):
    """The other model's write is added to an ablated one, which no new code serves."""
    write = other.activations([IDS], "1.mlp", position="all")["1.mlp"][0]
    lent, given = (
        call(frame, [lfr.Patch("1.mlp", position="all", **how)])
        for how in ({"model": other}, {"values": write})
    )
    close(lent, given, 1e-4)
    assert not np.allclose(lent, call(frame, []), atol=1e-4, equal_nan=True)


def test_the_other_model_runs_once_and_as_it_is_now(frame, model, monkeypatch):
    weights = changed_copy(model)
    other = lfr.LexFrame(weights, tokenizer=tiny_tokenizer())
    edits, lend, requests = [lfr.Patch(2, model=other, position="all")], Backend.lend, []
    monkeypatch.setattr(Backend, "lend", lambda *given: requests.append(lend(*given)))
    first = list(frame.stream("read", PROMPTS, edits=edits))
    assert len(requests) == 1
    reader = frame.reader(edits=edits)
    reader(IDS)
    weights.model.layers[0].mlp.down_proj.weight *= 3
    later = reader(IDS)
    close(later.output_probs, frame.read(IDS, edits=edits).output_probs)
    with pytest.raises(lfr.InputError, match="under different edits"):
        lfr.summarise([first[0], later])


def test_the_other_model_has_no_values_for_generated_tokens(frame, other):
    with pytest.warns(lfr.LexFrameWarning, match="ends with the prompt"):
        frame.generate(IDS, edits=[lfr.Patch(2, model=other, position="all")], max_new_tokens=2)
    with pytest.raises(lfr.InputError, match="does not run on generated"):
        frame.generate(IDS, edits=[lfr.Patch(2, model=other, position="generated")])


def with_lora(model, **settings):
    torch.manual_seed(0)
    how = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [2]} | settings
    config = peft.LoraConfig(r=4, init_lora_weights=False, **how)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


@pytest.mark.parametrize("route", ["auto", "general"])
def test_an_adapter_on_and_off_is_two_models_on_one_set_of_weights(route):
    plain, model = calibrated("llama", route)
    adapted = with_lora(model, modules_to_save=["lm_head"] if route == "general" else None)
    adapted.base_model.model.model.layers[2].mlp.requires_grad_(False)
    trained = [each.requires_grad for each in adapted.parameters()]
    tuned = lfr.LexFrame(adapted, tokenizer=tiny_tokenizer(), progress=False, route=route)
    base = tuned.without_adapter()
    tuned.calibrate(random_sequences(), cache=False)
    base.use_calibration(plain.calibration)
    merged = copy.deepcopy(adapted).merge_and_unload().requires_grad_(False)
    assert base.fingerprint == plain.fingerprint != tuned.fingerprint
    assert base.model.model.norm.weight is tuned.model.model.norm.weight
    plain_hooks.patches_values_and_models(base, model, tuned, merged)
    plain_hooks.patches_values_and_models(tuned, merged, base, model)
    diff = base.diff(tuned, IDS, order=1)
    close(diff.kl, plain.diff(calibrated_frame(merged), IDS, order=1).kl)
    close(diff.recovered, [0, 0, 0, 1, 1])
    assert diff.models == (
        "llama in memory without its adapter",
        "llama in memory with its adapter",
    )
    with pytest.raises(lfr.InputError):
        base.logits([IDS], position=99)
    assert [each.requires_grad for each in adapted.parameters()] == trained
    close(adapted(torch.tensor([IDS])).logits[0, -1].detach(), logits_under(merged))


def test_an_adapter_that_cannot_be_switched_off_is_refused(frame, model):
    merged = with_lora(model)
    merged.merge_adapter()
    for each, words in ((merged, "merged"), (with_lora(model, bias="all"), "own weights")):
        with pytest.raises(lfr.InputError, match=words):
            lfr.LexFrame(each, tokenizer=tiny_tokenizer()).without_adapter()
    with pytest.raises(lfr.InputError, match="has no adapter"):
        frame.without_adapter()


def test_the_command(lexframe, folder, olmo, tmp_path):
    tuned = save_tiny(tmp_path / "tuned", "olmo3", seed=1)
    line = f"diff -m {folder} --other {tuned} --method logit"
    shown = lexframe(line, "hello", "--plot", "d.png").stdout.replace("\n", "")
    assert folder in shown and tuned in shown and Path("d.png").exists()
    assert '"rank_by": "probability"' in lexframe(line, "hello", "--json").stdout
    Path("rows.csv").write_text("prompt,kind\nabc,x\nhello,y\nxy,x\n")
    line += " --input rows.csv --positions all --ablate 2:mlp"
    how = {"method": "logit", "positions": "all", "edits": [lfr.Ablate(2, "mlp")]}
    assert '"rank_by": "log_probability"' in lexframe(line, "--json").stdout
    true = lfr.summarise(olmo.diff_many(lfr.LexFrame(tuned), ["abc", "hello", "xy"], **how))
    printed = lexframe(line, "--group-by", "kind", "--json", "--summary-csv", "s.csv").stdout
    summary = json.loads(printed.splitlines()[-1])["summary"]
    close(summary["recovered"]["mean"], true["recovered"].mean)
    assert summary["models"] == [folder, tuned] and set(pd.read_csv("s.csv")["other"]) == {tuned}
    for shard in (0, 1):
        lexframe(line, "--shard", f"{shard}/2", "--save", f"{shard}.result")
    merged = json.loads(
        lexframe("merge 0.result 1.result --summary --json").stdout.splitlines()[-1]
    )
    close(merged["summary"]["kl"]["mean"], true["kl"].mean)
    save_tiny(tmp_path / "tuned", "olmo3", seed=2)
    lexframe(line, "--shard", "1/2", "--save", "1.result")
    assert "other model" in lexframe("merge 0.result 1.result", status=2).stderr
    assert "--other" in lexframe("diff hello -m", folder, status=2).stderr


def test_the_command_with_an_adapter(lexframe, folder, olmo):
    with_lora(tiny_model("olmo3")).save_pretrained("recipes")
    olmo.calibration.save("base.calibration")
    line = f"diff hello -m {folder} --calibration base.calibration --order 0 --json --adapter"
    found = json.loads(lexframe(line, "recipes").stdout)
    close(found["recovered"], [0, 0, 0, 1, 1])
    assert found["models"][1].endswith("with the adapter recipes")
    assert found["calibration"] != found["other_info"]["calibration"]
    with_lora(tiny_model("olmo3", name_or_path="a/cousin")).save_pretrained("foreign")
    assert "adapter is of the model a/cousin" in lexframe(line, "foreign").stderr
    with_lora(tiny_model("olmo3", intermediate_size=40)).save_pretrained("narrow")
    for name in ("narrow", "absent"):
        assert f"Cannot load the adapter {name}" in lexframe(line, name, status=2).stderr
