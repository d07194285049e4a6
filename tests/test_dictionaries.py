"""Where a file's vectors go: in which layer, before or after its MLP, and in which model."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import reference
import torch
from hooked_edits import shift
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file
from tiny_models import WIDTH, random_ids, save_tiny

import lexframe_remote as lfr

VECTORS, IDS = np.random.default_rng(0).normal(size=(5, WIDTH)).astype(np.float32), random_ids(6)


def saved(path, arrays, settings_name=None, **settings):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(arrays, path)
    if settings_name:
        (path.parent / settings_name).write_text(json.dumps(settings))
    return path


def of_saelens(folder, **settings):
    return saved(folder / "sae_weights.safetensors", {"W_dec": VECTORS}, "cfg.json", **settings)


def test_a_dictionary_of_attention_goes_in_before_the_mlp(each_family, tmp_path):
    frame, model = each_family
    vectors = lfr.load_vectors(of_saelens(tmp_path, hook_name="blocks.1.hook_attn_out"))
    found, states = (
        frame.read_vectors(vectors, prompt=IDS, order="inf"),
        reference.run(model, IDS)[0],
    )
    for vector, change in zip(torch.tensor(VECTORS), found.promoted.change, strict=True):
        add = shift(-1, 0.1 * states[2, 0, -1].norm() * vector / vector.norm())
        hook = reference.on_output(
            reference.writer(model, 2, "attention"), lambda _, a, add=add: add(a)
        )
        after, before = (
            reference.coefficients(model, x[-1, 0, -1])
            for x in (reference.run(model, IDS, [hook])[0], states)
        )
        assert_allclose(change, (after - before).topk(5).values, atol=1e-4)


def test_a_dictionary_of_another_model_gets_a_warning(folder, tmp_path, recwarn):
    frame, hook = lfr.LexFrame(folder), "blocks.1.hook_resid_post"
    own = of_saelens(tmp_path / "own", hook_name=hook, model_name=f"me/{Path(folder).name}")
    frame.read_vectors(lfr.load_vectors(own), method="logit")
    assert not recwarn
    other = of_saelens(tmp_path / "other", metadata={"hook_name": hook, "model_name": "gpt2-small"})
    with pytest.warns(lfr.LexFrameWarning, match=f"gpt2-small.*{folder}"):
        frame.read_vectors(lfr.load_vectors(other), method="logit")


@pytest.mark.parametrize(
    "path, arrays, layer, part",
    [
        ("resid_post/layer_2_width_16k_l0_big/params.safetensors", {"w_dec": VECTORS}, 3, "state"),
        ("mlp_out_all/layer_0_width_16k_l0_small/params.safetensors", {"w_dec": VECTORS}, 1, "mlp"),
        (
            "Llama3_1-8B-Base-L1A-8x/checkpoints/final.safetensors",
            {"decoder.weight": VECTORS.T.copy(), "encoder.weight": VECTORS},
            2,
            "attention",
        ),
    ],
)
def test_gemma_scope_2_and_llama_scope(tmp_path, path, arrays, layer, part):
    found = lfr.load_vectors(saved(tmp_path / path, arrays), features=[3, 1])
    assert (found.layer, found.part) == (layer, part)
    assert_array_equal(found.vectors, VECTORS[[3, 1]])
    assert_array_equal(lfr.load_vectors(tmp_path / path).vectors, VECTORS)


def test_named_vectors_go_to_the_layers_of_their_numbers(lexframe, tmp_path):
    folder = save_tiny(tmp_path / "deep", "llama", num_hidden_layers=11)
    saved(tmp_path / "v.safetensors", {"layer_2": 3 * VECTORS[0], "layer_10": 3 * VECTORS[1]})
    edit = lfr.Add([2, 10], 3 * VECTORS[:2], position="generated")
    expected = lfr.LexFrame(folder).generate("ab", edits=[edit]).ids.tolist()
    line = f"generate ab -m {folder} --json --add v.safetensors --layers"
    for layers in ("2,10", "10,2", "b1,b9"):
        assert json.loads(lexframe(line, layers).stdout)["ids"] == expected
    assert "named for layer 3" in lexframe(line, "3,4", status=2).stderr


@pytest.mark.parametrize(
    "address, kind, revision",
    [
        ("hf://models/me/repo/sae", "model", None),
        ("hf://me/repo@refs/pr/3/sae/sae_weights.safetensors", "model", "refs/pr/3"),
        ("hf://datasets/me/repo@v1/sae", "dataset", "v1"),
    ],
)
def test_an_address_on_the_hub(address, kind, revision, tmp_path, monkeypatch, lexframe, folder):
    def download(repository, name, **where):
        assert (repository, where) == ("me/repo", {"repo_type": kind, "revision": revision})
        if not (tmp_path / "hub" / name).is_file():
            raise huggingface_hub.errors.EntryNotFoundError("no such entry")
        return str(tmp_path / "hub" / name)

    of_saelens(tmp_path / "hub" / "sae", hook_name="blocks.1.hook_resid_post")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert lfr.load_vectors(address).layer == 2
    assert (
        json.loads(lexframe("vectors --method logit --json -m", folder, address).stdout)["layer"]
        == 2
    )
