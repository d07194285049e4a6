"""Substitution, swept: put a source's state or write in one place, and finish the model.

A variant changes one position, so it runs only the rows from there on, over the true prefix. Under
edits, or with a window of layers, it is a whole sequence in the model's own pass.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..budget import STREAM_OVER_PREFIX
from ..network import Network
from ..passes.activations import Activations
from ..passes.edited import studied_pass
from ..passes.nulls import noise_of, null_changes
from ..passes.observing import wanted_pass
from ..passes.variants import last_states, set_step
from ..rows import Rows
from ..targets import Targets
from ..writes import at_place, writes_of_heads
from .baselines import Baseline, CarriedBaselines

if TYPE_CHECKING:
    from ..passes.steps import EditStep, Place, PlacePart
    from ..targets import OfTargets
    from ..types import PatchPart, TargetSets, Work

    # [layer, variant, N, 2] for the change in the target and the KL, and each sequence's noise.
    Measured = tuple[torch.Tensor, torch.Tensor]

    class Patched(OfTargets):
        # [layer, variant, N]. The variants are the part, then each head if asked.
        effects: torch.Tensor
        kl: torch.Tensor
        base: torch.Tensor  # [B]
        source: torch.Tensor
        noise: torch.Tensor


def patch(
    network: Network,
    sequences: list[list[int]],
    sources: list[list[int]],
    positions: list[list[int]],
    source_positions: list[list[int]],
    layers: list[int],
    part: PatchPart,
    heads: bool,
    sets: list[TargetSets],
    windows: list[list[int]],
    edits: list[EditStep],
    source_edits: list[EditStep],
) -> Work[Patched]:
    """``windows`` has, for each of the ``layers``, those that are patched with it."""
    patched = sorted({layer for window in windows for layer in window})
    states = range(max(patched[0] - 1, 0), network.depth + 1)
    written = [layer for layer in patched if layer > 0 and (heads or part != "state")]
    wanted = wanted_pass(sequences, states, written, written if heads else [])
    is_windowed = any(len(window) > 1 for window in windows)
    wanted["is_baseline"] = by_variants = bool(edits or source_edits or is_windowed)
    other = yield from studied_pass(network, {**wanted, "sequences": sources}, source_edits)
    activations = yield from studied_pass(network, wanted, edits)
    last = activations.last_rows()
    targets = Targets(network, activations, sets, last)
    baseline = Baseline(targets, last.take(activations.states[network.depth]), targets.each)

    passes, places = (activations, other), (Rows(positions), Rows(source_positions))
    if by_variants:
        work = _by_variants(network, passes, places, windows, part, heads, baseline)
    else:
        work = _by_rows(network, passes, places, layers, part, heads, baseline)
    measured, noise = yield from work
    source = targets.from_states(other.last_rows().take(other.states[network.depth]), targets.each)
    effects, kl = measured.unbind(-1)
    return {
        **(yield from targets.judged(activations)),
        "effects": effects,
        "kl": kl,
        "base": baseline.values,
        "source": source,
        "noise": noise,
    }


def _by_variants(
    network: Network,
    passes: tuple[Activations, Activations],
    rows: tuple[Rows, Rows],
    windows: list[list[int]],
    part: PatchPart,
    heads: bool,
    baseline: Baseline,
) -> Work[Measured]:
    """A patch comes after the edits of its place, and so replaces them."""
    (activations, other), (here, there) = passes, rows
    places = [(b, t) for b, positions in enumerate(here.positions) for t in positions]
    parts: list[PlacePart] = ["attention", "mlp"] if part == "layer" else [part]
    every_head = range(network.architecture["heads"] if heads else 0)
    measured = torch.zeros(len(windows), 1 + len(every_head), len(places), 2)
    changes: list[tuple[int, list[EditStep]]] = []
    cells = []
    for row, window in enumerate(windows):
        layers = [layer for layer in window if layer > 0 or part == "state"]
        variants: list[list[Place]] = [
            [{"layer": layer, "part": each, "head": None} for layer in layers for each in parts]
        ]
        if heads and (layer := window[0]) > 0:
            own_heads = range(network.shape(layer)["heads"])
            variants += [[{"layer": layer, "part": "attention", "head": h}] for h in own_heads]
        for column, patched in enumerate(variants):
            values = [at_place(network, other, place, there) for place in patched]
            for n, (sequence, position) in enumerate(places if patched else ()):
                steps: list[EditStep] = [
                    set_step(each["layer"], each["part"], [position], value[n], each["head"])
                    for each, value in zip(patched, values, strict=True)
                ]
                changes.append((sequence, steps))
                cells.append((row, column, n))
    nulls, of_nulls = null_changes(network, activations, changes), torch.zeros(0)
    if changes:
        found = yield from last_states(network, activations, changes + nulls, baseline.measure)
        measured[tuple(torch.tensor(cells).T)] = found[: len(cells)].cpu()
        of_nulls = found[len(cells) :, 0]
    return measured, noise_of(of_nulls, [b for b, _ in nulls], len(here.positions))


def _by_rows(
    network: Network,
    passes: tuple[Activations, Activations],
    pairs: tuple[Rows, Rows],
    layers: list[int],
    part: PatchPart,
    heads: bool,
    baseline: Baseline,
) -> Work[Measured]:
    """A variant runs the rows from its position on."""
    (activations, other), last = passes, passes[0].last_rows()
    sequences, sources = activations.sequences, other.sequences
    new = yield from _substitutes(network, activations, other, layers, pairs, part, heads)
    measured = torch.zeros(*new.shape[:3], 2, device=new.device)
    places = [
        (b, *pair)
        for b, each in enumerate(pairs[0].positions)
        for pair in zip(each, pairs[1].positions[b], strict=True)
    ]
    # Where the source has the same tokens so far, it has the same states.
    changing = [
        n for n, (b, t, s) in enumerate(places) if sequences[b][: t + 1] != sources[b][: s + 1]
    ]
    counts = [len(sequences[b]) - t for b, t, _ in places]
    changing.sort(key=counts.__getitem__)
    first = layers.count(0)  # the embedding, which has no writes
    jobs = [(slice(first), 1 if part == "state" else 0), (slice(first, None), new.shape[1])]
    work = [
        (at, group)
        for at, variants in jobs
        if layers[at]
        for group in _groups(
            network, [(n, v) for n in changing for v in range(variants)], counts, last.length
        )
    ]
    carried = CarriedBaselines(activations, baseline, layers)
    yield from carried.make()
    network.expect(sum(network.depth - layer for at, _ in work for layer in layers[at]))
    for at, group in work:
        chosen, variant = map(list, zip(*group, strict=True))
        onward = [list(range(places[n][1], len(sequences[places[n][0]]))) for n in chosen]
        rows = Rows(onward, [places[n][0] for n in chosen])
        measured[at, variant, chosen] = yield from carried.measure(
            layers[at], rows, new[at, variant, chosen]
        )
    if not network.is_half():
        return measured, torch.zeros(len(sequences))
    true = torch.stack([pairs[0].take(activations.states[k]).to(new) for k in layers])
    measured[(new == true[:, None]).all(-1)] = 0  # nothing was changed
    noise = yield from carried.noise([places[n][:2] for n in sorted(changing)])
    return measured, noise


def _substitutes(
    network: Network,
    activations: Activations,
    other: Activations,
    layers: list[int],
    places: tuple[Rows, Rows],
    part: PatchPart,
    heads: bool,
) -> Work[torch.Tensor]:
    """Each layer's output at the patched positions, [layer, variant, position, d]."""
    here, there = places
    every_head = list(range(network.architecture["heads"])) if heads else []

    def change(name: str, layer: int) -> torch.Tensor:
        return there.take(other.writes[name][layer]) - here.take(activations.writes[name][layer])

    variants = {}
    for number in layers:
        x = here.take(activations.states[number])
        if part == "state":
            x = there.take(other.states[number])
        elif number > 0 and part != "attention":
            x = x + change("mlp", number) + (change("attention", number) if part == "layer" else 0)
        variants[number] = x.repeat(1 + len(every_head), 1, 1)  # the client blanks layer 0's writes

    # The rest of its layer sees a changed attention.
    redone = [number for number in layers if number > 0 and (heads or part == "attention")]
    for layer in (yield from network.route.layers(activations, redone, 1)):
        number = layer.number
        changes = [change("attention", number)[None]] if part == "attention" else []
        if heads:
            shares = writes_of_heads(network, other, number, there, every_head)
            changes.append(shares - writes_of_heads(network, activations, number, here, every_head))
        write = here.take(activations.writes["attention"][number]) + torch.cat(changes)
        before = here.take(activations.states[number - 1]).to(write).expand_as(write)
        variants[number][-len(write) :] = layer.finish_from_write(before, write, here)
    return torch.stack([variants[number].to(network.devices[network.depth]) for number in layers])


def _groups(
    network: Network, variants: list[tuple[int, int]], counts: list[int], length: int
) -> list[list[tuple[int, int]]]:
    """Of (place, variant), which come with the fewest rows first. Several rows hold a prefix."""
    groups: list[list[tuple[int, int]]] = []
    room = network.budget.stream_rows()
    for variant in variants:
        count = counts[variant[0]]
        each = 1 if count == 1 else max(count, length // STREAM_OVER_PREFIX)
        if not groups or (len(groups[-1]) + 1) * each > room:
            groups.append([])
        groups[-1].append(variant)
    return groups
