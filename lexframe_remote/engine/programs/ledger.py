"""The ledger: what each layer's real attention a is worth over its typical value a0, by source.

g(z)       the target's order-0 log-probability from F_k(x_k-1, z)
step       g(a) - g(a0)
D          the mean gradient of g at some midpoints from a0 to a
source s   sum over heads h of  weight[h, s] (O_h value[h, s] + (bias - a0) / H) . D
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..attended import attended
from ..checks.compare import relative_error, require_close
from ..derivatives.copies import Weights
from ..derivatives.differences import LARGEST_DISAGREEMENT, central_differences, has_gradients
from ..forward import Truth, wanted_pass
from ..layers.opened import open_block
from ..layers.routes import open_layers
from ..network import Network
from ..recurrence import typical_output
from ..rows import Rows, spans
from ..scheduling import row_bytes
from ..sharing import shared_pass
from ..targets import Targets, last_rows

if TYPE_CHECKING:
    from ..types import Answer, Layer, Work

MIDPOINTS = [(index + 0.5) / 8 for index in range(8)]


def ledger(
    network: Network, sequences: list[list[int]], targets: list[list[list[int]]], heads: bool
) -> Work[Answer]:
    """At each last token. Sources are [layer, head or 1, every position of every sequence]."""
    layers = list(range(1, network.depth + 1))
    truth = yield from shared_pass(network, wanted_pass(sequences, [0, *layers], mixers=layers))
    rows, weights = last_rows(truth), Weights(network)
    aims = Targets(network, truth, targets, rows)
    path = Path(network, truth, aims, [0, *MIDPOINTS])
    finals = yield from path.run()
    ends = torch.cat(
        [finals[:, :: len(path.fractions)], rows.take(truth.states[network.depth])[None]]
    )
    slopes = yield from _slopes(path, weights, finals)

    links = [(b, len(ids) - 1, s) for b, ids in enumerate(sequences) for s in range(len(ids))]
    mixing = [k for k in layers if network.shape(k)["mixer"]]
    read = {} if slopes is None else (yield from attended(network, truth, mixing, links))
    owners = aims.each[[link[0] for link in links]]
    by_head = torch.zeros(network.depth, max(1, network.architecture["heads"]), len(links))
    sinks = torch.zeros(network.depth, len(sequences))
    sinks[[number - 1 for number in mixing]] = torch.nan
    for number, found in read.items():
        typical = path.typical[number][:: len(path.fractions)]
        shares, sink = _split(weights, number, found, owners, slopes[number - 1], typical)
        by_head[number - 1, : len(shares)], sinks[number - 1] = shares, sink
    is_split = sinks.isfinite()
    by_head = by_head.where(is_split[:, None, owners.cpu()], 0)
    return {
        "targets": aims.sets,
        "top": aims.top,
        "log_probability": aims.log_probabilities(ends, aims.each),
        "sources": by_head if heads else by_head.sum(1, keepdim=True),
        "sinks": sinks.where(is_split, 0),
        "unsplit": [[k for k in layers if not split[k - 1]] for split in is_split.T.tolist()],
        "has_slopes": slopes is not None,
        "derivatives": sorted(weights.routes),
    }


class Path:
    """Order 0 from every layer, whose mixer's output lies at these fractions from a0 to a."""

    def __init__(
        self, network: Network, truth: Truth, aims: Targets, fractions: list[float]
    ) -> None:
        self.network, self.truth, self.aims, self.fractions = network, truth, aims, fractions
        self.rows = Rows([[len(ids) - 1] * len(fractions) for ids in truth.sequences])
        self.owners = self.rows.index("sequence", aims.each)
        self.typical: dict[int, torch.Tensor] = {}
        self.entering: dict[int, torch.Tensor] = {}

    def run(self, nudges: Any = None) -> Work[torch.Tensor]:
        """Final states [layer, N, d]. ``nudges`` [layer, N, d] are added to the mixers' outputs."""
        network = self.network
        begun: list[torch.Tensor] = []
        for layer in (yield from open_layers(network, self.truth, range(1, network.depth + 1), 1)):
            joining = self.rows.take(self.truth.states[layer.number - 1])[None]
            x = torch.cat([each.to(network.devices[layer.number]) for each in (*begun, joining)])
            if nudges is None:
                self.entering[layer.number] = x
            begun = [self.through(layer, x, 0 if nudges is None else nudges[len(x) - 1].to(x))]
        return begun[0]

    def through(self, layer: Layer, x: torch.Tensor, nudge: Any) -> torch.Tensor:
        """The last of the starts in x [S, N, d] is this layer's own."""
        y = layer.enter([(x, self.rows)])[0]
        a = typical_output(layer, self.network.typical[layer.number], y, self.rows)
        typical = self.typical[layer.number] = a[-1].detach()
        real = self.truth.attention.get(layer.number)
        gap = 0 if real is None else self.rows.take(real).to(a) - typical
        fractions = torch.tensor(self.fractions * len(self.rows.positions)).to(a)[:, None]
        own = typical + fractions * gap + nudge
        return layer.finish([(x, torch.cat([a[:-1], own[None].to(a)]))])[0]


def _slopes(path: Path, weights: Weights, finals: torch.Tensor) -> Work[Any]:
    """D, [layer, B, d]. It is None where neither gradients nor differences would be right."""
    network = path.network
    is_direct = not network.is_sandboxed() and has_gradients(network)
    if is_direct or network.architecture["opened"] is not None:
        gradients = yield from _gradients(path, weights, finals, is_direct)
        return path.rows.pad(gradients)[:, :, 1:].mean(2)
    if network.dtype.itemsize < 4:
        return None
    weights.routes.add("central differences")
    return (yield from _by_differences(path))


def _gradients(
    path: Path, weights: Weights, after: torch.Tensor, is_direct: bool
) -> Work[torch.Tensor]:
    """One reverse pass, through the model's own modules, or else through plain copies."""
    network, gradients, errors = path.network, [], {}
    logits = network.logits if is_direct else weights.logits()
    weights.routes |= {"autograd"} if is_direct else set()
    flat, owners, pieces = after.flatten(0, 1), path.owners.repeat(len(after)), []
    for at in spans(len(flat), network.limits["head_rows"]):
        with torch.enable_grad():
            x = flat[at].float().requires_grad_()
            total = path.aims.log_probabilities_from(logits(x), owners[at]).sum()
            pieces.append(torch.autograd.grad(total, x)[0])
    pulled = torch.cat(pieces).view(after.shape)
    network.expect(network.depth * (network.depth + 1) // 2)
    for number in range(network.depth, 0, -1):
        x = path.entering.pop(number)
        layers: Any
        if network.architecture["opened"] is None:
            layers = yield from open_layers(network, path.truth, [number], 1)
        else:
            layers = [
                open_block(network, number, 1, True) if is_direct else weights.block(number, 1)
            ]
        for layer in layers:
            with torch.enable_grad():
                leaf = (x if is_direct else x.float()).detach().requires_grad_()
                nudge = torch.zeros_like(leaf[0], requires_grad=True)
                value = path.through(layer, leaf, nudge)
                pulled, gradient = torch.autograd.grad(
                    value, [leaf, nudge], pulled[:number].to(value), materialize_grads=True
                )
        errors[f"the copy of layer {number}"] = relative_error(value.detach(), after[:number])
        gradients.append(gradient.to(network.devices[network.depth], torch.float32))
        network.advance(number)
        after = x
    require_close(network.dtype, errors)
    return torch.stack(gradients[::-1])


def _by_differences(path: Path) -> Work[torch.Tensor | None]:
    network, count = path.network, len(path.rows.positions)
    states = [last_rows(path.truth).take(path.truth.states[k]).cpu() for k in range(network.depth)]
    sizes = torch.stack(states).square().mean(-1).sqrt()

    def values(moves: torch.Tensor) -> Work[torch.Tensor]:
        """[M, d] -> the mean of g over the midpoints, [M, layer, B]."""
        moved = Path(network, path.truth, path.aims, MIDPOINTS * len(moves))
        nudges = sizes[..., None, None] * moves.repeat_interleave(len(MIDPOINTS), dim=0)
        finals = yield from moved.run(nudges.flatten(1, 2))
        found = path.aims.log_probabilities(finals, moved.owners).cpu()
        means = found.view(network.depth, count, len(moves), -1).mean(-1) / sizes[..., None]
        return means.permute(2, 0, 1)

    each = 2 * len(MIDPOINTS) * count * network.depth * row_bytes(network)
    origin, most = torch.zeros(network.width), network.limits["stream_bytes"] // each
    slopes, disagreement = yield from central_differences(values, origin, 1.0, most)
    return slopes.permute(1, 2, 0) if disagreement < LARGEST_DISAGREEMENT else None


def _split(
    weights: Weights,
    number: int,
    found: tuple[torch.Tensor, torch.Tensor],
    owners: torch.Tensor,
    slope: torch.Tensor,
    typical: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each head's share at each source [H, link], and what the weights leave to a sink [B]."""
    network, (weight, values) = weights.network, found
    slope, owners = slope.to(values), owners.to(values.device)
    projection = network.layer(number, network.shape(number)["projection"])
    matrix, bias = weights.matrix(projection, values[0].numel(), values.device)
    constant = (((0 if bias is None else bias.float()) - typical.to(slope)) * slope).sum(-1)
    by_value = (values * (slope @ matrix.float())[owners].view_as(values)).sum(-1)
    share = weight / weight.shape[1]
    rest = 1 - torch.zeros_like(constant).index_add(0, owners, share.sum(1))
    return (by_value + share * constant[owners, None]).T, rest * constant
