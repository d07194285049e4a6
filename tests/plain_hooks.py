"""Activations, patches of values and diffs by plain hooks, and checks of any frame against them."""

import copy

import numpy as np
import reference
import torch
from every_call import close
from hooked_edits import down_projection, on_input
from reference import on_output, on_state
from tiny_models import DEPTH, VOCABULARY, WIDTH, random_ids

import lexframe_remote as lfr

PROMPTS = [random_ids(length, seed) for seed, length in enumerate((9, 4, 13))]
WRITES = ["embedding", "1.state", "3.state", "1.2", "1.0", "2.attention", "0.mlp", "3.mlp"]
NEURONS = ["2.neurons", "2.mlp.7"]


def names_for(model):
    return WRITES + ([] if model.config.model_type == "mixtral" else NEURONS)


def hooked(model, ids, name):
    """[position, ...]"""
    block, part, *neuron = ["-1", "state"] if name == "embedding" else name.split(".")
    layer = int(block) + 1
    if part == "state":
        return reference.run(model, ids)[0][layer, 0]
    if part == "neurons" or neuron:
        neurons = reference.seen(model, ids, down_projection(model, layer))[0].view(len(ids), -1)
        return neurons[:, int(neuron[0])] if neuron else neurons
    if part.isdigit():
        return reference.write(model, ids, layer, "attention", int(part))
    return reference.write(model, ids, layer, part)


def setting(model, ids, name, positions, values):
    """A hook that puts these values in that place."""
    block, part, *neuron = ["-1", "state"] if name == "embedding" else name.split(".")
    layer, values = int(block) + 1, torch.as_tensor(values, dtype=torch.float32)
    old = hooked(model, ids, name)[positions] if part.isdigit() else None

    def put(x):
        x = x.clone()
        if neuron:
            x[0, positions, int(neuron[0])] = values
        else:
            x[0, positions] = values if old is None else x[0, positions] - old + values
        return x

    if part == "state":
        return on_state(model, layer, put)
    if part == "neurons" or neuron:
        return on_input(down_projection(model, layer), put)
    writer = reference.writer(model, layer, "mlp" if part == "mlp" else "attention")
    return on_output(writer, lambda _, x: put(x))


def changed_copy(model, layers=range(1, DEPTH + 1), head=True, size=0.05):
    """As if those layers were tuned."""
    other, random = copy.deepcopy(model), torch.Generator().manual_seed(5)
    modules = [reference.blocks(other)[layer - 1] for layer in layers]
    modules += [reference.final_norm(other)] if head else []
    for weight in (each for module in modules for each in module.parameters()):
        weight.data += size * torch.randn(weight.shape, generator=random).to(weight)
    return other


def kl(log_true, log_other):
    return (log_true.exp() * (log_true - log_other)).sum(-1)


def records(frame, model):
    names = names_for(model)
    true = {name: [hooked(model, ids, name) for ids in PROMPTS] for name in names}
    last, every = (frame.activations(PROMPTS, names, position=at) for at in (-1, "all"))
    pooled = frame.activations(PROMPTS, names, position="1:", pool="mean")
    assert list(last) == names
    for name in names:
        close(last[name], torch.stack([each[-1] for each in true[name]]))
        close(pooled[name], torch.stack([each[1:].mean(0) for each in true[name]]))
        for found, expected in zip(every[name], true[name], strict=True):
            assert found.shape == expected.shape
            close(found, expected)
    for found, ids in zip(frame.logits(PROMPTS, position=[2, 0]), PROMPTS, strict=True):
        close(found, reference.run(model, ids)[1][0, [2, 0]])


def finds_examples(frame, model):
    names = [name for name in ("2.mlp.7", "1.2") if name in names_for(model)]
    vectors = np.random.default_rng(0).normal(size=(2, WIDTH)).astype("f")
    of_names = frame.examples(PROMPTS, names, top=4, context=2)
    of_vectors = frame.examples(PROMPTS, vectors, layer=2, top=4, context=2)
    activities = [
        [each if each.dim() == 1 else each.norm(dim=-1) for each in true]
        for true in ([hooked(model, ids, name) for ids in PROMPTS] for name in names)
    ]
    activities += [
        [hooked(model, ids, "1.state") @ torch.tensor(v) for ids in PROMPTS] for v in vectors
    ]
    rows = [(found, row) for found in (of_names, of_vectors) for row in range(len(found.names))]
    for (found, row), activity in zip(rows, activities, strict=True):
        places = [(float(v), i, t) for i, text in enumerate(activity) for t, v in enumerate(text)]
        values, texts, positions = zip(*sorted(places, reverse=True)[:4], strict=True)
        close(found.values[row], values)
        assert found.texts[row].tolist() == list(texts)
        assert found.positions[row].tolist() == list(positions)
        padded = torch.nn.functional.pad(activity[texts[0]], (2, 2), value=torch.nan)
        close(found.context_values[row, 0], padded[positions[0] : positions[0] + 5])


def patches_values_and_models(frame, model, other_frame, other):
    """A sweep's variants and a batch of prompts go in one request each."""
    ids, source, at = PROMPTS[0], PROMPTS[2], [6, 2]
    variants, hooks = {}, []
    for name in names_for(model):
        theirs, of_source = (hooked(other, each, name) for each in (ids, source))
        edits = [
            (lfr.Patch(name, values=theirs[at], position=at), at, theirs[at]),
            (lfr.Patch(name, values=theirs[3], position="all"), slice(None), theirs[3]),
            (lfr.Patch(name, model=other_frame, position="all"), slice(None), theirs),
            (lfr.Patch(name, source, model=other_frame), -1, of_source[-1]),
        ]
        for edit, positions, values in edits:
            variants[len(variants)] = edit
            hooks.append(setting(model, ids, name, positions, values))
    true = torch.stack([reference.run(model, ids, [hook])[1][0, -1] for hook in hooks])
    close(frame.sweep(ids, variants, target=5).values, true.log_softmax(-1)[:, 5])
    close(frame.logits([lfr.Prompt(ids, edits=[each]) for each in variants.values()]), true)


def diffs(frame, model, other_frame, other, method="order0"):
    found = frame.diff_many(other_frame, PROMPTS, method=method, positions=[-1, 2], top_k=3)
    for diff, ids in zip(found, PROMPTS, strict=True):
        (x, logits), (y, other_logits) = (reference.run(each, ids) for each in (model, other))
        ours, theirs = (
            readings(*each, method)[:, [-1, 2]]
            for each in ((frame, model, x[:, 0]), (other_frame, other, y[:, 0]))
        )
        assert_diff_of(diff, x[:, 0, [-1, 2]], y[:, 0, [-1, 2]], ours, theirs)
        wanted = other_logits[0, [-1, 2]].log_softmax(-1)
        patched = [
            reference.run(model, ids, [on_state(model, k, lambda _, k=k, y=y: y[k])])[1]
            for k in range(DEPTH + 1)
        ]
        left = kl(wanted, torch.stack(patched)[:, 0, [-1, 2]].log_softmax(-1))
        whole = kl(wanted, logits[0, [-1, 2]].log_softmax(-1))
        assert whole.min() > 1e-3
        close(diff.output_kl, whole, 1e-5)
        close(diff.recovered, 1 - left.sum(1) / whole.sum())


def readings(frame, model, states, method):
    """Probabilities [layer, position, V], by the logit lens or an order."""
    if method != "logit":
        order, calibration = int(method[-1]), frame.calibration
        carried = (
            reference.transport(model, states, k, order, calibration) for k in range(len(states))
        )
        states = torch.stack(list(carried))
    return reference.probabilities(model, states)


def assert_diff_of(diff, x, y, ours, theirs):
    """From the two models' states and probabilities, each [layer, position, ...]."""
    close(diff.cosine, torch.cosine_similarity(x, y, dim=-1), 1e-4)
    close(diff.distance, (y - x).norm(dim=-1) / x.norm(dim=-1), 1e-4)
    close(diff.kl, kl(theirs.log(), ours.log()), 2e-4)
    change = theirs - ours if diff.rank_by == "probability" else theirs.log() - ours.log()
    assert change.shape[-1] == VOCABULARY
    for ids, changes, largest in (
        (diff.rising_ids, diff.rising_change, True),
        (diff.falling_ids, diff.falling_change, False),
    ):
        close(changes, change.topk(ids.shape[-1], largest=largest).values, 1e-4)
        close(changes, change.gather(-1, torch.tensor(ids)), 1e-4)
