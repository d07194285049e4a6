"""Substitution, swept: put a source's state or write in one place, and finish the model.

A variant changes one position, so it runs only the rows from there on, over the true prefix.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from ..forward import Truth, wanted_pass
from ..network import Network
from ..rows import Rows, spans, whole_rows
from ..scheduling import WORKING_COPIES, start_groups, true_prefix
from ..targets import coefficient, divergence, resolve_target


def patch(
    network: Network,
    ids: list[int],
    source: list[int],
    positions: list[int],
    source_positions: list[int],
    layers: list[int],
    part: str,
    heads: bool,
    target: list[int],
) -> Generator[Any, Truth, dict[str, Any]]:
    """Effects and KL [layer, variant, position]: the part, then each head if asked."""
    states = range(max(layers[0] - 1, 0), network.depth + 1)
    written = [layer for layer in layers if layer > 0 and (heads or part != "state")]
    other = yield wanted_pass([source], states, written, written if heads else [])
    truth = yield wanted_pass([ids], states, written, written if heads else [])
    target = resolve_target(network, truth, target, len(ids) - 1)
    base = network.logits(truth.states[network.depth][0, -1])
    log_base = network.log_probabilities(base)

    here, there = Rows([positions]), Rows([source_positions])
    new = torch.stack(
        [_substitutes(network, truth, other, layer, here, there, part, heads) for layer in layers]
    )
    changed = positions * new.shape[1]
    each = 4 * network.width * len(ids) * WORKING_COPIES
    columns = []
    for some in spans(len(changed), network.limits["stream_bytes"] // each):
        rows = Rows([list(range(position, len(ids))) for position in changed[some]])
        finals = [
            _finish(network, truth, layers[at], rows, new.flatten(1, 2)[at, some])
            for at in start_groups(network, len(layers), rows, [1])
        ]
        measured = [
            torch.stack(
                [
                    coefficient(logits, target) - coefficient(base, target),
                    divergence(log_base, network.log_probabilities(logits)),
                ]
            )
            for logits in network.logits_in_chunks(torch.cat(finals))
        ]
        columns.append(torch.cat(measured, dim=1).view(2, len(layers), -1))
    effects, kl = torch.cat(columns, dim=2).view(2, *new.shape[:3])
    return {
        "target": target,
        "effects": effects,
        "kl": kl,
        "base": coefficient(base, target),
        "source": coefficient(network.logits(other.states[network.depth][0, -1]), target),
    }


def _substitutes(
    network: Network,
    truth: Truth,
    other: Truth,
    layer: int,
    here: Rows,
    there: Rows,
    part: str,
    heads: bool,
) -> torch.Tensor:
    """The layer's output at the patched positions, [variant, position, d]."""
    x = here.take(truth.states[layer])
    every_head = list(range(network.architecture["heads"])) if heads else []
    if layer == 0:  # nothing writes here, and the client blanks those cells
        first = there.take(other.states[0]) if part == "state" else x
        return torch.stack([first] + [x] * len(every_head)).to(network.devices[network.depth])

    def change(name: str) -> torch.Tensor:
        return there.take(other.writes[name][layer]) - here.take(truth.writes[name][layer])

    def after_attention(changes: torch.Tensor) -> torch.Tensor:
        before = here.take(truth.states[layer - 1]).to(x.device).expand_as(changes)
        write = here.take(truth.writes["attention"][layer]) + changes
        return network.block(layer, 1).finish_from_write(before, write)

    if part == "state":
        variants = there.take(other.states[layer])[None]
    elif part == "attention":
        variants = after_attention(change("attention")[None])
    else:
        variants = (x + change("mlp") + (change("attention") if part == "layer" else 0))[None]
    if heads:
        changes = other.head_writes(network, layer, there, every_head)
        changes = changes - truth.head_writes(network, layer, here, every_head)
        variants = torch.cat([variants, after_attention(changes)])
    return variants.to(network.devices[network.depth])


def _finish(
    network: Network, truth: Truth, starts: list[int], rows: Rows, new: torch.Tensor
) -> torch.Tensor:
    """Each variant's last state, [S, variant, d]. A variant is a sequence of ``rows``."""
    whole = whole_rows([rows.length])
    lengths = torch.tensor([len(own) for own in rows.positions])
    last = lengths.cumsum(0) - 1
    first = last - lengths + 1
    x = new.new_empty(0, rows.count, network.width)
    for layer in range(starts[0], network.depth + 1):
        x = x.to(network.devices[layer])
        if len(x):
            block = network.block(layer, rows.length)
            own = block.project(block.apply("attention_norm", x), rows)
            true = true_prefix(block, truth.states[layer - 1].to(x.device), whole)
            prefix = [part.repeat(len(x), len(rows.positions), 1, 1, 1) for part in true]
            for mixed, part in zip(prefix, own[1:], strict=True):
                mixed[:, rows.index("sequence", x), rows.index("position", x)] = part
            x = block.finish(x, block.attention(own, prefix, rows))
        if layer in starts:
            joining = truth.states[layer][0, rows.index("position", x)]
            joining[first] = new[starts.index(layer)].to(joining)
            x = torch.cat([x, joining[None]])
    return x[:, last]
