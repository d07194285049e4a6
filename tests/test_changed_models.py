"""A model that changes under its frame, or that gives numbers which are not finite."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import reference
import torch
import transformers
from numpy.testing import assert_allclose
from tiny_models import WIDTH, random_ids, random_sequences, save_tiny, tiny_model, tiny_tokenizer

import lexframe_remote as lfr

IDS = random_ids(9)


def used_frame(model):
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False)
    frame.calibrate(random_sequences(), cache=False)
    frame.read(IDS)
    return frame


def add_adapter(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "up_proj"], init_lora_weights=False)
    model.add_adapter(config)


def swap_heads(model):
    weight = model.model.layers[1].self_attn.o_proj.weight.data
    weight[:, :16] = weight[:, :16].roll(8, 1)


CHANGES = {
    "adapter": add_adapter,
    "hook": lambda m: m.model.layers[1].mlp.register_forward_hook(lambda *given: 2 * given[-1]),
    "columns": lambda m: m.model.layers[1].self_attn.o_proj.weight.data[:, 8:16].zero_(),
    "swapped heads": swap_heads,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name):
    model = tiny_model("llama")
    frame = used_frame(model)
    before = frame.fingerprint
    CHANGES[name](model)
    assert frame.fingerprint != before
    found = frame.read(IDS, order="inf", top_k=1)
    with torch.no_grad():
        assert_allclose(
            found.probs, float(reference.run(model, IDS)[1][0, -1].softmax(-1).max()), atol=1e-5
        )
    with pytest.raises(lfr.InputError, match="other weights, adapters or hooks"):
        frame.read(IDS)


def test_switching_an_adapter_or_a_hook_switches_the_fingerprint():
    model, strength = tiny_model("llama"), [1.0]
    add_adapter(model)
    frame = used_frame(model)
    seen = [frame.fingerprint]
    model.disable_adapters()
    seen.append(frame.fingerprint)
    assert lfr.LexFrame(model, tokenizer=tiny_tokenizer()).fingerprint == seen[1] != seen[0]
    model.enable_adapters()
    model.model.layers[0].mlp.register_forward_hook(lambda *given: strength[0] * given[-1])
    assert frame.fingerprint == seen[0], "a hook that changes nothing is no change"
    strength[0] = 2.0
    assert frame.fingerprint not in seen


@pytest.mark.parametrize("path", ["mlp", "self_attn.v_proj"])
def test_a_later_hook_on_one_position_is_refused(path):
    def steer(_, __, output):
        output[:, -1] += 1

    model = tiny_model("llama")
    frame = used_frame(model)
    model.model.layers[1].get_submodule(path).register_forward_hook(steer)
    with pytest.raises(lfr.LexFrameError, match="does not match"):
        frame.read(IDS, order="inf")


def test_offloaded_weights_are_part_of_the_fingerprint(tmp_path):
    def fingerprint(name, change):
        model = tiny_model("llama")
        model.model.layers[2].mlp.up_proj.weight.data += change
        model.save_pretrained(tmp_path / name)
        places = {f"model.layers.{index}": "disk" if index == 2 else "cpu" for index in range(4)}
        others = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
        offloaded = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / name,
            device_map=places | dict.fromkeys(others, "cpu"),
            offload_folder=tmp_path,
        )
        return lfr.LexFrame(offloaded, tokenizer=tiny_tokenizer()).fingerprint

    assert used_frame(tiny_model("llama")).fingerprint == fingerprint("a", 0) != fingerprint("b", 1)


OPERATIONS = {
    "read": lambda f: f.read(IDS, order="inf"),
    "states": lambda f: f.states([IDS], layers=-1),
    "generate": lambda f: f.generate(IDS),
    "sample": lambda f: f.generate(IDS, temperature=1),
    "steer": lambda f: f.steer(IDS, layer=1, order="inf"),
    "basis": lambda f: f.basis(IDS, [5], order="inf"),
    "attribute": lambda f: f.attribute(IDS, method="logit"),
    "patch": lambda f: f.patch(IDS, source=IDS[::-1]),
    "calibrate": lambda f: f.calibrate([IDS * 4, IDS[::-1] * 4], cache=False),
    "fit": lambda f: f.fit_lens("jacobian", [IDS * 3]),
}


@pytest.mark.filterwarnings("ignore:The calibration text")
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_overflow_is_the_same_error_everywhere(name, home):
    model = tiny_model("llama").half()
    model.model.embed_tokens.weight.data[IDS[3]] = 65504
    model.model.layers[0].self_attn.o_proj.bias.data[0] = 100
    with pytest.raises(lfr.LexFrameError, match=r"NaN or infinity in float16\. Use float32"):
        OPERATIONS[name](lfr.LexFrame(model, tokenizer=tiny_tokenizer(), progress=False))


def test_scores_past_float16s_range_before_their_scale():
    model = tiny_model("gptj")
    model.transformer.h[1].attn.k_proj.weight.data.mul_(100)
    model.transformer.h[1].attn.q_proj.weight.data.mul_(100)
    frame = lfr.LexFrame(model.half(), tokenizer=tiny_tokenizer(), progress=False)
    assert np.isfinite(frame.calibrate(random_sequences(8, 30), cache=False).maps[2]["bias"]).all()


def test_a_nan_weight_and_a_large_tokenizer_are_named():
    model = tiny_model("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    with pytest.raises(lfr.LexFrameError, match=r"weight model\.layers\.1\.mlp\.up_proj\.weight"):
        lfr.LexFrame(model, tokenizer=tiny_tokenizer()).read(IDS, method="logit")
    with pytest.raises(lfr.InputError, match="tokenizer is larger than the model"):
        lfr.LexFrame(tiny_model("llama", vocab_size=260), tokenizer=tiny_tokenizer()).read(
            " London"
        )


def test_a_compiled_model_is_unwrapped(frame):
    compiled = lfr.LexFrame(torch.compile(tiny_model("llama")), tokenizer=tiny_tokenizer())
    assert compiled.fingerprint == frame.fingerprint
    assert_allclose(compiled.states([IDS]), frame.states([IDS]))


def test_threads_take_turns(tmp_path):
    frame = lfr.LexFrame(save_tiny(tmp_path, "llama"), progress=False)

    def read(seed):
        return frame.read(
            random_ids(20, seed), order="inf", edits=[lfr.Add(1, np.ones(WIDTH))]
        ).probs

    with ThreadPoolExecutor(4) as pool:
        assert_allclose(list(pool.map(read, range(16))), list(map(read, range(16))), atol=1e-6)


def test_a_reader_sees_a_buffer_change():
    frame = lfr.LexFrame(model := tiny_model("llama"), tokenizer=tiny_tokenizer(), progress=False)
    reader, ids = frame.reader(order="inf"), random_ids(12)
    before = reader(ids).output_probs
    model.model.rotary_emb.inv_freq.mul_(2)
    fresh = frame.read(ids, order="inf").output_probs
    assert np.abs(fresh - before).max() > 1e-3
    np.testing.assert_allclose(reader(ids).output_probs, fresh, atol=1e-6)


def test_a_streams_mean_follows_the_weights():
    frame = lfr.LexFrame(model := tiny_model("llama"), tokenizer=tiny_tokenizer(), progress=False)
    options = {"method": "logit", "edits": [lfr.Ablate(2, "mlp", mean=["abc", "de"])]}
    stream = frame.stream("read", ["xy"] * 65, **options)
    next(stream)
    model.model.layers[1].mlp.down_proj.weight.data.mul_(3)
    np.testing.assert_allclose(list(stream)[-1].probs, frame.read("xy", **options).probs, atol=1e-6)
