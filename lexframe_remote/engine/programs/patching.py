"""Substitution, swept: put a source's state or write in one place, and finish the model.

A variant changes one position, so it runs only the rows from there on, over the true prefix.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..forward import Truth, wanted_pass
from ..layers.routes import open_layers
from ..network import Network
from ..reruns import rerun
from ..rows import Rows, spans
from ..scheduling import NATIVE, STREAM_OVER_PREFIX, Transport, rows_at_once, start_groups
from ..sharing import shared_pass
from ..targets import Targets, divergence, last_rows

if TYPE_CHECKING:
    from ..types import Answer, Work


def patch(
    network: Network,
    sequences: list[list[int]],
    sources: list[list[int]],
    positions: list[list[int]],
    source_positions: list[list[int]],
    layers: list[int],
    part: str,
    heads: bool,
    targets: list[list[list[int]]],
) -> Work[Answer]:
    """Effects and KL [layer, variant, N]. The variants are the part, then each head if asked."""
    states = range(max(layers[0] - 1, 0), network.depth + 1)
    written = [layer for layer in layers if layer > 0 and (heads or part != "state")]
    wanted = wanted_pass(sequences, states, written, written if heads else [])
    other = yield from shared_pass(network, {**wanted, "sequences": sources})
    truth = yield from shared_pass(network, wanted)
    last = last_rows(truth)
    aims, logits = (
        Targets(network, truth, targets, last),
        network.logits(last.take(truth.states[network.depth])),
    )
    base = aims.from_logits(logits, aims.each)
    log_base = network.log_probabilities(logits)

    here, there = Rows(positions), Rows(source_positions)
    new = yield from _substitutes(network, truth, other, layers, (here, there), part, heads)
    measured = torch.zeros(2, *new.shape[:3], device=base.device)
    places = [
        (b, *pair)
        for b, each in enumerate(positions)
        for pair in zip(each, source_positions[b], strict=True)
    ]
    # Where the source has the same tokens so far, it has the same states.
    changing = [
        n for n, (b, t, s) in enumerate(places) if sequences[b][: t + 1] != sources[b][: s + 1]
    ]
    counts = [len(sequences[b]) - t for b, t, _ in places]
    changing.sort(key=counts.__getitem__)
    first = int(layers[0] == 0)  # the embedding, which has no writes
    jobs = [(slice(first), int(part == "state")), (slice(first, None), new.shape[1])]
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
        finals = yield from _finish(network, truth, layers[at], rows, new[at, variant, chosen])
        finals, owners = finals.flatten(0, 1), aims.each[rows.sources * len(finals)]
        pieces = []
        for some in spans(len(finals), network.limits["head_rows"]):
            logits = network.logits(finals[some])
            change = aims.from_logits(logits, owners[some]) - base[owners[some]]
            kl = divergence(log_base[owners[some]], network.log_probabilities(logits))
            pieces.append(torch.stack([change, kl]))
        measured[:, at, variant, chosen] = torch.cat(pieces, dim=1).view(2, -1, len(group))
    effects, kl = measured
    return {
        "targets": aims.sets,
        "top": aims.top,
        "effects": effects,
        "kl": kl,
        "base": base,
        "source": aims.from_states(last_rows(other).take(other.states[network.depth]), aims.each),
    }


def _substitutes(
    network: Network,
    truth: Truth,
    other: Truth,
    layers: list[int],
    places: tuple[Rows, Rows],
    part: str,
    heads: bool,
) -> Work[torch.Tensor]:
    """Each layer's output at the patched positions, [layer, variant, position, d]."""
    here, there = places
    every_head = list(range(network.architecture["heads"])) if heads else []

    def change(name: str, layer: int) -> torch.Tensor:
        return there.take(other.writes[name][layer]) - here.take(truth.writes[name][layer])

    variants = {}
    for number in layers:
        x = here.take(truth.states[number])
        if part == "state":
            x = there.take(other.states[number])
        elif number > 0 and part != "attention":
            x = x + change("mlp", number) + (change("attention", number) if part == "layer" else 0)
        variants[number] = x.repeat(1 + len(every_head), 1, 1)  # the client blanks layer 0's writes

    # The rest of its layer sees a changed attention.
    redone = [number for number in layers if number > 0 and (heads or part == "attention")]
    for layer in (yield from open_layers(network, truth, redone, 1)):
        number = layer.number
        changes = [change("attention", number)[None]] if part == "attention" else []
        if heads:
            shares = other.head_writes(network, number, there, every_head)
            changes.append(shares - truth.head_writes(network, number, here, every_head))
        write = here.take(truth.writes["attention"][number]) + torch.cat(changes)
        before = here.take(truth.states[number - 1]).to(write).expand_as(write)
        variants[number][-len(write) :] = layer.finish_from_write(before, write, here)
    return torch.stack([variants[number].to(network.devices[network.depth]) for number in layers])


def _groups(
    network: Network, variants: list[tuple[int, int]], counts: list[int], length: int
) -> list[list[tuple[int, int]]]:
    """Of (place, variant), which come with the fewest rows first. Several rows hold a prefix."""
    groups: list[list[tuple[int, int]]] = []
    room = rows_at_once(network, 1)
    for variant in variants:
        count = counts[variant[0]]
        each = 1 if count == 1 else max(count, length // STREAM_OVER_PREFIX)
        if not groups or (len(groups[-1]) + 1) * each > room:
            groups.append([])
        groups[-1].append(variant)
    return groups


def _finish(
    network: Network, truth: Truth, starts: list[int], rows: Rows, new: torch.Tensor
) -> Work[torch.Tensor]:
    """Each variant's last state, [S, variant, d]. A variant is a sequence of ``rows``."""
    pieces = []
    if rows.most == 1:  # a lone row reads the true prefix as it is, so none needs a copy
        owners = sorted(set(rows.sources))
        order = sorted(range(rows.count), key=rows.sources.__getitem__)
        ends = Rows([[len(truth.sequences[b]) - 1] * rows.sources.count(b) for b in owners], owners)
        for at in start_groups(network, truth, starts, ends, [NATIVE]):
            transport = Transport(network, truth, starts[at], ends, [NATIVE], new[at, order])
            pieces.append((yield from transport.run())[NATIVE])
        return torch.cat(pieces)[:, torch.tensor(order).argsort()]

    def begin(start: int) -> torch.Tensor:
        x = rows.take(truth.states[start])
        x[rows.index("slot", x) == 0] = new[starts.index(start)].to(x)
        return x

    each = len(rows.positions) * max(rows.most, rows.length // STREAM_OVER_PREFIX)
    for at in spans(len(starts), rows_at_once(network, 1) // each):
        pieces.append((yield from rerun(network, truth, starts[at], rows, begin, only_last=True)))
    return torch.cat(pieces)
