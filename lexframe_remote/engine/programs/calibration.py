"""Fit typical attention layer by layer, holding one layer's states and moments at a time."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from ..forward import Truth, wanted_pass
from ..network import Network
from ..regression import Moments, fit
from ..rows import pad_ids, spans, whole_rows


def calibrate(
    network: Network,
    sequences: list[list[int]],
    layers: list[int],
    rank: int | None,
    on_layer: Any = None,
) -> Generator[Any, Truth, dict[int, Any]]:
    """The maps of ``layers``. Earlier layers are run again: a server keeps nothing for us."""
    # One token shows each layer's device, and opens the trace that module calls need.
    yield wanted_pass([sequences[0][:1]], range(network.depth + 1))

    longest = max(len(ids) for ids in sequences)
    batches: list[Any] = []
    for fold in (0, 1):
        own = sorted(sequences[fold::2], key=len)
        for at in spans(len(own), network.limits["calibration_rows"] // longest):
            rows = whole_rows([len(ids) for ids in own[at]])
            batches.append([fold, rows, network.embed(pad_ids(own[at]), rows)])

    maps = {}
    for layer in range(1, max(layers) + 1):
        block = network.block(layer, longest)
        folds = (Moments(), Moments())
        for batch in batches:
            fold, rows, x = batch[0], batch[1], batch[2].to(network.devices[layer])
            y = block.apply("attention_norm", x)
            a = block.self_attention(y, rows)
            if layer in layers:
                folds[fold].update(y[0], a[0])
            if layer < max(layers):
                batch[2] = block.finish(x, a)
        if layer in layers:
            maps[layer] = fit(folds[0], folds[1], rank)
        if on_layer is not None:
            on_layer(layer, maps.get(layer))
    return maps
