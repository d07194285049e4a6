"""Dictionaries, laid out as their packages save them."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import calibrated
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_file
from tiny_models import DEPTH, WIDTH

import lexframe_remote as lfr

DECODER = np.random.default_rng(0).integers(-9, 9, (WIDTH, WIDTH)).astype(np.float32)


def saved(path, settings=None, decoder=DECODER):
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {"W_enc": decoder.T.copy(), "W_dec": decoder, "b_dec": decoder[0]}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        save_file({name: torch.tensor(each).bfloat16() for name, each in arrays.items()}, path)
    if settings is not None:
        path.with_name("cfg.json").write_text(json.dumps(settings))
    return path


SAELENS, SCOPE = "a/sae_weights.safetensors", "layer_2/width_16k/average_l0_9/params.npz"


@pytest.mark.parametrize(
    ("name", "settings", "layer", "part"),
    [
        (SAELENS, {"hook_point": "blocks.2.hook_resid_pre"}, 2, "state"),
        (SAELENS, {"hook_name": "blocks.2.hook_resid_post"}, 3, "state"),
        (SAELENS, {"metadata": {"hook_name": "blocks.0.hook_attn_out"}}, 1, "attention"),
        (
            SAELENS,
            {
                "metadata": {
                    "hook_name": "blocks.1.ln2.hook_normalized",
                    "hook_name_out": "blocks.1.hook_mlp_out",
                }
            },
            2,
            "mlp",
        ),
        (SAELENS, {"metadata": {"hook_name": "model.layers.1"}}, 2, "state"),
        (SAELENS, {"d_in": WIDTH}, None, None),
        ("layers.2/sae.safetensors", {"d_in": WIDTH}, 3, "state"),
        ("h.2.mlp/seed1/sae.safetensors", {"transcode": True}, 3, "mlp"),
        ("embed_tokens/sae.safetensors", {}, 0, "state"),
        (f"gemma-scope-2b-pt-res/{SCOPE}", None, 3, "state"),
        (f"models--google--gemma-scope-9b-it-mlp/snapshots/0a/{SCOPE}", None, 3, "mlp"),
    ],
)
def test_a_dictionary_knows_its_layer(tmp_path, name, settings, layer, part):
    path = saved(tmp_path / name, settings)
    assert_array_equal(lfr.load_vectors(path.parent).vectors, DECODER)
    found = lfr.load_vectors(path, features=[7, 2, -1])
    assert_array_equal(found.vectors, DECODER[[7, 2, -1]])
    assert (found.layer, found.part, found.names) == (layer, part, ("7", "2", "31"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (SAELENS, {"hook_name": "blocks.2.attn.hook_z"}),
        (SAELENS, {"hook_name": "blocks.2.mlp.hook_post"}),
        (SAELENS, {"hook_name": "ln_final.hook_normalized"}),
        ("layers.2.mlp.up_proj/sae.safetensors", {}),
        (f"gemma-scope-2b-pt-att/{SCOPE}", None),
    ],
)
def test_another_hook_point_is_refused(tmp_path, name, settings):
    with pytest.raises(lfr.InputError, match="neither the residual stream nor a write"):
        lfr.load_vectors(saved(tmp_path / name, settings))


def test_plain_arrays_in_any_order_of_memory(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(DECODER))
    np.savez_compressed(tmp_path / "b.npz", np.asfortranarray(DECODER).astype(">f2"))
    save_file({f"{i:02}": torch.tensor(row) for i, row in enumerate(DECODER)}, tmp_path / "c")
    for name in ("a.npy", "b.npz", "c"):
        assert_array_equal(lfr.load_vectors(tmp_path / name, features="3:5").vectors, DECODER[3:5])
    assert lfr.load_vectors(tmp_path / "c", features=3).names == ("03",)


def test_only_the_rows_asked_for_are_loaded(tmp_path):
    path = saved(tmp_path / "large.npz", decoder=np.ones((20_000, 1000), np.float32))
    tracemalloc.start()
    lfr.load_vectors(path, features=[0, 19_999])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


def test_no_pickle_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.save(tmp_path / "a.npy", np.array([Touch()]))
    np.savez(tmp_path / "b.npz", W_dec=np.array([[Touch()]]))
    torch.save(Touch(), tmp_path / "c.pt")
    for name in ("a.npy", "b.npz", "c.pt"):
        with pytest.raises(lfr.InputError, match="file of numbers"):
            lfr.load_vectors(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_modules_output_is_no_write_where_a_norm_follows(tmp_path, frame):
    found = lfr.load_vectors(saved(tmp_path / "layers.1.mlp/sae.safetensors"))
    assert frame.read_vectors(found).layer == 2
    with pytest.warns(lfr.LexFrameWarning, match="belong to layer 2"):
        frame.read_vectors(found, layer=1)
    with pytest.raises(lfr.InputError, match="a norm comes between"):
        calibrated("gemma2")[0].read_vectors(found)


def test_the_command_names_features(lexframe, folder, tmp_path):
    saved(tmp_path / "layers.1/sae.safetensors", decoder=DECODER * (np.arange(WIDTH) != 5)[:, None])
    result = lexframe(f"vectors layers.1 --features 4:7 --prompt abc --json -m {folder}")
    found = json.loads(result.stdout)
    expected = lfr.LexFrame(folder).read_vectors(DECODER[[4, 6]], layer=2, prompt="abc")
    assert found["names"] == ["4", "6"] and "first being 5" in result.stderr
    assert_allclose(found["promoted"]["change"], expected.promoted.change, atol=1e-5)
    np.save(tmp_path / "plain.npy", DECODER)
    assert "Give --layer" in lexframe(f"vectors plain.npy -m {folder}", status=2).stderr
    assert "promoted" in lexframe(f"vectors plain.npy --layer 0 -m {folder}").stdout


BY_BLOCK = np.random.default_rng(0).normal(size=(DEPTH, WIDTH)).astype(np.float32)


@pytest.fixture
def added(lexframe, folder):
    def run(path, layers="b2", status=0):
        line = f"sweep ab --scales 1 --json --add {path} --layers {layers} -m {folder}"
        result = lexframe(line, status=status)
        return result.stderr if status else json.loads(result.stdout)["effects"]

    np.save("right.npy", BY_BLOCK[2])
    return run


@pytest.mark.parametrize("key", ["model.layers.{}", "blocks.{}.hook_resid_post", "block_{}"])
def test_keys_that_name_blocks_are_read_so(added, key):
    save_file(
        {key.format(block): torch.tensor(each) for block, each in enumerate(BY_BLOCK)},
        "all.safetensors",
    )
    save_file({key.format(2): torch.tensor(BY_BLOCK[2])}, "one.safetensors")
    assert added("all.safetensors") == added("one.safetensors") == added("right.npy")
    assert "belongs to layer 3 (b2)" in added("one.safetensors", "2", status=2)


def test_keys_that_may_count_blocks_or_layers_are_refused(added):
    save_file(
        {f"layer_{block}": torch.tensor(each) for block, each in enumerate(BY_BLOCK)},
        "v.safetensors",
    )
    assert "name them block_0" in added("v.safetensors", status=2)


def test_vectors_in_json(added):
    vector = BY_BLOCK[2].tolist()
    for content in (
        vector,
        [vector],
        {"vector": vector, "note": "mine"},
        {"b1": [0] * WIDTH, "b2": vector},
    ):
        Path("v.json").write_text(json.dumps(content), encoding="utf-8-sig")
        assert added("v.json") == added("right.npy")
    for text in ("[[1, 2], [3]]", '["1", "2"]', "[1, 2", "[NaN]", "{}"):
        Path("v.json").write_text(text)
        assert "Error" in added("v.json", status=2)
