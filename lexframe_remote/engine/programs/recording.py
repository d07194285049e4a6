"""What the model's own pass has at some places: states, writes, neurons and logits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from ..activations import Activations
from ..finite import require_finite
from ..network import Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..rows import Rows, spans
from ..writes import of_part, record_for, writes_of_senders

if TYPE_CHECKING:
    from typing import Literal, NotRequired, TypedDict

    from ..protocols import Work
    from ..types import End, SentEdits

    class Tap(TypedDict):
        """A place to record at. ``unit`` is one head of the attention, or one of the neurons.

        In place of the values, it may give their norm, or their products with ``vectors`` [n, d].
        """

        layer: int
        part: Literal["state", "attention", "mlp", "neurons", "logits"]
        unit: int | None
        gives_norm: NotRequired[bool]
        vectors: NotRequired[torch.Tensor]

    class Tapped(TypedDict):
        """By name: [N, ...], or pooled each sequence's sum, [B, ...], and each row's norm, [N]."""

        values: dict[str, torch.Tensor]
        norms: dict[str, torch.Tensor]


# A user's function may mask logits with -inf, and results are finite. This stands for it.
MASKED_LOGIT = torch.finfo(torch.float32).min


def record_at(
    network: Network,
    sequences: list[list[int]],
    positions: list[list[int]],
    edits: SentEdits,
    taps: dict[str, Tap],
    pools: bool,
) -> Work[Tapped]:
    loaded = yield from load_edits(network, edits)
    record = record_for(list(map(_place_of, taps.values())))
    last = max(tap["layer"] for tap in taps.values())
    activations = yield from run_pass(network, sequences, record, loaded, until=last)
    rows = Rows(positions)
    tapped: Tapped = {"values": {}, "norms": {}}
    for name, values in _values(network, activations, rows, taps):
        tap = taps[name]
        if tap.get("gives_norm"):
            values = values.float().norm(dim=-1)
        elif "vectors" in tap:
            values = values.float() @ tap["vectors"].to(values.device).T
        if pools and values.dim() > 1:
            tapped["norms"][name] = values.float().norm(dim=-1)
        if pools:
            values = rows.pad(values.float()[None])[0].sum(1)
        tapped["values"][name] = values
    return tapped


def _place_of(tap: Tap) -> End:
    """A head has a write of its own, and a neuron is only a column of its layer's."""
    return tap["layer"], tap["part"], tap["unit"] if tap["part"] == "attention" else None


def _values(
    network: Network, activations: Activations, rows: Rows, taps: dict[str, Tap]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tap's values at the rows. The heads of a layer come last, and are made together."""
    heads: dict[int, dict[str, End]] = {}
    for name, tap in taps.items():
        layer, part, head = _place_of(tap)
        if head is not None:
            heads.setdefault(layer, {})[name] = (layer, part, head)
        elif part == "logits":
            yield name, _logits(network, activations, rows)
        else:
            whole = of_part(activations, part)[layer]
            yield name, rows.take(whole if tap["unit"] is None else whole[..., tap["unit"]])
    for of_layer in heads.values():
        for some in spans(len(of_layer), network.budget.rows(rows.count)):
            (writes,) = writes_of_senders(
                network, [activations], list(of_layer.values())[some], rows
            )
            yield from zip(list(of_layer)[some], writes, strict=True)


def _logits(network: Network, activations: Activations, rows: Rows) -> torch.Tensor:
    """[N, V], on the CPU."""
    pieces = []
    for at in spans(rows.count, network.budget.head_rows):
        logits = network.output_logits(activations, rows, at)
        require_finite(logits.amax(-1), network.dtype)
        pieces.append(logits.clamp_min(MASKED_LOGIT).cpu())
    return torch.cat(pieces)
