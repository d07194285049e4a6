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
    first: int,
    rank: int | None,
    batch_rows: int,
    resume: dict[str, Any] | None = None,
    pause: dict[str, Any] | None = None,
    on_layer: Any = None,
) -> Generator[Any, Truth, dict[str, Any]]:
    """The "maps" of the layers from ``first`` on.

    With ``pause``, it stops before ``pause["seconds"]`` pass on ``pause["clock"]``. A server keeps
    nothing for us, so if ``pause["keep"]`` it then returns the states as "resume". Without
    them, the next job runs the earlier layers again.
    """
    began = last = pause["clock"]() if pause else 0.0
    # One token shows each layer's device, and opens the trace that module calls need.
    yield wanted_pass([sequences[0][:1]], range(network.depth + 1))

    longest = max(len(ids) for ids in sequences)
    folds = [sorted(sequences[fold::2], key=len) for fold in (0, 1)]
    batches = [
        (fold, own[at], whole_rows([len(ids) for ids in own[at]]))
        for fold, own in enumerate(folds)
        for at in spans(len(own), batch_rows // longest)
    ]
    if resume is None:
        states = [network.embed(pad_ids(own), rows) for _, own, rows in batches]
        resume = {"layer": 0, "states": dict(enumerate(states))}
        del states

    maps = {}
    for layer in range(resume["layer"] + 1, network.depth + 1):
        block = network.block(layer, longest)
        moments = (Moments(), Moments())
        for index, (fold, _, rows) in enumerate(batches):
            x = resume["states"][index].to(network.devices[layer])
            y = block.apply("attention_norm", x)
            a = block.self_attention(y, rows)
            if layer >= first:
                moments[fold].update(y[0], a[0])
            if layer < network.depth:
                resume["states"][index] = block.finish(x, a)
        if layer >= first:
            maps[layer] = fit(moments[0], moments[1], rank)
        if on_layer is not None:
            on_layer(layer)
        if pause and layer < network.depth:
            now = pause["clock"]()
            if now - began + (now - last) > pause["seconds"] and (maps or pause["keep"]):
                return {
                    "maps": maps,
                    "resume": {**resume, "layer": layer} if pause["keep"] else None,
                }
            last = now
    return {"maps": maps, "resume": None}
