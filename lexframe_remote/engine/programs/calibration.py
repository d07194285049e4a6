"""Fit typical attention layer by layer, holding one layer's states and moments at a time."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from ..finite import require_finite
from ..forward import Truth, wanted_pass
from ..network import Network
from ..regression import Moments, fit
from ..rows import pad_ids, spans, whole_rows


def calibrate(
    network: Network,
    sequences: list[list[int]],
    halves: list[list[int]],
    first: int,
    rank: int | None,
    batch_rows: int,
    resume: dict[str, Any] | None = None,
    pause: dict[str, Any] | None = None,
    on_layer: Any = None,
) -> Generator[Any, Truth, dict[str, Any]]:
    """The "maps" of the layers from ``first`` on. ``halves`` gives each token's side, 0 or 1.

    ``on_layer`` gets each finished layer's "resume", and its map if it was fitted.

    With ``pause``, it stops before ``pause["seconds"]`` pass on ``pause["clock"]``. A server keeps
    nothing for us, so if ``pause["keep"]`` it then returns the states as "resume". Without
    them, the next job runs the earlier layers again.
    """
    began = last = pause["clock"]() if pause else 0.0
    # One token shows each layer's device, and opens the trace that module calls need.
    yield wanted_pass([sequences[0][:1]], range(network.depth + 1))

    longest = max(len(ids) for ids in sequences)
    by_side = sorted(
        zip(sequences, halves, strict=True), key=lambda pair: (pair[1][0], len(pair[0]))
    )
    groups = [by_side[at] for at in spans(len(by_side), batch_rows // longest)]
    batches = [[ids for ids, _ in group] for group in groups]
    all_rows = [whole_rows([len(ids) for ids in batch]) for batch in batches]
    all_sides = [torch.tensor([side for _, sides in group for side in sides]) for group in groups]
    if resume is None:
        states = [
            network.embed(pad_ids(ids), rows) for ids, rows in zip(batches, all_rows, strict=True)
        ]
        resume = {"layer": 0, "states": dict(enumerate(states))}
        del states

    maps = {}
    for layer in range(resume["layer"] + 1, network.depth + 1):
        block = network.block(layer, longest)
        moments = (Moments(), Moments())
        for index, (rows, sides) in enumerate(zip(all_rows, all_sides, strict=True)):
            x = resume["states"][index].to(network.devices[layer], network.dtype)
            y = block.apply("attention_norm", x)
            a = block.self_attention(y, rows)
            require_finite(a, network.dtype)
            for side in sides.unique().tolist() if layer >= first else []:
                moments[side].update(y[0, sides == side], a[0, sides == side])
            if layer < network.depth:
                resume["states"][index] = block.finish(x, a)
        if layer >= first:
            maps[layer] = fit(moments[0], moments[1], rank)
        if on_layer is not None:
            on_layer({"layer": layer, "states": dict(resume["states"])}, maps.get(layer))
        if pause and layer < network.depth:
            now = pause["clock"]()
            if now - began + (now - last) > pause["seconds"] and (maps or pause["keep"]):
                return {
                    "maps": maps,
                    "resume": {**resume, "layer": layer} if pause["keep"] else None,
                }
            last = now
    return {"maps": maps, "resume": None}
