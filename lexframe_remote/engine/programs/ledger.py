"""The ledger: what each layer's real attention a is worth over its typical value a0, by source.

g(z)       the target's order-0 log-probability from F_k(x_k-1, z)
step       g(a) - g(a0)
D          the mean gradient of g at some midpoints from a0 to a
source s   sum over heads h of  weight[h, s] (O_h value[h, s] + (bias - a0) / H) . D
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Activations, Record
from ..calls import call
from ..derivatives.backward import Backward, LayerStep
from ..derivatives.base import Derivatives
from ..derivatives.choice import checked_derivatives
from ..derivatives.differences import LARGEST_DISAGREEMENT, central_differences
from ..edits.layer import EditedLayer
from ..network import Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..rows import Rows, spans
from ..targets import Targets
from ..transport.recurrence import typical_output
from ..transport.scheduling import Transport

if TYPE_CHECKING:
    from ..protocols import Layer, Work
    from ..targets import OfTargets
    from ..types import Attended, SentEdits, TargetSets

    class Book(OfTargets):
        log_probability: torch.Tensor  # [layer 0..L, B]
        sources: torch.Tensor  # [layer, head or 1, every position of every sequence]
        sinks: torch.Tensor  # [layer, B]
        unsplit: list[list[int]]  # each sequence's layers
        has_slopes: bool
        derivatives: list[str]


MIDPOINTS = [(index + 0.5) / 8 for index in range(8)]


def ledger(
    network: Network,
    sequences: list[list[int]],
    sets: list[TargetSets],
    heads: bool,
    edits: SentEdits,
) -> Work[Book]:
    """Split each target's steps, at its sequence's last token."""
    layers = list(range(1, network.depth + 1))
    derivatives = yield from checked_derivatives(network)
    loaded = yield from load_edits(network, edits)
    activations = yield from run_pass(
        network, sequences, Record([0, *layers], mixers=layers), loaded
    )
    rows = activations.last_rows()
    targets = Targets(network, activations, sets, rows)
    path = Interpolation(network, activations, targets, [0, *MIDPOINTS])
    finals = yield from path.run()
    ends = torch.cat(
        [finals[:, :: len(path.fractions)], rows.take(activations.states[network.depth])[None]]
    )
    slopes: torch.Tensor | None
    if isinstance(derivatives, Backward):
        slopes = yield from _slopes(path, derivatives, finals)
    else:
        slopes = yield from _slopes_by_differences(path)

    links = [(b, len(ids) - 1, s) for b, ids in enumerate(sequences) for s in range(len(ids))]
    mixing = [k for k in layers if network.shape(k)["mixer"]]
    device = network.devices[network.depth]
    table = torch.tensor(links, device=device)
    most_heads = max(1, network.architecture["heads"])
    by_head = torch.zeros(network.depth, most_heads, len(links), device=device)
    sinks = torch.zeros(network.depth, len(sequences), device=device)
    sinks[[number - 1 for number in mixing]] = torch.nan
    if slopes is not None:
        for number, found in (
            yield from network.route.attended(activations, mixing, links)
        ).items():
            typical = path.typical[number][:: len(path.fractions)]
            own = activations.edits_at(number, rows)
            shares, sink = _split(
                derivatives, number, found, table, slopes[number - 1], typical, own
            )
            # A head's write that is set, or that the MLP saw otherwise, is no function of z.
            steps = (e for e in own.of_heads() if e.at["part"] == "attention" or not e.propagate)
            if unsplit := own.rows_under(steps):
                sink[unsplit] = torch.nan
            by_head[number - 1, : len(shares)] = shares
            sinks[number - 1] = sink
    is_split = sinks.isfinite()
    by_head = by_head.where(is_split[:, None, table[:, 0]], 0)
    return {
        **(yield from targets.judged(activations)),
        "log_probability": targets.log_probabilities(ends, targets.each),
        "sources": by_head if heads else by_head.sum(1, keepdim=True),
        "sinks": sinks.where(is_split, 0),
        "unsplit": [[k for k in layers if not split[k - 1]] for split in is_split.T.tolist()],
        "has_slopes": slopes is not None,
        "derivatives": [] if slopes is None else derivatives.names(),
    }


class Interpolation:
    """Order 0 from every layer, whose mixer's output lies at these fractions from a0 to a."""

    def __init__(
        self, network: Network, activations: Activations, targets: Targets, fractions: list[float]
    ) -> None:
        self.network = network
        self.activations = activations
        self.targets = targets
        self.fractions = fractions
        self.rows = activations.last_rows().repeated(len(fractions))
        self.owners = self.rows.index("sequence", targets.each)
        self.typical: dict[int, torch.Tensor] = {}
        self.outputs: dict[int, torch.Tensor] = {}  # each mixer's z

    def run(self, nudges: torch.Tensor | None = None) -> Work[torch.Tensor]:
        """Final states [layer, N, d]. ``nudges`` [layer, N, d] are added to the mixers' outputs."""
        network, activations, rows = self.network, self.activations, self.rows
        layers, begun = list(range(1, network.depth + 1)), []
        fractions = torch.tensor(self.fractions * len(rows.positions))[:, None]
        for layer in (yield from network.route.layers(activations, layers, 1)):
            x = self._state_before(layer, rows)
            y = layer.enter([(x, rows)])[0]
            typical = typical_output(layer, network.typical(layer.number), y, rows)
            real = activations.attention.get(layer.number)
            gap = 0 if real is None else rows.take(real).to(typical) - typical
            fractions = fractions.to(typical)
            z = typical + fractions * gap
            if nudges is not None:
                z = z + nudges[layer.number - 1].to(z)
            self.typical[layer.number], self.outputs[layer.number] = typical[0], z
            begun.append(layer.finish([(x, z)])[0].to(network.devices[network.depth]))
        self.begun = torch.cat(begun)
        self.transport = Transport(network, activations, layers, rows, [0], self.begun)
        self.transport.tape = {} if nudges is None else None
        return (yield from self.transport.run())

    def finish(self, layer: Layer, rows: Rows, z: torch.Tensor) -> torch.Tensor:
        """F_k(x_k-1, z)"""
        x = self._state_before(layer, rows).to(z.dtype)
        layer.enter([(x, rows)])
        return layer.finish([(x, z)])[0]

    def _state_before(self, layer: Layer, rows: Rows) -> torch.Tensor:
        x = rows.take(self.activations.states[layer.number - 1])
        return x[None].to(self.network.devices[layer.number])


def _slopes(path: Interpolation, backward: Backward, finals: torch.Tensor) -> Work[torch.Tensor]:
    """D, [layer, B, d], from one reverse pass."""
    network, gradients = path.network, []
    pulled = yield from _through_head(path, backward, finals)
    network.expect(network.depth * (network.depth + 1) // 2)
    for number in range(network.depth, 0, -1):
        own = slice(number - 1, number)
        finish = LayerStep(number, 1, path.finish, path.rows, path.outputs[number], path.begun[own])
        by_z = yield from backward.pull_through_layer(path.activations, finish, pulled[:, own])
        gradients.append(by_z[0, 0].to(pulled.device))
        yield from backward.reverse_step(path.transport, number, pulled)
        network.advance(number)
    return path.rows.pad(torch.stack(gradients[::-1]))[:, :, 1:].mean(2)


def _through_head(
    path: Interpolation, backward: Backward, finals: torch.Tensor
) -> Work[torch.Tensor]:
    """The gradient of g by the final states, [1, layer, N, d]."""
    logits = backward.logits()
    flat, owners, pieces = finals.flatten(0, 1), path.owners.repeat(len(finals)), []
    for at in spans(len(flat), path.network.budget.head_rows):

        def of_target(x: torch.Tensor, at: slice = at) -> torch.Tensor:
            return path.targets.log_probabilities_from(logits(x[0]), owners[at])[None]

        yield from backward.release()
        ones = torch.ones(1, 1, at.stop - at.start, device=flat.device)
        pieces.append(backward.pull(of_target, flat[None, at], ones)[0, 0])
    return torch.cat(pieces).view(1, *finals.shape)


def _slopes_by_differences(path: Interpolation) -> Work[torch.Tensor | None]:
    """None where they would be wrong: in half precision, or where the steps disagree."""
    network, count = path.network, len(path.rows.positions)
    if network.is_half():
        return None
    states = [
        path.activations.last_rows().take(path.activations.states[k]).cpu()
        for k in range(network.depth)
    ]
    sizes = torch.stack(states).square().mean(-1).sqrt()

    def values(moves: torch.Tensor) -> Work[torch.Tensor]:
        """[M, d] -> the mean of g over the midpoints, [M, layer, B]."""
        moved = Interpolation(network, path.activations, path.targets, MIDPOINTS * len(moves))
        nudges = sizes[..., None, None] * moves.repeat_interleave(len(MIDPOINTS), dim=0)
        finals = yield from moved.run(nudges.flatten(1, 2))
        found = path.targets.log_probabilities(finals, moved.owners).cpu()
        means = found.view(network.depth, count, len(moves), -1).mean(-1) / sizes[..., None]
        return means.permute(2, 0, 1)

    most = network.budget.rows(each=2 * len(MIDPOINTS) * count * network.depth)
    origin = torch.zeros(network.width)
    slopes, disagreement = yield from central_differences(values, origin, 1.0, most)
    return slopes.permute(1, 2, 0) if disagreement < LARGEST_DISAGREEMENT else None


def _split(
    derivatives: Derivatives,
    number: int,
    found: Attended,
    links: torch.Tensor,
    slope: torch.Tensor,
    typical: torch.Tensor,
    edits: EditedLayer,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's share at each source [H, link], and what the weights leave to a sink [B].

    A head whose output is set reads no position, so all that it writes goes to the sink. So does
    the typical output that an ablated source no longer makes up for.
    """
    network = derivatives.network
    weight, values = found
    owners, _, sources = links.to(values.device).T
    slope, inputs, heads = slope.to(values), values[0].numel(), weight.shape[1]
    projection = network.layer(number, network.shape(number)["projection"])
    pulled = derivatives.transposed(projection, inputs, values.device)(slope)
    bias = call(projection, values.new_zeros(1, inputs, dtype=network.dtype)).float()
    constant = ((bias - typical.to(slope)) * slope).sum(-1)
    given = edits.apply("heads", torch.full_like(pulled, torch.nan))
    reads = given.unflatten(1, values.shape[1:])[owners, :, 0].isnan()
    by_edits = (given.nan_to_num(0) * pulled).sum(-1)
    if (ablated := edits.links("weights", heads, edits.rows.length)) is not None:
        is_ablated = ablated.to(values.device)[owners, :, sources]
        reads = reads & ~is_ablated
        lost = torch.zeros_like(constant).index_add(0, owners, (weight * is_ablated).mean(1))
        by_edits = by_edits - lost * (bias * slope).sum(-1)
    by_value = (values * pulled[owners].view_as(values)).sum(-1) * reads
    share = weight * reads / heads
    rest = 1 - torch.zeros_like(constant).index_add(0, owners, share.sum(1))
    return (by_value + share * constant[owners, None]).T, rest * constant + by_edits
