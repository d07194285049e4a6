"""Every edit against the same change made with PyTorch hooks."""

import functools
import itertools
import traceback

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated
from numpy.testing import assert_allclose, assert_array_equal
from reference import on_output, on_state, write, writer
from tiny_models import DEPTH, VOCABULARY, WIDTH, random_ids

import lexframe_remote as lfr

IDS, SOURCE = random_ids(9), random_ids(7, seed=1)
VECTOR = torch.randn(WIDTH, generator=torch.Generator().manual_seed(0))


def shifted(positions, change):
    def shift(*arguments):
        x = arguments[-1].clone()
        x[0, positions] += change
        return x

    return shift


def cases(model):
    """Each edit, with hooks that make the same change."""
    for part, head in [("layer", None), ("attention", None), ("mlp", None), ("attention", 1)]:
        here, there = write(model, IDS, 2, part, head), write(model, SOURCE, 2, part, head)
        at = {"head": head, "position": [3, -1]}
        yield lfr.Ablate(2, part, **at), [on_state(model, 2, shifted([3, 8], -here[[3, 8]]))]
        if part == "layer":
            before = reference.run(model, IDS)[0][1, 0]
            yield (
                lfr.Ablate(2, propagate=True, position="all"),
                [on_state(model, 2, lambda _, x=before: x[None])],
            )
            yield (
                lfr.Patch(2, SOURCE, part=part),
                [on_state(model, 2, shifted(8, there[6] - here[8]))],
            )
            continue
        module = writer(model, 2, part)
        yield (
            lfr.Ablate(2, part, propagate=True, **at),
            [on_output(module, shifted([3, 8], -here[[3, 8]]))],
        )
        patch = lfr.Patch(2, SOURCE, part=part, source_position=[5, 2], **at)
        yield patch, [on_output(module, shifted([3, 8], there[[5, 2]] - here[[3, 8]]))]
    for layer in (0, 2, DEPTH):
        change = (
            reference.run(model, SOURCE)[0][layer, 0, -1]
            - reference.run(model, IDS)[0][layer, 0, -1]
        )
        yield lfr.Patch(layer, SOURCE), [on_state(model, layer, shifted(8, change))]
        yield (
            lfr.Add(layer, VECTOR, position=slice(2, 5)),
            [on_state(model, layer, shifted([2, 3, 4], VECTOR))],
        )


def test_each_edit_equals_hooks(each_family):
    frame, model = each_family
    plain = frame.states_by_position(IDS)
    for edit, hooks in cases(model):
        expected = reference.run(model, IDS, hooks)[0][:, 0].transpose(0, 1)
        assert_allclose(
            frame.states_by_position(IDS, edits=[edit]), expected, atol=1e-4, err_msg=repr(edit)
        )
        assert np.abs(plain - expected.numpy()).max() > 1e-2
    assert_array_equal(frame.states_by_position(IDS), plain, "no edit outlives its call")


def test_writes_add_up_to_each_layers_output(each_family):
    frame, _ = each_family
    for layer in range(1, DEPTH + 1):
        edits = [lfr.Ablate(layer, part, position="all") for part in ("attention", "mlp")]
        states = frame.states_by_position(IDS, edits=edits)
        assert_allclose(states[:, layer], states[:, layer - 1], atol=1e-4)


def test_the_transport_runs_unedited_layers_from_the_edited_states(frame, model):
    states, logits = reference.run(model, IDS, [on_state(model, 2, shifted(4, VECTOR))])
    found = frame.read(
        IDS, edits=[lfr.Add(2, VECTOR, position=4)], positions="all", top_k=VOCABULARY
    )
    finals = [
        reference.transport(model, states[:, 0], k, 1, frame.calibration) for k in range(DEPTH + 1)
    ]
    probs, true = reference.probabilities(model, torch.stack(finals)), logits.softmax(-1)
    assert_allclose(reference.whole_distribution(found), probs, atol=2e-5)
    assert_allclose(found.kl, (true * (true / probs).log()).sum(-1), atol=2e-5)


def silence(model):
    model.model.layers[2].mlp.output[:, -1] = 0


def test_a_function_is_an_edit_and_sees_its_prompt_unpadded(frame):
    ablation = lfr.Ablate(3, "mlp", propagate=True)
    batch = frame.read_many([IDS, SOURCE, lfr.Prompt(SOURCE, edits=[])], edits=[silence])
    for found, ids, edits in zip(
        batch, (IDS, SOURCE, SOURCE), ([ablation], [ablation], []), strict=True
    ):
        assert_allclose(found.probs, frame.read(ids, edits=edits).probs, atol=1e-5)
    assert batch[0].info.edits == ("function silence",)


def test_edits_compose_in_any_order(frame):
    def early(model):
        model.model.layers[0].output[:, 1] *= 2

    edits = [
        silence,
        early,
        lfr.Add(2, VECTOR),
        lfr.Patch(2, SOURCE),
        lfr.Ablate(3, "attention", head=0),
    ]
    orders = list(itertools.permutations(edits))[::13]
    found = [frame.states([IDS], edits=order) for order in orders]
    assert_allclose(found, [found[0]] * len(found), atol=1e-6)
    for index in range(len(edits)):
        assert (
            np.abs(frame.states([IDS], edits=edits[:index] + edits[index + 1 :]) - found[0]).max()
            > 1e-3
        )


def test_each_prompt_of_a_batch_keeps_its_own_edits(frame):
    prompts = [
        lfr.Prompt(IDS, edits=[lfr.Patch(1, SOURCE)]),
        lfr.Prompt(SOURCE, edits=[lfr.Ablate(2)]),
        IDS[:4],
    ]
    for prompt, found in zip(prompts, frame.read_many(prompts), strict=True):
        assert_allclose(found.probs, frame.read(prompt).probs, atol=1e-5)


def test_an_error_in_a_function_is_the_users_own(frame):
    def broken(model):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as caught:
        frame.read(IDS, edits=[broken])
    assert 'raise KeyError("mine")' in "".join(traceback.format_exception(caught.value))
    assert frame.read(IDS, order="inf").kl.max() < 1e-6


@pytest.mark.parametrize("position", [-1, "generated", "all"])
def test_generation_equals_a_plain_loop_and_can_be_read(each_family, position):
    frame, model = each_family
    found = frame.generate(IDS, edits=[lfr.Add(2, 3 * VECTOR, position=position)], max_new_tokens=4)
    at = {-1: 8, "generated": slice(8, None), "all": slice(None)}[position]
    ids = list(IDS)
    for _ in found.ids:
        ids.append(
            int(
                reference.run(model, ids, [on_state(model, 2, shifted(at, 3 * VECTOR))])[1][
                    0, -1
                ].argmax()
            )
        )
    assert found.ids.tolist() == ids[9:] and (len(found.ids) == 4 or ids[-1] == 1)
    assert frame.read(found, positions="generated").ids[-1, :, 0].tolist() == ids[9:]


def test_a_generation_under_a_function_is_read_as_it_was_made(frame):
    found = frame.generate(IDS, edits=[silence], max_new_tokens=6)
    assert_array_equal(frame.read(found, positions="generated").ids[-1, :, 0], found.ids)


def test_sampling_repeats_with_its_seed(frame):
    first = frame.generate(IDS, temperature=1.5)
    assert frame.generate(IDS, temperature=1.5, seed=first.seed).text == first.text
    assert len({frame.generate(IDS, temperature=1.5, seed=seed).text for seed in range(3)}) == 3


@pytest.mark.parametrize(
    "edits, cause",
    [
        ([lfr.Add(1, np.ones(5))], "shape"),
        ([lfr.Ablate(0)], "embedding"),
        ([lfr.Ablate(9)], "Layer 9"),
        ([lfr.Ablate(1, position=9)], "Position 9"),
        ([lfr.Ablate(1, "attention", head=4)], "head"),
        ([lfr.Patch(1, SOURCE, source_position=7)], "Source position 7"),
        ([lfr.Patch(1, SOURCE, position="all")], "do not pair up"),
        ([lfr.Patch(1, SOURCE), lfr.Patch(1, IDS)], "both set"),
        (["12:mlp"], "no edit"),
    ],
)
def test_bad_edits_are_refused_before_any_work(folder, edits, cause, monkeypatch):
    monkeypatch.setattr("lexframe_remote.models.loading.load", None)
    with pytest.raises(lfr.InputError, match=cause):
        lfr.LexFrame(folder).read(IDS, edits=edits)


def test_a_generations_own_edits_act_once(frame, tmp_path):
    edits = [lfr.Add(2, VECTOR), lfr.Patch(1, SOURCE), lfr.Ablate(DEPTH, "mlp")]
    frame.generate(IDS, edits=edits, max_new_tokens=3).save(tmp_path / "generation")
    found, other = lfr.load(tmp_path / "generation"), lfr.Add(3, VECTOR)
    once = frame.states([found])
    assert_array_equal(frame.states([found], edits=edits), once)
    assert_array_equal(
        frame.states([lfr.Prompt(found, edits=[lfr.Add(-3, VECTOR, position=8)])]), once
    )
    assert frame.read(found, edits=[*edits, other]).info.edits == (*found.info.edits, repr(other))
    by_function = frame.generate(IDS, edits=[silence], max_new_tokens=2)
    assert frame.read(by_function, edits=[silence]).info.edits == ("function silence",)


def test_a_sweep_of_edits_over_one_prompt_equals_a_loop(frame):
    prompts = [lfr.Prompt(random_ids(20), edits=[lfr.Ablate(k, "mlp")]) for k in range(1, 5)]
    for prompt, reading in zip(prompts, frame.read_many(prompts, layers=4), strict=True):
        assert_allclose(reading.probs, frame.read(prompt, layers=4).probs, atol=1e-6)


@pytest.mark.parametrize(
    "again",
    [
        lambda v: [lfr.Add([3, 1], v, position=[1, 0])],
        lambda v: [lfr.Add(3, v, position="0:2"), lfr.Add("b0", v, position=[0, 1])],
    ],
)
def test_a_carried_edit_acts_once_in_whatever_order_it_is_named(frame, again):
    vector = np.ones(WIDTH)
    reply = frame.generate(
        "abc", edits=[lfr.Add([1, 3], vector, position=[0, 1])], max_new_tokens=2
    )
    assert_allclose(frame.read(reply, edits=again(vector)).probs, frame.read(reply).probs)


@pytest.mark.parametrize(
    "edit",
    [
        functools.partial(lfr.Ablate, 3, "mlp", mean=["abc", "de"]),
        functools.partial(lfr.Patch, 3, "abc"),
    ],
)
def test_generated_is_not_all_on_a_prompt_of_one_token(frame, edit):
    assert_allclose(*(frame.read("a", edits=[edit(position=at)]).probs for at in ("generated", -1)))


def test_a_mean_is_each_positions_own_or_pooled(frame, model):
    ids, mean = random_ids(5), [random_ids(5, 1), random_ids(5, 2)]
    writes = torch.stack([reference.write(model, each, 2, "mlp") for each in mean])

    def read(**how):
        return frame.read(
            ids, edits=[lfr.Ablate(2, "mlp", mean=mean, position="all", **how)]
        ).output_probs[0]

    pooled = {True: writes.mean((0, 1)), "1:": writes[:, 1:].mean((0, 1))}
    for pool, value in [
        (False, writes.mean(0)),
        *((k, v.expand(5, -1)) for k, v in pooled.items()),
    ]:
        hook = reference.on_output(
            reference.writer(model, 2, "mlp"), lambda *_, value=value: value[None]
        )
        assert_allclose(
            read(pool=pool),
            reference.run(model, ids, [hook])[1][0, -1].softmax(-1).topk(5).values,
            atol=1e-6,
        )
    with pytest.warns(lfr.LexFrameWarning, match="pool=False"):
        assert_allclose(read(), read(pool=True))
    mean[0] = mean[0][:3]
    with pytest.raises(lfr.InputError, match="Position 3 has no mean"):
        read(pool=False)


def test_sources_are_told_apart_where_a_token_repeats():
    opened, general = (calibrated("olmo3", route)[0] for route in ("auto", "general"))
    edits = [lfr.Ablate(1, "attention", sources=0, position="all")]
    assert_allclose(
        *(f.read("aa b", positions="all", edits=edits).output_probs for f in (general, opened)),
        atol=1e-5,
    )
    assert_allclose(general.ledger("aaa").sources, opened.ledger("aaa").sources, atol=1e-4)
