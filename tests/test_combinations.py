"""Features drawn together: a batch must equal a loop, and both must equal plain hooks."""

from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from conftest import calibrated, in_half
from every_call import CALLS, EDITS
from hooked_edits import hooks_for, positions_of, shift
from hooked_paths import patched_state
from hypothesis import given, settings
from hypothesis import strategies as st
from live_hooks import Edited
from numpy.testing import assert_allclose
from pretend_sandbox import sandboxed
from tiny_models import DEPTH, HEADS, WIDTH, random_ids

import lexframe_remote as lfr

pytestmark = pytest.mark.filterwarnings("ignore::lexframe_remote.LexFrameWarning")
few = settings(max_examples=settings().max_examples // 5, report_multiple_bugs=False)

# Norms after, both and before; grouped keys, windows, caps and biases; both routes.
MODELS = st.tuples(
    st.sampled_from(["olmo3", "gemma2", "llama", "gpt2"]), st.sampled_from(["auto", "general"])
)
SHORTEST = 3
TOKENS = st.integers(2, 6)  # so few that tokens repeat, and prompts part late
LAYERS = st.integers(1, DEPTH)
INDICES = st.integers(-SHORTEST, SHORTEST - 1)
# Half are at the end, since an early edit leaves prompts no start to share.
PLACES = st.just(-1) | st.sampled_from(
    [-1, 0, 1, -2, [2, 0], [-1, -3], slice(1, 3), "all", "generated"]
)
VECTORS = st.integers(0, 5).map(lambda seed: np.random.default_rng(seed).normal(size=(2, WIDTH)))
SOURCES = st.lists(TOKENS, min_size=SHORTEST, max_size=6)
TARGETS = st.sampled_from(
    [7, lfr.Contrast(8, 9), lfr.AnyOf([5, 6, 7]), lfr.Contrast(lfr.AnyOf([3, 4]), 9)]
)


@st.composite
def prompt_lists(draw):
    """Of mixed lengths. Most share a start that is long enough to be run only once."""
    start = random_ids(draw(st.sampled_from([40, 36, 0])))
    tails = draw(st.lists(st.lists(TOKENS, min_size=SHORTEST, max_size=6), min_size=2, max_size=3))
    return [start + tail for tail in tails] + draw(st.lists(SOURCES, max_size=1))


@st.composite
def write_edit(draw, layer):
    part, position = draw(st.sampled_from(["attention", "mlp", "layer"])), draw(PLACES)
    head = draw(st.none() | st.integers(0, HEADS - 1)) if part == "attention" else None
    where = {"position": position, "head": head, "propagate": draw(st.booleans())}
    kind = draw(st.sampled_from(["zero", "mean", "patch", "sources"]))
    if kind == "sources":
        sources = draw(st.sampled_from([0, [0, 1], [2, 0]]))
        return lfr.Ablate(layer, "attention", position=position, head=head, sources=sources)
    if kind == "patch" and position != "all":
        return lfr.Patch(layer, draw(SOURCES), part=part, **where)
    mean = draw(st.lists(SOURCES, min_size=1, max_size=2)) if kind == "mean" else None
    return lfr.Ablate(layer, part, mean=mean, **where)


@st.composite
def state_edit(draw, layer):
    kind, position, pair = draw(st.integers(0, 4)), draw(PLACES), draw(VECTORS)
    if kind == 4:
        return lfr.Noise(layer, 0.5, position=position, seed=draw(st.integers(0, 1)))
    if kind == 0 and position != "all":
        return lfr.Patch(layer, draw(SOURCES), position=position)
    if kind == 1:
        return lfr.Remove(layer, pair, position=position)
    if kind == 2:
        return lfr.Swap(layer, *pair, position=position)
    return lfr.Add(layer, pair[0], position=position)


@st.composite
def inner_edit(draw):
    """One that acts within a part. Only these may share a layer with any other."""
    kind, layer, position = draw(st.integers(0, 2)), draw(LAYERS), draw(PLACES)
    if kind == 0 and position not in (0, [2, 0], [-1, -3]):  # which would have nothing left to read
        return lfr.Mask(
            layer, 0, position=position, head=draw(st.none() | st.integers(0, HEADS - 1))
        )
    if kind == 1 and position != "all":
        return lfr.Patch(layer, draw(SOURCES), part="mlp", neuron=[2, 11], position=position)
    return lfr.Ablate(layer, "mlp", neuron=[0, 5, 30], position=position)


@st.composite
def edit_lists(draw):
    writes = draw(st.lists(LAYERS, max_size=2, unique=True))
    states = draw(st.lists(st.integers(0, DEPTH), max_size=2, unique=True))
    edits = [draw(write_edit(k)) for k in writes] + [draw(state_edit(k)) for k in states]
    with_sources = [edit.layer for edit in edits if getattr(edit, "sources", None) is not None]
    inner = draw(st.lists(inner_edit(), max_size=1))
    edits += [each for each in inner if each.layer not in with_sources]
    return draw(st.permutations(edits))


@st.composite
def edited_prompts(draw):
    """One prompt under an edit of each layer in turn, or several under their own or the same."""
    sequences, kind = draw(prompt_lists()), draw(st.sampled_from(["swept", "own", "shared"]))
    if kind == "swept":
        return [lfr.Prompt(sequences[0], edits=[draw(write_edit(k))]) for k in (1, 2, 3)]
    shared = draw(edit_lists()) if kind == "shared" else None
    return [lfr.Prompt(ids, edits=shared or draw(edit_lists())) for ids in sequences]


def sets_of(target):
    sides = [target.token, target.against] if isinstance(target, lfr.Contrast) else [target]
    return [list(side.tokens) if isinstance(side, lfr.AnyOf) else [side] for side in sides]


def value_of(model, x, target):
    """A centred logit, or a contrast's difference."""
    sides = [reference.coefficients(model, x)[..., ids].logsumexp(-1) for ids in sets_of(target)]
    return sides[0] - sum(sides[1:])


def close(found, expected):
    assert_allclose(found, expected, atol=1e-3, rtol=1e-3)


@given(MODELS, edited_prompts(), st.sampled_from([-1, [-1, 1], [2, 0], "all"]), TARGETS)
@few
def test_readings_under_edits(which, prompts, positions, target):
    (frame, model), track = calibrated(*which), [lfr.AnyOf(ids) for ids in sets_of(target)]
    options = {"methods": "logit,order1,quick", "positions": positions, "track": track}
    for prompt, found in zip(prompts, frame.compare_many(prompts, **options), strict=True):
        for method, alone in frame.compare(prompt, **options).items():
            close(found[method].tracked_coefficient, alone.tracked_coefficient)
        ids, at = prompt.text, positions_of(positions, len(prompt.text), len(prompt.text))
        states, logits = reference.run(model, ids, hooks_for(model, ids, prompt.edits))
        sides = found["logit"].tracked_coefficient
        close(sides[..., 0] - sides[..., 1:].sum(-1), value_of(model, states[:, 0, at], target))
        close(found["order1"].output_probs, logits[0, at].softmax(-1).topk(5).values)


@given(MODELS, edited_prompts(), st.lists(TOKENS, min_size=1, max_size=3), INDICES)
@few
def test_scores_and_states_under_edits(which, prompts, answer, position):
    frame, model = calibrated(*which)
    scores = frame.score_many(prompts, answer=answer, method="logit")
    kept = frame.states(prompts, position=position)
    for prompt, score, found in zip(prompts, scores, kept, strict=True):
        close(score.log_probability, frame.score(prompt, answer, method="logit").log_probability)
        ids, length = prompt.text + answer, len(prompt.text)
        states, logits = reference.run(model, ids, hooks_for(model, ids, prompt.edits, length))
        by_token = logits[0, length - 1 : -1].log_softmax(-1)[range(len(answer)), answer]
        close(score.output_log_probability, by_token.sum())
        close(found, states[:, 0, position % length])


@given(MODELS, SOURCES, edit_lists())
@few
def test_a_generation_under_edits_and_its_reading(which, ids, edits):
    frame, model = calibrated(*which)
    reply = frame.generate(ids, edits=edits, max_new_tokens=3)
    whole = ids + reply.ids.tolist()
    logits = reference.run(model, whole, hooks_for(model, whole, edits, len(ids)))[1][
        0, len(ids) - 1 : -1
    ]
    close(logits[range(len(logits)), reply.ids.tolist()], logits.amax(-1))
    reading = frame.read(reply, method="logit", positions="generated", edits=edits[::-1])
    close(reading.output_probs, logits.softmax(-1).topk(5).values)


@given(MODELS, prompt_lists(), st.data())
@few
def test_attributions_patchings_and_ledgers(which, sequences, data):
    frame, model = calibrated(*which)
    position, layer = data.draw(INDICES), data.draw(LAYERS)
    part, head = (
        data.draw(st.sampled_from(["attention", "mlp"])),
        data.draw(st.integers(0, HEADS - 1)),
    )
    prompts = [lfr.Prompt(ids, target=data.draw(TARGETS)) for ids in sequences]
    source = sequences[0][:-SHORTEST] + data.draw(SOURCES)
    calls = {
        "attribute": ("head_effects", {"order": "inf", "position": position, "heads": True}),
        "patch": (
            "effects",
            {"source": source, "part": part, "positions": position, "layers": layer},
        ),
        "ledger": ("sources", {"position": position}),
    }
    found = {}
    for name, (field, options) in calls.items():
        found[name] = getattr(frame, f"{name}_many")(prompts, **options)
        alone = getattr(frame, name)(prompts[-1], **options)
        close(getattr(found[name][-1], field), getattr(alone, field))
    for prompt, attribution, patching, book in zip(prompts, *found.values(), strict=True):

        def value(hooks, at, prompt=prompt):
            return value_of(
                model, reference.run(model, prompt.text, hooks)[0][-1, 0, at], prompt.target
            )

        write = reference.write(model, prompt.text, layer, "attention", head)[position]
        removed = value([reference.on_state(model, layer, shift(position, -write))], position)
        close(attribution.head_effects[layer - 1, head], value([], position) - removed)
        hooks = hooks_for(
            model, prompt.text, [lfr.Patch(layer, source, part=part, position=position)]
        )
        close(patching.effects[0, 0], value(hooks, -1) - value([], -1))
        log_probs = reference.run(model, prompt.text)[1][0, position].log_softmax(-1)
        sides = torch.stack([log_probs[ids].logsumexp(-1) for ids in sets_of(prompt.target)])
        close(book.base, sides[0] - sides[1:].sum())
    by_other_route = calibrated(which[0], "auto" if which[1] == "general" else "general")[0]
    close(found["ledger"][0].sources, by_other_route.ledger(prompts[0], position=position).sources)


@given(MODELS, prompt_lists(), st.lists(edit_lists(), min_size=1, max_size=3), TARGETS)
@few
def test_sweeps(which, sequences, lists, target):
    frame, model = calibrated(*which)

    def variants(ids):
        return dict(enumerate([*lists, [lfr.Keep({"0.1": -1, "2.0": "all"}, source=ids[::-1])]]))

    for ids, found in zip(
        sequences, frame.sweep_many(sequences, variants, target=target), strict=True
    ):
        for edits, swept in zip(variants(ids).values(), found.values, strict=True):
            log_probs = reference.run(model, ids, hooks_for(model, ids, edits))[1][
                0, -1
            ].log_softmax(-1)
            sides = [log_probs[members].logsumexp(-1) for members in sets_of(target)]
            close(swept, sides[0] - sum(sides[1:]))


@given(MODELS, prompt_lists(), edit_lists(), TARGETS, st.data())
@few
def test_studies_of_an_edited_model(which, sequences, edits, target, data):
    frame, model = calibrated(*which)
    layer, head = data.draw(st.integers(1, DEPTH - 1)), data.draw(st.integers(0, HEADS - 1))
    # This hook of Swap knows no other pass. test_any_call_under_any_edits has one that does.
    edits = [edit for edit in edits if edit.layer != layer and not isinstance(edit, lfr.Swap)]
    prompts = [lfr.Prompt(ids, source=ids[::-1], target=target, edits=edits) for ids in sequences]
    patchings = frame.patch_many(prompts, part="attention", layers=layer, positions=-2)
    attributions = frame.attribute_many(prompts, order="inf", heads=True)
    for ids, patching, attribution in zip(sequences, patchings, attributions, strict=True):

        def value(more, ids=ids):
            return value_of(
                model,
                reference.run(model, ids, hooks_for(model, ids, edits + more))[0][-1, 0, -1],
                target,
            )

        close(
            patching.effects[0, 0],
            value([lfr.Patch(layer, ids[::-1], part="attention", position=-2)]) - value([]),
        )
        patched = lfr.Patch(layer, ids[::-1], part="attention", head=head, propagate=False)
        close(attribution.head_effects[layer - 1, head], value([]) - value([patched]))
    close(frame.attention_many(prompts)[-1].weights, frame.attention(prompts[-1]).weights)
    heads = (
        [] if which == ("gpt2", "general") else [f"{DEPTH - 1}.{head}.{letter}" for letter in "qkv"]
    )
    to = data.draw(st.lists(st.sampled_from([*heads, f"{DEPTH - 1}.mlp"]), min_size=1, unique=True))
    ids, through = sequences[-1], data.draw(st.booleans())
    found = frame.paths(ids, source=ids[::-1], target=target, to=to, through_mlps=through)
    x = patched_state(model, ids, ids[::-1], (layer, head), to, through)
    close(found.head_effects[layer - 1, head], value_of(model, x, target) - found.base)


def attention_layers(edit):
    """Those whose attention it sets or masks. Two such edits in one layer may conflict."""
    if isinstance(edit, lfr.Keep):
        return list(range(1, DEPTH + 1))
    is_attention = isinstance(edit, lfr.Mask) or getattr(edit, "part", "") in ("attention", "layer")
    return np.atleast_1d(edit.layer).tolist() if is_attention else []


@st.composite
def edits_of_every_form(draw):
    edits, taken = [], set()
    for name in draw(st.lists(st.sampled_from(list(EDITS)), min_size=2, max_size=4, unique=True)):
        if taken.isdisjoint(layers := attention_layers(EDITS[name])):
            edits.append(EDITS[name])
            taken.update(layers)
    return edits


SEVEN_TOKENS = st.lists(TOKENS, min_size=7, max_size=7)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
@given(MODELS, SEVEN_TOKENS, edits_of_every_form(), st.booleans())
@few
def test_any_call_under_any_edits(call, which, ids, edits, is_sandboxed):
    frame, model = calibrated(*which)
    with sandboxed() if is_sandboxed else nullcontext():
        call(frame, Edited(model, ids, edits))


# The share of a result's size by which the layers' own rounding may move it. In these tiny models
# transformers' own logits are usually off by 4 of these steps, and a few by three times that.
ROUNDING = {dtype: 20 * torch.finfo(dtype).eps for dtype in (torch.bfloat16, torch.float16)}
HALVES = st.sampled_from(list(ROUNDING))


def close_in_half(found, expected, dtype, size=1.0):
    """By the root mean square, since one cell may be sensitive. ``size`` is that of a logit."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (np.isnan(found) == np.isnan(expected)).all()
    error = np.sqrt(np.nanmean(np.square(found - expected)))
    assert error <= ROUNDING[dtype] * max(size, np.sqrt(np.nanmean(np.square(expected))))


@given(MODELS, HALVES, edited_prompts(), st.sampled_from([-1, "all"]), TARGETS)
@few
def test_readings_in_half_precision(which, dtype, prompts, positions, target):
    half, whole, _ = in_half(*which, dtype)
    track = [lfr.AnyOf(ids) for ids in sets_of(target)]
    options = {"methods": "logit,native", "positions": positions, "track": track}
    pairs = zip(*(frame.compare_many(prompts, **options) for frame in (half, whole)), strict=True)
    for found, expected in pairs:
        for method in found:
            close_in_half(
                found[method].tracked_coefficient, expected[method].tracked_coefficient, dtype
            )
        assert found["native"].kl[-1].max() < 1e-6, "the last layer's reading is the output itself"


@given(MODELS, HALVES, prompt_lists(), st.lists(edit_lists(), min_size=1, max_size=3), TARGETS)
@few
def test_sweeps_in_half_precision(which, dtype, sequences, lists, target):
    half, _, model = in_half(*which, dtype)
    found = half.sweep_many(sequences, dict(enumerate(lists)), target=target)
    for ids, sweep in zip(sequences, found, strict=True):
        expected = []
        for edits in ([], *lists):
            logits = reference.run(model, ids, hooks_for(model, ids, edits))[1][0, -1]
            sides = [logits.log_softmax(-1)[members].logsumexp(-1) for members in sets_of(target)]
            expected.append(float(sides[0] - sum(sides[1:])))
        close_in_half(sweep.effects, np.subtract(expected[1:], expected[0]), dtype, 2.0)
        assert 0 < sweep.noise < 2 * ROUNDING[dtype]


@given(MODELS, HALVES, prompt_lists(), edit_lists(), TARGETS, st.data())
@few
def test_studies_in_half_precision(which, dtype, sequences, edits, target, data):
    half, whole, _ = in_half(*which, dtype)
    prompts = [lfr.Prompt(ids, source=ids[::-1], target=target, edits=edits) for ids in sequences]
    name, options = data.draw(
        st.sampled_from(
            [
                ("attribute", {"order": "inf", "heads": True}),
                ("attribute", {"order": "inf", "heads": True, "propagate": True}),
                ("attribute", {"method": "direct", "heads": True}),
                ("patch", {"part": "attention", "heads": True, "positions": [-3, -1]}),
                ("paths", {"to": "output"}),
                ("paths", {"to": f"{DEPTH - 1}.mlp", "through_mlps": True}),
            ]
        )
    )
    both = (getattr(frame, f"{name}_many")(prompts, **options) for frame in (half, whole))
    for found, expected in zip(*both, strict=True):
        close_in_half(found.head_effects, expected.head_effects, dtype)
        assert expected.noise == 0 <= found.noise < 2 * ROUNDING[dtype]


@given(MODELS, HALVES, SEVEN_TOKENS, edits_of_every_form())
@few
def test_streams_through_edited_layers_in_half_precision(which, dtype, ids, edits):
    options = {"order": "inf", "edits": edits, "layers": [1, 2]}
    readings, readouts, changes = [], [], []
    for frame in in_half(*which, dtype)[:2]:
        readings.append(frame.read(ids, track=[5], through_edits=True, **options).coefficient(5))
        readouts.append(frame.readout(ids, [5], **options).vectors)
        changes.append(frame.attribute(ids, target=5, order="inf", edits=edits).effects)
    for found, expected in (readings, changes):
        close_in_half(found, expected, dtype)
    close_in_half(*readouts, dtype, size=np.abs(readouts[1]).max())


@given(MODELS, HALVES, SOURCES, edit_lists())
@few
def test_a_generation_in_half_precision(which, dtype, ids, edits):
    half, _, model = in_half(*which, dtype)
    reply = half.generate(ids, edits=edits, max_new_tokens=3)
    whole = ids + reply.ids.tolist()
    logits = reference.run(model, whole, hooks_for(model, whole, edits, len(ids)))[1][
        0, len(ids) - 1 : -1
    ]
    close_in_half(logits[range(len(logits)), reply.ids.tolist()], logits.amax(-1), dtype)
