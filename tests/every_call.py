"""Each call of a frame under some edits, held to plain hooks. Any frame will do, hosted too."""

from unittest import mock

import numpy as np
import reference
import torch
from hooked_edits import down_projection, shift
from numpy.testing import assert_allclose
from reference import on_output, on_state
from tiny_models import DEPTH, VOCABULARY, WIDTH, random_ids

import lexframe_remote as lfr
from lexframe_remote.engine.programs import ledger

IDS, SOURCE, THIRD = (random_ids(7, seed) for seed in range(3))
TARGET = lfr.Contrast(5, 6)
VECTORS = np.random.default_rng(0).normal(size=(3, WIDTH))
# Each kind in each of its forms. All act above layer 1, from which states are carried.
EDITS = {
    "an MLP": lfr.Ablate(3, "mlp", position=[3, -1]),
    "a layer's mean": lfr.Ablate(2, mean=[SOURCE, THIRD]),
    "attention": lfr.Ablate(3, "attention", position="all"),
    "a head": lfr.Ablate(3, "attention", head=1, position=[4, -1]),
    "a head, as a hook": lfr.Ablate(2, "attention", head=2, position="all", propagate=True),
    "neurons": lfr.Ablate(3, "mlp", neuron=[3, 17, 20], position="all"),
    "sources": lfr.Ablate(3, "attention", sources=[0, 4], position="all"),
    "a head's sources": lfr.Ablate(2, "attention", head=1, sources=[4, 6]),
    "sources, unseen": lfr.Ablate(3, "attention", sources=5, propagate=False),
    "a patched state": lfr.Patch(2, THIRD, position=4),
    "a patched head": lfr.Patch(3, THIRD, part="attention", head=0),
    "keep": lfr.Keep({"0.1": "all", "1.2": [4, -1], "3.0": -1}, mean=[SOURCE, THIRD]),
    "a mask": lfr.Mask([2, 3], [1, 5]),
    "a head's mask": lfr.Mask(3, [0, 4], position="all", head=2),
    "noise": lfr.Noise(2, 0.5, position=[4, -1]),
    "add": lfr.Add(3, by_position=VECTORS, position=[5, 1, -1]),
    "remove": lfr.Remove([2, 3], VECTORS[:2], position="all"),
    "swap": lfr.Swap([2, 3], *VECTORS[:2], position=[4, -1]),
}


def close(found, expected, atol=1e-3):
    assert_allclose(
        found, expected.detach() if torch.is_tensor(expected) else expected, atol=atol, rtol=2e-3
    )


def difference(model, x):
    logits = reference.uncapped_logits(model, x)
    return logits[..., 5] - logits[..., 6]


def carried(frame, edited, layer, order, change):
    """The last token's final state, once its state after a layer is changed."""
    moved = (
        edited.states[layer]
        + change * (torch.arange(len(edited.ids)) == len(edited.ids) - 1)[:, None]
    )
    return edited.transport(layer, order, frame.calibration, moved)[-1]


def value(edited, more=()):
    return difference(edited.model, edited.run(more)[0][-1, 0, -1])


def reads(frame, edited):
    options = {"layers": 1, "positions": "all", "top_k": VOCABULARY, "edits": edited.edits}
    found = frame.compare(
        edited.ids, methods="order0,order1,order2,native", through_edits=True, **options
    )
    for reading, order in zip(found.values(), (0, 1, 2, "inf"), strict=True):
        expected = reference.probabilities(
            edited.model, edited.transport(1, order, frame.calibration)
        )
        close(reference.whole_distribution(reading)[0], expected, 2e-4)
    assert found["native"].kl.max() < 1e-4
    unedited = reference.transport(edited.model, edited.states, 1, 1, frame.calibration)
    by_default = reference.whole_distribution(frame.read(edited.ids, **options))[0]
    close(by_default, reference.probabilities(edited.model, unedited), 2e-4)


def scores_sweeps_and_generates(frame, edited):
    ids, edits, (states, logits) = edited.ids, edited.edits, edited.run()
    close(frame.states([ids], edits=edits)[0], states[:, 0, -1])
    log_probs = logits[0, -1].log_softmax(-1)
    close(frame.sweep(ids, {0: edits}, target=5).values[0], log_probs[5])
    score = frame.score(ids, [5], order="inf", edits=edits, through_edits=True)
    close(score.log_probability, log_probs[5].expand(DEPTH + 1))
    close(log_probs[frame.generate(ids, edits=edits, max_new_tokens=1).ids[0]], log_probs.max())


def records(frame, edited):
    """In the last layer, whose neurons and MLP no edit sets."""
    model, seen = edited.model, []
    watchers = [
        on_output(down_projection(model, DEPTH), lambda neurons, _: seen.append(neurons[0])),
        on_output(reference.writer(model, DEPTH, "mlp"), lambda _, write: seen.append(write[0])),
    ]
    states, logits = edited.run(watchers)
    names, how = ["3.neurons", "3.mlp", "2.state"], {"position": "all", "edits": edited.edits}
    found = frame.activations([edited.ids], names, **how)
    for name, expected in zip(names, [*seen, states[3, 0]], strict=True):
        close(found[name][0], expected)
    close(frame.logits([edited.ids], **how)[0], logits[0])


def attributes(frame, edited):
    """A layer's write is what it adds before the edits of its state, of which some may survive."""
    model = edited.model
    whole = edited.states[1] - edited.state(1, edited.states[0])
    for order in (1, "inf"):
        found = frame.attribute(edited.ids, target=TARGET, order=order, edits=edited.edits)
        kept, lost = (carried(frame, edited, 1, order, each) for each in (0, -whole[-1]))
        close(found.effects[0, 0], difference(model, kept) - difference(model, lost))
    close(found.base, value(edited))
    direct = frame.attribute(edited.ids, target=TARGET, method="direct", edits=edited.edits)
    close(
        direct.embedding + direct.effects[:, 0].sum() + direct.bias + (direct.added or 0),
        found.base,
    )


def finds_directions(frame, edited):
    model, ids, edits = edited.model, edited.ids, edited.edits
    for order in (0, 1):
        change = torch.zeros(WIDTH, requires_grad=True)
        coefficient = reference.coefficients(model, carried(frame, edited, 1, order, change))[5]
        (gradient,) = torch.autograd.grad(coefficient, change)
        readout = frame.readout(ids, [5], layers=1, order=order, edits=edits).vectors[0, 0]
        close(readout, gradient, 0.02 * float(gradient.abs().max()) + 1e-4)
    if gradient.norm() > 1e-2:  # else an edit overwrites the state
        close(
            frame.basis(ids, [5], layers=1, edits=edits).vectors[0, 0] @ gradient.numpy(), 1, 0.03
        )


def reads_vectors(frame, edited):
    found = frame.read_vectors(
        VECTORS[2], layer=1, prompt=edited.ids, top_k=VOCABULARY, edits=edited.edits
    )
    move = (
        0.1
        * edited.states[1, -1].norm()
        * torch.tensor(VECTORS[2] / np.linalg.norm(VECTORS[2])).float()
    )
    before, after = (
        reference.coefficients(edited.model, carried(frame, edited, 1, 1, each))
        for each in (0, move)
    )
    close(found.promoted.change[0], (after - before)[found.promoted.ids[0].tolist()])


def steers(frame, edited):
    found = frame.steer(edited.ids, layer=1, direction="readout", edits=edited.edits)
    final = carried(frame, edited, 1, "inf", torch.tensor(found.edit.vector))
    close(found.probs[1], reference.probabilities(edited.model, final).topk(5).values)


def keeps_a_ledger(frame, edited):
    """With more midpoints than usual, so that the error is of the gradients alone."""
    with mock.patch.object(ledger, "MIDPOINTS", [(index + 0.5) / 40 for index in range(40)]):
        book = frame.ledger(edited.ids, target=5, edits=edited.edits)
    finals = torch.stack([edited.transport(k, 0, frame.calibration)[-1] for k in range(DEPTH + 1)])
    close(book.log_probability, reference.probabilities(edited.model, finals)[:, 5].log())
    assert np.nan_to_num(book.error).max() < 0.02 * max(1, np.abs(book.steps).max())


def patches(frame, edited):
    source = edited.ids[::-1]
    found = frame.patch(edited.ids, source=source, target=TARGET, layers=1, edits=edited.edits)
    new = reference.run(edited.model, source)[0][1, 0]
    for position in (1, -1):
        patch = on_state(
            edited.model, 1, shift(position, new[position] - edited.states[1, position])
        )
        close(found.effects[0, position], value(edited, [patch]) - value(edited))


def patches_paths(frame, edited):
    """From the first MLP to the query of head 2.1."""
    model, ids = edited.model, edited.ids
    attention = reference.attention(model, 3)
    if not hasattr(attention, "q_proj"):
        return
    found = frame.paths(ids, source=ids[::-1], target=TARGET, to="2.1.q", edits=edited.edits)
    own = []
    edited.run(
        [on_output(reference.writer(model, 1, "mlp"), lambda _, write: own.append(write[0]))]
    )
    change = reference.write(model, ids[::-1], 1, "mlp") - own[0]
    for layer in (1, 2):
        change = edited.state(layer, change) - edited.state(layer, 0 * change)
    queries = reference.first_of(attention, "q_norm", "q_proj")
    new = reference.seen(
        model, ids, queries, [on_state(model, 2, lambda _: (edited.states[2] + change)[None])]
    )[1]
    is_own = torch.arange(new.shape[-1]) * edited.heads // new.shape[-1] == 1
    patched = value(edited, [on_output(queries, lambda _, q: new.where(is_own, q))])
    close(found.mlp_effects[0], patched - value(edited))


def shows_attention(frame, edited):
    weights = []
    watchers = [
        lambda k=k: reference.attention(edited.model, k).register_forward_hook(
            lambda *given: weights.append(given[2][1][0])
        )
        for k in range(1, DEPTH + 1)
    ]
    edited.run(watchers)
    for edit in edited.edits:
        if isinstance(edit, lfr.Ablate) and edit.sources is not None:
            weights[edit.layer - 1] = weights[edit.layer - 1] * ~edited.links(edit)
    close(frame.attention(edited.ids, edits=edited.edits).weights, torch.stack(weights), 2e-3)


CALLS = [
    reads,
    scores_sweeps_and_generates,
    records,
    attributes,
    finds_directions,
    reads_vectors,
    steers,
    keeps_a_ledger,
    patches,
    patches_paths,
    shows_attention,
]
