"""Opening a model, refusing one, and leaving the caller's as it was."""

import copy
import json

import nnsight
import pytest
import torch
import transformers
from tiny_models import FAMILIES, random_ids, random_sequences, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.models import families, hub, loading


def snapshot(model, tokenizer):
    return {
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [(each.requires_grad, each.grad) for each in model.parameters()],
        "modules": [(name, type(each), each.training) for name, each in model.named_modules()],
        "config": copy.deepcopy(vars(model.config)),
        "generation": model.generation_config.to_dict(),
        "padding": (
            tokenizer.padding_side,
            tokenizer.pad_token,
            tokenizer.backend_tokenizer.to_str(),
        ),
    }


@pytest.mark.parametrize("family", ["gpt2", "olmo3"])
def test_the_callers_model_and_tokenizer_are_untouched(family, home):
    model, tokenizer, ids = tiny_model(family), tiny_tokenizer(), random_ids(20)
    output = model(torch.tensor([ids])).logits
    before = snapshot(model.train(), tokenizer)
    frame = lfr.LexFrame(model, tokenizer=tokenizer, progress=False)
    frame.calibrate(random_sequences())
    assert frame.read(ids, order="inf", edits=[lfr.Ablate(1)]).kl[1:].max() < 1e-6, "no dropout"
    frame.basis(ids, [4], layers=1)
    frame.fit_lens("tuned", random_sequences(), steps=2)
    frame.fit_lens("jacobian", random_sequences(1))
    assert snapshot(model, tokenizer) == before
    assert torch.equal(model.eval()(torch.tensor([ids])).logits, output)


def test_every_way_to_give_a_model_agrees(folder):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    frames = [
        lfr.LexFrame(folder),
        lfr.LexFrame(loaded, tokenizer=tiny_tokenizer()),
        lfr.LexFrame(loaded, tokenizer=tiny_tokenizer()),
        lfr.LexFrame(
            nnsight.TransformersModel(folder, task="text-generation", tokenizer=tiny_tokenizer())
        ),
    ]
    found = [
        frame.read("abc", order="inf", edits=[lfr.Ablate(2)]).probs.tolist() for frame in frames
    ]
    assert all(item == found[0] for item in found)
    assert len({frame.fingerprint for frame in frames}) == 1


@pytest.mark.parametrize(
    "kind, cause", [("vit", "no causal language model"), ("novel", "load it yourself")]
)
def test_what_is_no_language_model_is_refused(tmp_path, kind, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(lfr.InputError, match=cause):
        lfr.LexFrame(tmp_path)


@pytest.mark.parametrize("path", ["model.layers.2.self_attn", "model.layers.1", "model"])
def test_a_model_that_differs_from_its_family_is_refused(path):
    def halve(_, args, output):
        if path == "model":
            output.last_hidden_state = output.last_hidden_state / 2
            return output
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    model = tiny_model("llama")
    model.get_submodule(path).register_forward_hook(halve)
    with pytest.raises(lfr.LexFrameError, match="does not match"):
        lfr.LexFrame(model, tokenizer=tiny_tokenizer()).read("abc", method="logit")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_estimate_is_close(family):
    model = tiny_model(family)
    estimate = families.count_parameters(
        families.opened_settings(model.config), model.config.tie_word_embeddings
    )
    assert 0.85 < estimate / model.num_parameters() <= 1


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """The configuration of OLMo 3 7B under its alias, without weights."""
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 100278}
    transformers.Olmo3Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(hub, "_download_small_files", lambda *_: tmp_path)
    monkeypatch.setattr(hub.huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)


def test_a_model_that_cannot_fit_is_refused_before_its_download(large_model, lexframe, monkeypatch):
    monkeypatch.setattr(loading, "memory_of", lambda _: 16 * 10**9)
    refusal = lexframe("read --model olmo3 hello", status=1).stderr
    assert all(
        each in refusal for each in ("download of 14.6 GB", "needs 18.7 GB", "--remote", "--force")
    )
    forced = lexframe("read --model olmo3 hello --force", status=2).stderr
    assert forced.index("download of 14.6 GB") < forced.index("--remote") < forced.index("Error")


def test_bad_input_is_refused_before_any_download(large_model, lexframe):
    assert "download" not in lexframe("read --model olmo3 --force hi --layers 99", status=2).stderr


def test_missing_weights_are_never_made_up(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 5}))
    with pytest.raises(lfr.InputError, match="lacks weights"):
        lfr.LexFrame(tmp_path).read("a", method="logit")


@pytest.mark.parametrize(
    "options, cause",
    [({}, "tokenizer="), ({"dtype": "bfloat16"}, "keeps its own"), ({"remote": True}, "name")],
)
def test_options_that_do_not_suit_a_loaded_model(options, cause):
    with pytest.raises(lfr.InputError, match=cause):
        lfr.LexFrame(tiny_model("llama"), **options)


def test_a_gated_model_names_the_fix(monkeypatch):
    def refuse(*_):
        raise hub.hub_errors.GatedRepoError.__new__(hub.hub_errors.GatedRepoError)

    monkeypatch.setattr(hub, "_download_small_files", refuse)
    with pytest.raises(lfr.InputError, match=r"gated.*hf auth login"):
        lfr.LexFrame("someone/gated")
