"""Substitution, swept: put a source's state or write in one place, and finish the model.

A variant changes one position, so it runs only the rows from there on, over the true prefix. Under
edits, or with a window of layers, it is a whole sequence in the model's own pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from ..budget import STREAM_OVER_PREFIX
from ..network import Network
from ..passes.activations import Activations
from ..passes.edited import studied_pass
from ..passes.observing import wanted_pass
from ..passes.variants import last_states, set_step
from ..rows import Rows, spans
from ..targets import Targets, divergence
from ..transport.methods import final_states, native
from ..transport.reruns import rerun
from ..writes import at_place, writes_of_heads

if TYPE_CHECKING:
    from ..passes.steps import EditStep, Place, PlacePart
    from ..targets import OfTargets
    from ..types import PatchPart, TargetSets, Work

    # From final states [n, d] and their sequences, the change in the target and the KL: [n, 2].
    Measure = Callable[[torch.Tensor, list[int]], torch.Tensor]

    class Patched(OfTargets):
        # [layer, variant, N]. The variants are the part, then each head if asked.
        effects: torch.Tensor
        kl: torch.Tensor
        base: torch.Tensor  # [B]
        source: torch.Tensor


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
    other = yield from studied_pass(network, {**wanted, "sequences": sources}, source_edits)
    activations = yield from studied_pass(network, wanted, edits)
    last = activations.last_rows()
    targets = Targets(network, activations, sets, last)
    logits = network.logits(last.take(activations.states[network.depth]))
    base = targets.from_logits(logits, targets.each)
    log_base = network.log_probabilities(logits)

    def measure(finals: torch.Tensor, owners: list[int]) -> torch.Tensor:
        logits = network.logits(finals)
        change = targets.from_logits(logits, targets.each[owners]) - base[owners]
        return torch.stack(
            [change, divergence(log_base[owners], network.log_probabilities(logits))], 1
        )

    passes, places = (activations, other), (Rows(positions), Rows(source_positions))
    if edits or source_edits or any(len(window) > 1 for window in windows):
        measured = yield from _by_variants(network, passes, places, windows, part, heads, measure)
    else:
        measured = yield from _by_rows(network, passes, places, layers, part, heads, measure)
    source = targets.from_states(other.last_rows().take(other.states[network.depth]), targets.each)
    effects, kl = measured.unbind(-1)
    return {
        **(yield from targets.judged(activations)),
        "effects": effects,
        "kl": kl,
        "base": base,
        "source": source,
    }


def _by_variants(
    network: Network,
    passes: tuple[Activations, Activations],
    rows: tuple[Rows, Rows],
    windows: list[list[int]],
    part: PatchPart,
    heads: bool,
    measure: Measure,
) -> Work[torch.Tensor]:
    """[layer, variant, N, 2]. A patch comes after the edits of its place, and so replaces them."""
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
    if changes:
        found = yield from last_states(network, activations, changes, measure)
        measured[tuple(torch.tensor(cells).T)] = found.cpu()
    return measured


def _by_rows(
    network: Network,
    passes: tuple[Activations, Activations],
    pairs: tuple[Rows, Rows],
    layers: list[int],
    part: PatchPart,
    heads: bool,
    measure: Measure,
) -> Work[torch.Tensor]:
    """The same."""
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
    network.expect(sum(network.depth - layer for at, _ in work for layer in layers[at]))
    for at, group in work:
        chosen, variant = map(list, zip(*group, strict=True))
        onward = [list(range(places[n][1], len(sequences[places[n][0]]))) for n in chosen]
        rows = Rows(onward, [places[n][0] for n in chosen])
        finals = yield from _finish(
            network, activations, layers[at], rows, new[at, variant, chosen]
        )
        finals, owners = finals.flatten(0, 1), rows.sources * len(finals)
        chunks = spans(len(finals), network.budget.head_rows)
        pieces = [measure(finals[some], owners[some]) for some in chunks]
        measured[at, variant, chosen] = torch.cat(pieces).view(-1, len(group), 2)
    return measured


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


def _finish(
    network: Network, activations: Activations, starts: list[int], rows: Rows, new: torch.Tensor
) -> Work[torch.Tensor]:
    """Each variant's last state, [S, variant, d]. A variant is a sequence of ``rows``."""
    if rows.most == 1:  # a lone row reads the true prefix as it is, so none needs a copy
        owners = sorted(set(rows.sources))
        order = sorted(range(rows.count), key=rows.sources.__getitem__)
        ends = Rows(
            [[len(activations.sequences[b]) - 1] * rows.sources.count(b) for b in owners], owners
        )
        finals = yield from final_states(native(network), activations, starts, ends, new[:, order])
        return finals[:, torch.tensor(order).argsort()]

    def begin(start: int) -> torch.Tensor:
        x = rows.take(activations.states[start])
        x[rows.index("slot", x) == 0] = new[starts.index(start)].to(x)
        return x

    each = len(rows.positions) * max(rows.most, rows.length // STREAM_OVER_PREFIX)
    pieces = []
    for at in spans(len(starts), network.budget.stream_rows() // each):
        pieces.append(
            (yield from rerun(network, activations, starts[at], rows, begin, only_last=True))
        )
    return torch.cat(pieces)
