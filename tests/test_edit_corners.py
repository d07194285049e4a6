"""Edits in the forms and the places where they once gave a wrong number, or none."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from any_model import tiny_any
from conftest import calibrated
from hooked_edits import down_projection, hooks_for, on_input
from numpy.testing import assert_allclose
from tiny_models import DEPTH, HEADS, WIDTH, random_ids, tiny_model, tiny_tokenizer

import lexframe_remote as lfr

IDS, SOURCE, TARGET = random_ids(9), random_ids(9, seed=1), lfr.Contrast(8, 9)
VECTOR = np.random.default_rng(0).normal(size=WIDTH) * 3
BOTH_ROUTES = pytest.mark.parametrize("route", ["auto", "general"])


def effect(frame, *edits, prompt=IDS, target=TARGET):
    return frame.sweep(prompt, {"edited": list(edits)}, target=target).effects[0]


def test_iterators_count_as_lists(frame):
    names = ["1.1", "2.mlp"]
    listed = effect(frame, *map(lfr.Ablate, names))
    assert abs(listed) > 0.01
    assert frame.sweep(IDS, {"v": map(lfr.Ablate, names)}, target=TARGET).effects[0] == listed
    edit = lfr.Ablate(iter([2, 3]), "attention", head=iter([0, 1]), position=iter([-1, -2]))
    assert effect(frame, edit) == effect(frame, edit) != 0

    def streamed(make):
        prompt = lfr.Prompt(
            IDS, edits=make(map(lfr.Ablate, names)), track=make([5, 6]), positions=make([1, -1])
        )
        return next(frame.stream("read", [prompt], method="logit")).tracked_coefficient

    assert_allclose(streamed(iter), streamed(list))


def test_pooled_and_unpooled_means_are_two_experiments(frame):
    edits = [lfr.Ablate(2, "mlp", mean=[SOURCE], pool=pool) for pool in (True, False)]
    with pytest.raises(lfr.InputError, match="differ"):
        lfr.summarise([frame.sweep(IDS, {"mean": edit}) for edit in edits])
    with pytest.raises(lfr.InputError, match="different edits"):
        lfr.summarise([frame.read(IDS, method="logit", edits=[edit]) for edit in edits])


def test_a_range_of_positions_is_as_their_list(frame):
    ranged, listed = (lfr.Add(2, VECTOR, position=at) for at in (range(6, 9), [6, 7, 8]))
    assert effect(frame, ranged) == effect(frame, listed)
    assert (
        len({frame.generate(IDS, edits=[edit], max_new_tokens=3).text for edit in (ranged, listed)})
        == 1
    )


@pytest.mark.parametrize("position", ["1:", "0:", slice(9, None), slice(1, None, 2)])
def test_an_open_end_covers_the_new_tokens(frame, model, position):
    reply = frame.generate(IDS, edits=[lfr.Add(2, VECTOR, position=position)], max_new_tokens=6)
    span = slice(int(position[0]), None) if isinstance(position, str) else position
    ids = IDS + reply.ids.tolist()
    hooks = hooks_for(model, ids, [lfr.Add(2, VECTOR, position=span)], len(IDS))
    logits = reference.run(model, ids, hooks)[1][0, len(IDS) - 1 : -1]
    assert reply.ids.tolist() == logits.argmax(-1).tolist()
    reading = frame.read(reply, method="logit", positions="generated")
    assert_allclose(reading.output_probs[:, 0], logits.softmax(-1).amax(-1), atol=1e-4)
    score = frame.score(IDS, reply.ids.tolist(), method="logit", edits=reply.edits)
    assert score.output_log_probability == pytest.approx(
        float(logits.log_softmax(-1).amax(-1).sum()), abs=1e-3
    )


@pytest.mark.parametrize(
    "edit",
    [
        lfr.Patch(2, SOURCE, position="1:"),
        lfr.Ablate(2, "mlp", mean=[SOURCE], position="1:"),
        lfr.Add(2, by_position=np.tile(VECTOR, (8, 1)), position="1:"),
    ],
)
def test_an_open_end_without_values_past_the_prompt_says_so(edit):
    frame = lfr.LexFrame(tiny_model("llama"), tokenizer=tiny_tokenizer())
    with lfr.Context(on_notice=lambda _: None) as context:
        reply = frame.generate(IDS, edits=[edit], max_new_tokens=4)
    assert "ends there" in context.notices[0].text
    closed = frame.generate(IDS, edits=[replace(edit, position="1:9")], max_new_tokens=4)
    assert reply.text == closed.text


@BOTH_ROUTES
def test_masks_that_leave_nothing_to_read_are_refused(route):
    windowed, full = calibrated("mistral", route)[0], calibrated("llama", route)[0]
    assert abs(effect(windowed, lfr.Mask(2, [5, 6, 7]))) > 1e-3
    for frame, edits in [
        (windowed, [lfr.Mask(2, [5, 6, 7, 8])]),
        (windowed, [lfr.Mask(2, [5, 6, 7, 8], position="all", head=1)]),
        (full, [lfr.Mask(2, "0:4"), lfr.Mask(2, "4:9", head=2)]),
    ]:
        for call in (lambda f, e: effect(f, *e), lambda f, e: f.read(IDS, method="logit", edits=e)):
            with pytest.raises(lfr.InputError, match="position 8 nothing to read"):
                call(frame, edits)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2", "gptj"])
def test_a_mask_too_large_to_hold_gives_the_same(family):
    frame, ids = calibrated(family)[0], random_ids(60)
    small = lfr.LexFrame(frame.model, memory_budget="40kB", progress=False)
    edits = [lfr.Mask(2, [0, 57], position="all"), lfr.Mask([2, 3], 58, head=1)]
    assert_allclose(
        *(each.states([ids, ids[::-1]], edits=edits) for each in (small, frame)), atol=1e-4
    )
    assert effect(small, *edits, prompt=ids) == pytest.approx(
        effect(frame, *edits, prompt=ids), abs=1e-4
    )
    with pytest.raises(lfr.InputError, match="nothing to read"):
        effect(small, lfr.Mask(2, "0:30"), lfr.Mask(2, "30:"), prompt=ids)


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("kind", ["gpt_neo", "llama4_text", "mpt", "gpt_oss"])
def test_the_general_routes_attention_is_that_of_transformers(kind, attention):
    ids, model = random_ids(24), tiny_any(kind, attention)
    frame, chosen = (
        lfr.LexFrame(model, tokenizer=tiny_tokenizer()),
        model.config._attn_implementation,
    )
    expected = torch.cat(
        tiny_any(kind, "eager")(torch.tensor([ids]), output_attentions=True).attentions
    )
    assert_allclose(frame.attention(ids).weights, expected, atol=1e-5)
    assert model.config._attn_implementation == chosen
    masked = frame.attention(ids, layers=1, edits=[lfr.Mask(1, 22)]).weights[0, :, -1]
    left = expected[0, :, -1].index_fill(-1, torch.tensor(22), 0)
    assert_allclose(
        masked / masked.sum(-1, keepdims=True), left / left.sum(-1, keepdim=True), atol=1e-5
    )
    assert abs(effect(frame, lfr.Mask(1, 22), prompt=ids)) > 1e-4


@pytest.mark.parametrize("pool", [True, False])
def test_a_means_prompts_do_not_choose_their_positions(frame, pool):
    text = "the city of Rome is"
    own, bare = (
        lfr.Ablate(2, "mlp", mean=[each], pool=pool)
        for each in (lfr.Prompt(text, positions=lfr.At("city")), text)
    )
    assert effect(frame, own) == effect(frame, bare)


def test_but_their_own_subject_stands_for_a_name_that_they_lack(frame):
    def ablated(mean, position):
        return effect(
            frame, lfr.Ablate(2, "mlp", mean=[mean], position=position), prompt="in Paris is"
        )

    assert ablated(lfr.Prompt("at Rome is", positions=lfr.At("Rome")), lfr.At("Paris")) == ablated(
        "at Rome is", -2
    )


@pytest.mark.filterwarnings("ignore:Where both answers", "ignore:The first token of some")
def test_a_prompt_is_its_own_mean_where_answers_start_alike(frame):
    target = lfr.Contrast(lfr.Answer("New York"), lfr.Answer("New Delhi"))
    for edit in (lfr.Ablate(2, "mlp", mean=["It is"]), lfr.Keep(["1.1"], mean=["It is"])):
        assert effect(frame, edit, prompt="It is", target=target) == pytest.approx(0, abs=1e-5)


@pytest.mark.filterwarnings("ignore:Where both answers", "ignore:The first token of some")
def test_answers_in_lists_are_contrasted_as_without_them(frame):
    york, delhi, orleans = (lfr.Answer(f"New {each}") for each in ("York", "Delhi", "Orleans"))
    listed, bare = lfr.Contrast(lfr.AnyOf([york]), lfr.AnyOf([delhi])), lfr.Contrast(york, delhi)
    assert (
        frame.attribute("It is", target=listed).base == frame.attribute("It is", target=bare).base
    )
    assert_allclose(*(frame.score("It is", each).log_probability for each in (listed, bare)))
    several = frame.attribute("It is", target=lfr.Contrast(york, lfr.AnyOf([delhi, orleans])))
    assert list(several.target.tokens) == ["Y", "D|O"]
    with pytest.raises(
        lfr.InputError, match=r"^' New York' and ' New York' or ' New Delhi' have no"
    ):
        frame.attribute("It is", target=lfr.Contrast(york, lfr.AnyOf([york, delhi])))


def test_keep_takes_its_means_among_prompts_of_the_same_length(frame):
    short, long = [random_ids(7, seed) for seed in range(6)], [random_ids(9, s) for s in (7, 8)]
    mixed = lfr.Keep(["1.1"], mean=short + long)
    assert effect(frame, mixed, prompt=short[0]) == effect(
        frame, lfr.Keep(["1.1"], mean=short), prompt=short[0]
    )
    each_own = (
        lfr.Ablate(2, mean=mean, position="all", pool=False) for mean in (short + long, short)
    )
    assert len({effect(frame, edit, prompt=short[0]) for edit in each_own}) == 1
    with pytest.warns(lfr.LexFrameWarning, match="Fewer than 5"):
        assert effect(frame, mixed) == effect(frame, lfr.Keep(["1.1"], mean=long))


def test_paths_pair_positions_as_patching_does(frame):
    source, options = [*IDS[:3], 3, 4, 5, *IDS[5:]], {"target": TARGET, "to": "3.mlp"}
    found = frame.paths(IDS, source=source, **options)
    given = frame.paths(
        IDS, source=source, positions="0:3,5:9", source_positions="0:3,6:10", **options
    )
    assert_allclose(found.head_effects, given.head_effects)
    assert found.unpaired == (3, 4) and "without a counterpart" in found.caption


@pytest.mark.filterwarnings("ignore:An edit of this generation")
@pytest.mark.parametrize("ends_early", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lfr.Add(2, by_position=np.arange(5 * WIDTH).reshape(5, -1) % 7 - 3, position="generated"),
        lfr.Keep(["1.1"], mean=[random_ids(13, seed) for seed in (1, 2)]),
        lfr.Mask(2, "0:9", position="all"),
    ],
)
def test_a_generation_is_read_under_its_own_edits(edit, ends_early):
    frame = lfr.LexFrame(model := tiny_model("llama"), tokenizer=tiny_tokenizer(), progress=False)
    reply = frame.generate(IDS, edits=[edit], max_new_tokens=5)
    if ends_early:
        model.generation_config.eos_token_id = int(reply.ids[0])
        reply = frame.generate(IDS, edits=[edit], max_new_tokens=5)
    generated = frame.read(reply, method="logit", positions="generated")
    assert generated.output_ids[:, 0].tolist() == reply.ids.tolist()
    whole = frame.read(reply, method="logit", positions="all")
    assert_allclose(whole.output_probs[len(IDS) - 1 : -1], generated.output_probs, atol=1e-5)
    assert_allclose(frame.read(reply, method="logit", positions=0).kl, whole.kl[:, :1], atol=1e-4)


@BOTH_ROUTES
@pytest.mark.parametrize("source", [None, SOURCE])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gptj"])
def test_attribution_can_propagate_as_a_hook_does(family, source, route):
    (frame, model), options = (
        calibrated(family, route),
        {"order": "inf", "heads": True, "neurons": 5},
    )
    found, after = (
        frame.attribute(IDS, target=TARGET, source=source, propagate=propagate, **options)
        for propagate in (True, False)
    )

    def fall(hooks):
        plain, edited = (
            reference.coefficients(model, reference.run(model, IDS, each)[0][-1, 0, -1])
            for each in ([], hooks)
        )
        return float(plain[8] - plain[9] - edited[8] + edited[9])

    def removed(layer, head):
        edit = lfr.Ablate(layer, "attention", head=head, propagate=True)
        return hooks_for(
            model, IDS, [lfr.Patch(layer, source, part="attention", head=head) if source else edit]
        )

    for layer, head in itertools.product(range(1, DEPTH + 1), [None, 0, HEADS - 1]):
        ours = found.effects[layer - 1, 1] if head is None else found.head_effects[layer - 1, head]
        assert ours == pytest.approx(fall(removed(layer, head)), abs=1e-3)
    for name, ours in found.effects_by_neuron().items():
        block, _, neuron = name.split(".")
        down, index = down_projection(model, int(block) + 1), int(neuron)
        value = reference.seen(model, source, down)[0][0, -1, index] if source else 0

        def set_neuron(x, index=index, value=value):
            x[0, -1, index] = value
            return x

        assert ours == pytest.approx(fall([on_input(down, set_neuron)]), abs=1e-3)
    assert_allclose(found.effects[:, [0, 2]], after.effects[:, [0, 2]], atol=1e-4)
    assert "as to a hook" in found.caption and "own layer does not" in after.caption
    with pytest.raises(lfr.InputError, match="differ"):
        lfr.summarise([found, after])


@pytest.mark.parametrize("direction", ["basis", "readout", "fisher"])
def test_steering_a_state_that_a_later_edit_overwrites_is_not_met(frame, direction):
    options = {"layer": 1, "edits": [lfr.Patch(2, SOURCE)], "direction": direction}
    with pytest.warns(lfr.LexFrameWarning, match="not met"):
        assert not frame.steer(IDS, changes={5: 0.4}, **options).met
    assert not frame.steer(IDS, toward=5, **options).flipped


def test_each_edit_says_what_it_is(frame):
    def shown(edit):
        return " ".join(str(frame.score(IDS, 5, method="logit", edits=[edit])).split())

    assert repr(lfr.Add(2, VECTOR)) != repr(lfr.Add(2, -VECTOR))
    assert "head 1.2" in shown(lfr.Mask("1.2", 0)) and "neuron 1.mlp.3" in shown(
        lfr.Ablate("1.mlp.3")
    )
    steered = frame.steer(IDS, toward=" Rome", layer=3, direction="fisher")
    exported = frame.generate(IDS, edits=[steered.edit], max_new_tokens=1).to_pandas().edits[0]
    assert "toward ' Rome'" in exported and "toward ' Rome'" in steered.to_json()["edit"]


def test_the_command_propagates_attribution_apart_from_its_ablations(lexframe, folder):
    def propagates(flags):
        return json.loads(lexframe(f"attribute ab --order inf --json {flags} -m", folder).stdout)[
            "propagate"
        ]

    assert propagates("--propagate") and propagates("--ablate 1.1 --own-block")
    assert not propagates("--ablate 1.1 --propagate")
