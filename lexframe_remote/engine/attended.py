"""What attention at one position reads at another: each head's weight, and that times its value.

The opened route has the queries and keys. On the general route the model's own mixer shows them
under masks. With v a head's output when it sees the source alone, and b when it sees all else,

    output = weight * v + (1 - weight) * b

holds for any softmax, with a sink or a gate too. A mixer for which it fails has no weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .checks.compare import RERUN_TOLERANCE
from .forward import Truth, steered_pass
from .layers.attention import weights_over
from .layers.mixing import Mixer
from .layers.opened import open_block
from .network import Network
from .rows import Rows, spans
from .site import Site

if TYPE_CHECKING:
    from .types import Work

    # A sequence, a position in it, and a source at or before that.
    Link = tuple[int, int, int]
    # Weights [link, H] and weighted values [link, H, D]. A weight that cannot be told is NaN.
    Attended = tuple[torch.Tensor, torch.Tensor]

LINKS_IN_A_PASS = 256
# Added to a source's score, so that a sink beside it gets nothing.
OUTWEIGHS_A_SINK = 1024.0
# Values that differ by less than this share cannot show which was read.
LEAST_CONTRAST = 0.01


def attended(
    network: Network, truth: Truth, layers: list[int], links: list[Link]
) -> Work[dict[int, Attended]]:
    """For those layers that have weights. The links ascend; ``truth`` has the layers' inputs."""
    if network.architecture["opened"] is not None:
        return {number: _from_scores(network, truth, number, links) for number in layers}
    shapes = {number: network.shape(number) for number in layers}
    has_heads = "heads" not in network.architecture["lacks"]
    masked = [
        k for k, each in shapes.items() if has_heads and each["heads"] and each["side_by_side"]
    ]
    pieces: dict[int, list[Any]] = {number: [] for number in masked}
    for sequence in sorted({link[0] for link in links}) if masked else ():
        own = [link for link in links if link[0] == sequence]
        length = own[-1][1] + 1
        for at in spans(len(own), LINKS_IN_A_PASS):
            yield steered_pass([truth.sequences[sequence][:length]])
            for number in range(1, network.depth + 1):
                if number in masked:
                    pieces[number].append(_by_masks(network, truth, number, own[at], length))
                else:
                    network.skip([number], 1, length)
    found = {}
    for number, parts in pieces.items():
        if all(part is not None for part in parts):
            weights, values = map(torch.cat, zip(*parts, strict=True))
            found[number] = (weights, values)
    return found


def _from_scores(network: Network, truth: Truth, number: int, links: list[Link]) -> Attended:
    readers = {reader: row for row, reader in enumerate(dict.fromkeys(link[:2] for link in links))}
    owners = sorted({sequence for sequence, _ in readers})
    rows = Rows([[t for b, t in readers if b == owner] for owner in owners], owners)
    whole = rows.with_prefixes()
    block = open_block(network, number, rows.length)
    x = whole.take(truth.states[number - 1])[None].to(network.devices[number])
    y = block.enter([(x, whole)])[0]
    keys, values = (whole.pad(part)[0] for part in block.project(y, whole, queries=False)[1:])
    queries = block.project(whole.select(y, rows), rows)[0]
    weights = weights_over(queries, keys, rows, block.scoring())
    reader = torch.tensor([readers[link[:2]] for link in links], device=y.device)
    source = torch.tensor([link[2] for link in links], device=y.device)
    weights, values = weights[reader, :, source], values[rows.index("sequence", y)[reader], source]
    values = values.repeat_interleave(weights.shape[1] // values.shape[1], dim=1)
    return weights, weights[..., None] * values


def _by_masks(
    network: Network, truth: Truth, number: int, links: list[Link], length: int
) -> Attended | None:
    """Within a pass of one sequence. Two copies of each link's row follow the sequence."""
    sequence, shape = slice(links[0][0], links[0][0] + 1), network.shape(number)
    others = {key: each[sequence, :length] for key, each in truth.token_inputs[number].items()}
    Site(network, number - 1).set(truth.states[number - 1][sequence, :length].clone(), others)
    mixer = Mixer(network, number, length)
    y, mixed = mixer.y, None
    reader, source = torch.tensor([link[1:] for link in links], device=y.device).T
    if mixer.takes_masks() and mixer.has_room(length + 2 * len(links)):
        slots = torch.cat([torch.arange(length, device=y.device), reader, reader])
        mask = mixer.additive_mask(slots)
        row, hidden = (
            length + torch.arange(len(links), device=y.device),
            torch.finfo(mask.dtype).min,
        )
        mask[..., length:], mask[:, :, row] = hidden, hidden
        mask[:, :, row, source], mask[:, :, row + len(links), source] = OUTWEIGHS_A_SINK, hidden
        mixed = mixer.heads_within_the_pass(y[:, slots], slots, mask)
    network.layer(number).output = network.placeholder(number, 1, length)
    if mixed is None:
        return None
    mixed = mixed.float().view(len(slots), shape["heads"], -1)
    alone, rest = mixed[length:].chunk(2)
    rest = torch.where(reader[:, None, None] > 0, rest, 0)  # position 0 has nothing else
    line, output = alone - rest, mixed[reader] - rest
    weights = (output * line).sum(-1) / line.square().sum(-1)
    size = torch.maximum(alone.norm(dim=-1), rest.norm(dim=-1))
    off_line = (output - weights[..., None] * line).norm(dim=-1)
    is_told = line.norm(dim=-1) > LEAST_CONTRAST * size
    is_softmax = off_line <= RERUN_TOLERANCE[y.dtype.itemsize] * size
    weights = weights.where(is_told & is_softmax, torch.nan)
    return weights, weights[..., None] * alone
