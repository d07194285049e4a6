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
from ..scheduling import row_bytes, start_groups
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
    other = yield wanted_pass(sources, states, written, written if heads else [])
    truth = yield wanted_pass(sequences, states, written, written if heads else [])
    last = last_rows(truth)
    aims, logits = (
        Targets(network, truth, targets, last),
        network.logits(last.take(truth.states[network.depth])),
    )
    base = aims.from_logits(logits, aims.each)
    log_base = network.log_probabilities(logits)

    here, there = Rows(positions), Rows(source_positions)
    new = yield from _substitutes(network, truth, other, layers, (here, there), part, heads)
    variants, new = new.shape[1], new.transpose(1, 2).flatten(1, 2)
    changed = [(b, t) for b, each in enumerate(positions) for t in each for _ in range(variants)]
    groups = spans(
        len(changed), network.limits["stream_bytes"] // (last.length * row_bytes(network))
    )
    network.expect(len(groups) * sum(network.depth - layer for layer in layers))
    columns = []
    for some in groups:
        onward = [list(range(t, len(sequences[b]))) for b, t in changed[some]]
        rows, pieces = Rows(onward, [b for b, _ in changed[some]]), []
        for at in start_groups(network, len(layers), rows, [1]):
            pieces.append((yield from _finish(network, truth, layers[at], rows, new[at, some])))
        finals, owners = torch.cat(pieces).flatten(0, 1), aims.each[rows.sources * len(layers)]
        measured = []
        for at in spans(len(finals), network.limits["head_rows"]):
            logits = network.logits(finals[at])
            change = aims.from_logits(logits, owners[at]) - base[owners[at]]
            kl = divergence(log_base[owners[at]], network.log_probabilities(logits))
            measured.append(torch.stack([change, kl]))
        columns.append(torch.cat(measured, dim=1).view(2, len(layers), -1))
    effects, kl = torch.cat(columns, dim=2).unflatten(2, (-1, variants)).transpose(2, 3)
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


def _finish(
    network: Network, truth: Truth, starts: list[int], rows: Rows, new: torch.Tensor
) -> Work[torch.Tensor]:
    """Each variant's last state, [S, variant, d]. A variant is a sequence of ``rows``."""
    lengths = torch.tensor([len(positions) for positions in rows.positions])
    last = lengths.cumsum(0) - 1

    def begin(start: int) -> torch.Tensor:
        x = rows.take(truth.states[start])
        x[last - lengths + 1] = new[starts.index(start)].to(x)
        return x

    return (yield from rerun(network, truth, starts, rows, begin))[:, last]
