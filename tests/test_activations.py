"""Logits, activations and examples, against plain hooks; and the commands that write them."""

import json
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import plain_hooks
import pytest
import reference
import torch
from conftest import calibrated, in_half
from every_call import EDITS, close
from plain_hooks import PROMPTS, hooked
from pretend_sandbox import sandboxed
from rich.console import Console
from safetensors import safe_open
from safetensors.numpy import load_file
from test_any_decoder import calibrated_any
from tiny_models import VOCABULARY, WIDTH, random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr
from lexframe_remote.resolving import stretches

pytestmark = pytest.mark.filterwarnings("ignore:Most of the top places")
IDS = PROMPTS[0]


def test_they_equal_hooks(each_family):
    plain_hooks.records(*each_family)
    plain_hooks.finds_examples(*each_family)


def test_they_equal_hooks_in_a_sandbox():
    with sandboxed():
        plain_hooks.records(*calibrated("olmo3"))


@pytest.mark.parametrize("kind", ["qwen3_5_text", "mamba2", "nemotron_h", "granite", "lfm2", "opt"])
def test_other_structures(kind):
    frame, model = calibrated_any(kind)
    states, logits = reference.run(model, IDS)
    mixers = [shape["mixer"] for shape in frame._backend.architecture["layers"]]
    for block, mixer in enumerate(mixers):
        parts = [f"{block}.mlp", *([f"{block}.attention"] if mixer else [])]
        found = frame.activations([IDS], [f"{block}.state", *parts], position="all")
        close(found[f"{block}.state"][0], states[block + 1, 0])
        close(sum(found[name][0] for name in parts), states[block + 1, 0] - states[block, 0])
        if not mixer:
            with pytest.raises(lfr.InputError, match="an MLP alone"):
                frame.activations([IDS], f"{block}.attention")
    close(frame.logits([IDS]), logits[:, -1])


@pytest.mark.parametrize("route", ["auto", "general"])
@pytest.mark.parametrize("where", [nullcontext, sandboxed])
def test_the_layers_after_the_last_name_do_not_run(route, where, monkeypatch):
    frame, model = calibrated("llama", route)
    edits = [EDITS["sources"], lfr.Ablate("3.mlp")]
    silu, runs = torch.nn.functional.silu, []
    for name, layers in (("embedding", 0), ("0.2", 1), ("0.neurons", 1)):
        expected = hooked(model, IDS, name)[-1:]
        with where(), monkeypatch.context() as patched:
            frame.logits([IDS])
            patched.setattr(torch.nn.functional, "silu", lambda x: runs.append(1) or silu(x))
            close(frame.activations([IDS], name, edits=edits)[name], expected)
        assert len(runs) == layers
        runs.clear()


def test_prompts_with_a_common_start(frame, model):
    prompts = [random_ids(40) + random_ids(3 + seed, seed + 1) for seed in range(3)]
    for name, arrays in frame.activations(prompts, ["1.neurons", "2.1"], position="all").items():
        for found, ids in zip(arrays, prompts, strict=True):
            close(found, hooked(model, ids, name))


@pytest.mark.parametrize(
    "position, shape",
    [
        (2, (1,)),
        ("-1", (1,)),
        (np.int64(0), (1,)),
        (lfr.At("cd"), (1,)),
        ([2], [(1,)]),
        ("5:", [(1,)]),
        (lfr.At("d", token=None), [(1,)]),
        (lfr.At("cd", token=None), [(2,)]),
    ],
)
def test_the_form_of_a_position_decides_the_shape_and_not_the_prompt(frame, position, shape):
    found = frame.activations(["abcdef"], "1.mlp.3", position=position)["1.mlp.3"]
    assert ([each.shape for each in found] if isinstance(found, list) else found.shape) == shape


def test_a_prompts_own_positions_and_a_stream(frame, model):
    prompts = [lfr.Prompt(IDS, positions=[1, 3]), PROMPTS[1]]
    assert [each.shape for each in frame.logits(prompts)] == [(2, VOCABULARY), (1, VOCABULARY)]
    endless = (random_ids(5, seed) for seed in range(10**9))
    stream = frame.stream("activations", endless, of=["2.mlp"], start=70)
    close(next(stream)["2.mlp"], hooked(model, random_ids(5, 70), "2.mlp")[-1])
    with pytest.warns(lfr.LexFrameWarning, match="Skipped Prompt 1"):
        (logits,) = frame.stream("logits", ["", IDS], skip_bad=True)
    close(logits, reference.run(model, IDS)[1][0, -1])


def test_an_ablated_write_is_what_stays_in_the_stream(frame):
    edits = [lfr.Ablate("1.2"), lfr.Ablate("2.attention")]
    plain, found = (
        frame.activations([IDS], ["1.2", "1.1", "1.attention", "2.attention", "2.0"], edits=each)
        for each in ((), edits)
    )
    assert not (found["1.2"].any() or found["2.attention"].any() or found["2.0"].any())
    close(found["1.1"], plain["1.1"])
    close(found["1.attention"], plain["1.attention"] - plain["1.2"])
    assert len(found["1.2"].info.edits) == 2 and not plain["1.2"].info.edits


def mask_a_token(model):
    model.lm_head.output[..., 5] = -torch.inf


def double_the_last(model):
    model.model.layers[1].mlp.output[:, -1] *= 2


def test_functions_edges_and_generations(frame):
    plain, masked = (frame.logits([IDS], edits=edits)[0] for edits in ((), [mask_a_token]))
    close(masked, np.where(np.arange(VOCABULARY) == 5, -np.inf, plain))
    edge = [lfr.Ablate("0.1->2.3.k", position="all")]
    expected = frame.sweep(IDS, {0: edge}, target=5).values[0]
    close(torch.tensor(frame.logits([IDS], edits=edge)[0]).log_softmax(-1)[5], expected)
    with pytest.raises(lfr.InputError, match="edit of edges"):
        frame.activations([IDS], "3.mlp", edits=edge)

    reply = frame.generate(IDS, edits=[double_the_last], max_new_tokens=3)
    assert frame.logits([reply], position="generated")[0].argmax(-1).tolist() == reply.ids.tolist()
    every = frame.activations([reply, IDS], "1.mlp", position="-4:")["1.mlp"]
    pooled = frame.activations([reply, IDS], "1.mlp", position="-4:", pool="mean")["1.mlp"]
    close(pooled, [each.mean(0) for each in every])


@pytest.mark.parametrize("route", ["auto", "general"])
def test_in_bfloat16_logits_and_means_are_not_rounded_again(route):
    half, whole, _ = in_half("gpt2", route, torch.bfloat16)
    logits, final = half.logits([IDS])[0], half.activations([IDS], "3.state")["3.state"][0]
    close(logits, whole.logits([IDS], edits=[lfr.Patch(-1, values=final)])[0], 0.01)
    assert not np.array_equal(logits, torch.tensor(logits).bfloat16().float())
    ids = random_ids(150)
    every = half.activations([ids], "2.neurons", position="1:")["2.neurons"][0]
    pooled = half.activations([ids], "2.neurons", position="1:", pool="mean")["2.neurons"][0]
    np.testing.assert_allclose(pooled, every.mean(0), atol=1e-5)


@pytest.mark.filterwarnings("error")
def test_a_first_token_that_outweighs_the_others_gets_a_warning():
    model = tiny_model("gpt2").requires_grad_(False)
    model.transformer.wpe.weight[0, 0] = 300
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer())
    frame.activations([IDS], "1.state", position="1:", pool="mean")
    assert frame.examples(PROMPTS, "1.state", top=3, skip=1).positions.min() > 0
    with pytest.warns(lfr.LexFrameWarning, match='position="1:"'):
        frame.activations([IDS], "1.state", position="all", pool="mean")
    with pytest.warns(lfr.LexFrameWarning, match="skip=1"):
        frame.examples(PROMPTS, "1.state")


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda f: f.activations([IDS], "L1H2"), 'Did you mean "1.2"'),
        (lambda f: f.activations([IDS], [1.2]), "Write it as text"),
        (lambda f: f.activations([IDS], "4.mlp"), "blocks are 0 to 3"),
        (lambda f: f.activations([IDS], "1.mlp.48"), "has 48 neurons"),
        (lambda f: f.activations([IDS], []), "No component"),
        (lambda f: f.activations([IDS], "1.mlp", pool="max"), "Unknown pool"),
        (lambda f: f.activations([], "1.mlp"), "No prompt"),
        (lambda f: f.logits("abc"), "Put a single one in a list"),
        (lambda f: f.logits([IDS, "a"], position=3), "Prompt 2: Position 3"),
        (lambda _: calibrated("mixtral")[0].activations([IDS], "1.neurons"), "no neurons"),
        (lambda f: f.examples([IDS], np.ones(WIDTH)), "which layer"),
        (lambda f: f.examples([IDS], np.ones(5), layer=1), "have shape"),
        (lambda f: f.examples([IDS], "1.mlp.2", layer=1), "Leave the layer out"),
        (lambda f: f.examples([IDS], "1.neurons,1.mlp.2"), "Name it once"),
        (lambda f: f.examples([IDS], "1.neurons", top=10**6), "Lower --top"),
        (lambda f: f.examples(["", ""], "1.2"), "no token to search"),
        (lambda f: f.examples(IDS, "1.2"), "two axes"),
        (lambda f: f.examples(["a", None], "1.2"), "Text 1: A prompt cannot be"),
        (lambda f: f.examples([lfr.Prompt("ab", positions=0)], "1.2"), "carries positions"),
        (lambda f: f.examples([IDS], "1.2", length=4), "length is 4"),
    ],
)
def test_bad_input(frame, call, words):
    with pytest.raises(lfr.InputError, match=words):
        call(frame)


def test_arrays_past_the_budget_are_refused_and_can_be_streamed():
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer(), memory_budget="1MB")
    prompts = [random_ids(20)] * 50
    with pytest.raises(lfr.InputError, match=r'stream\("logits"'):
        frame.logits(prompts, position="all")
    assert len(list(frame.stream("logits", prompts, position="all"))) == 50


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_long_text_is_searched_once_at_each_of_its_own_positions(adds_bos, monkeypatch):
    """An embedding depends on its token alone, so it shows which token a place is."""
    monkeypatch.setattr(stretches, "CHARACTERS_AT_ONCE", 37)
    model = tiny_model("llama").requires_grad_(False)
    frame = lfr.LexFrame(model, tokenizer=tiny_tokenizer(adds_bos))
    text = "Mary is of the city of Paris,  and John of Rome 中.\n" * 9
    ids = np.array(frame.tokenizer(text).input_ids)
    found = frame.examples(["", text], "embedding", top=1000, length=24, context=2, lowest=True)
    assert sorted(found.positions[0]) == list(range(len(ids))) and (found.texts == 1).all()
    close(found.values[0], model.model.embed_tokens.weight[ids[found.positions[0]]].norm(dim=-1))
    assert (np.diff(found.values[0]) >= 0).all()
    tokens = np.array(["", "", *frame._backend.vocabulary.texts(ids)], object)
    before = tokens[found.positions[0][:, None] + np.arange(3)]
    assert (found.context_tokens[0, :, :3] == before).all()
    assert (found.searched_texts, found.searched_tokens) == (1, len(ids))


def test_every_neuron_of_a_block_and_a_dictionary_of_the_mlp(frame, model):
    found = frame.examples(iter(PROMPTS), "2.neurons", top=1, edits=[lfr.Ablate("3.mlp")])
    close(found.values[:, 0], torch.cat([hooked(model, p, "2.neurons") for p in PROMPTS]).amax(0))
    assert found.names[7] == "2.mlp.7" and "Ablate" in str(found)
    features = lfr.Vectors(np.eye(WIDTH)[[4]], 3, "mlp", ("17",))
    found = frame.examples(PROMPTS, features, top=1)
    close(found.values[0], max(hooked(model, ids, "2.mlp")[:, 4].max() for ids in PROMPTS))
    assert "Vector 17: its dot product with the write of 2.mlp" in str(found)


def test_the_memory_of_examples_does_not_grow(frame):
    def peak(count):
        texts = (np.random.default_rng(seed).integers(2, 258, 100) for seed in range(count))
        tracemalloc.start()
        frame.examples(texts, "2.neurons", top=2)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    few, many = peak(30), peak(300)
    assert many - few < 0.2 * 270 * 100 * 48 * 4, "a fifth of what the activations would take"


def test_examples_shade_their_tokens_and_keep_text_inert(frame, tmp_path):
    found = frame.examples(["<b>[red]\x1b[2J</b> 中"], "1.mlp.3", top=30, context=30)
    html = found._repr_html_()
    assert "<b>" not in html and "\x1b" not in html + str(found)
    assert len(set(html.split('<span style="')[1:])) > 20
    console = Console(force_terminal=True, color_system="truecolor", width=200, record=True)
    with console.capture() as shown:
        console.print(found)
    assert shown.get().count("48;2;") > 300
    assert set(found.contexts[0]) == {"<b>[red]\x1b[2J</b> 中"}
    found.save(tmp_path / "found")
    assert lfr.load(tmp_path / "found").to_json() == json.loads(json.dumps(found.to_json()))


ROWS = "prompt,label\nabc,1\n,0\nhello,0\n" + "z" * 200 + ",1\nxy,1\n"


def test_the_command_writes_arrays_whose_rows_are_those_of_its_table(lexframe, folder, olmo):
    Path("rows.csv").write_text(ROWS)
    line = "activations --input rows.csv --of 1.2,2.mlp.7 --of 3.state -o a.safetensors"
    Path("a.safetensors").write_text("kept")
    assert "line 3" in lexframe(line, "-m", folder, status=2).stderr
    assert Path("a.safetensors").read_text() == "kept"
    line += " --skip-bad-rows --csv t.csv --ablate 1:mlp"
    good, edits = ["abc", "hello", "xy"], [lfr.Ablate(1, "mlp")]

    assert "2.mlp.7: [10]" in lexframe(line, "--positions", "all", "-m", folder).stdout
    arrays, table = load_file("a.safetensors"), pd.read_csv("t.csv")
    for name, each in olmo.activations(
        good, "1.2,2.mlp.7,3.state", position="all", edits=edits
    ).items():
        close(arrays[name], np.concatenate(each))
    assert (
        "".join(table["token"]) == "abchelloxy"
        and table["label"].tolist() == [1] * 3 + [0] * 5 + [1] * 2
    )
    for name in ("prompt_number", "position", "token_id"):
        assert arrays[name].tolist() == table[name].tolist()
    with safe_open("a.safetensors", "pt") as file:
        about = json.loads(file.metadata()["header"])
        assert file.metadata()["format_version"] == "1" and "Ablate" in about["edits"][0]

    lexframe(line, "--positions", "1:", "--pool", "mean", "-m", folder)
    pooled = olmo.activations(good, "1.2", position="1:", pool="mean", edits=edits)
    close(load_file("a.safetensors")["1.2"], pooled["1.2"])
    assert pd.read_csv("t.csv")["prompt"].tolist() == good

    lexframe("logits hello --at ll -o l.safetensors -m", folder)
    close(load_file("l.safetensors")["logits"], olmo.logits(["hello"], position=3))
    assert "--output NAME" in lexframe("logits hello -o l.npz -m", folder, status=2).stderr


def test_the_command_finds_examples(lexframe, folder, olmo):
    Path("texts.csv").write_text("id,text\n1,abc\n2,\n3,hello there\n")
    np.save("v.npy", np.eye(WIDTH)[:3])
    found = lexframe("examples v.npy --features 2 --layer b1 --text texts.csv --json -m", folder)
    expected = olmo.examples(["abc", "", "hello there"], np.eye(WIDTH)[2], layer=2)
    assert json.loads(found.stdout)["texts"] == expected.texts.tolist() and 2 in expected.texts
    Path("prose.txt").write_text("hello\nthere")
    shown = lexframe("examples 1.mlp.3,2.1 --text prose.txt --csv e.csv -m", folder).stdout
    assert "11 tokens of 1 text" in shown and "2.1: its norm" in shown
    assert pd.read_csv("e.csv")["measure"].tolist() == ["activation"] * 10 + ["norm"] * 10
    Path("fenced.jsonl").write_text('```json\n{"text": "abc"}\n```')
    assert "read as prose" in lexframe("examples 2.1 --text fenced.jsonl -m", folder).stderr
    assert "no file at 9.npy" in lexframe("examples 9.npy -m", folder, status=2).stderr


def test_a_stored_file_of_arrays_opens(frame):
    stored = load_file(Path(__file__).parent / "stored" / "v8" / "activations.safetensors")
    assert stored["prompt_number"].tolist() == [0, 1] and stored["position"].tolist() == [2, 1]
    close(stored["1.2"], frame.activations(["abc", "de"], "1.2")["1.2"])
