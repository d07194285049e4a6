"""One edit, checked against a prompt, as the steps that the engine takes."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch

from ..backends.base import Backend
from ..edits import Ablate, Add, Declared, Keep, Mask, Noise, Patch, Remove, Swap
from ..engine.passes.steps import EditStep, MaskStep, Source, StepAt, WritePart
from ..errors import InputError
from ..support.selection import resolve_indices
from ..text.positions import Positions
from .components import components_of, count_of, units_of
from .sources import mean_source, patch_source, warn_if_unedited
from .spans import Extent, Span, runs_past_prompt, span_of, within_prompt

# Of the largest singular value: a direction below this is rounding, not part of a span.
SMALLEST_DIRECTION = 1e-5
PARTS: dict[str, list[Literal["state"] | WritePart]] = {
    "state": ["state"],
    "layer": ["attention", "mlp"],
    "attention": ["attention"],
    "mlp": ["mlp"],
}


def steps_of(edit: Declared, extent: Extent, backend: Backend) -> list[EditStep]:
    if isinstance(edit, Keep):
        return _keeping(edit, extent, backend)
    span = span_of(edit.position, extent, backend)
    layers = resolve_indices(edit.layer, backend.depth + 1, "layer")
    if len(set(layers)) < len(layers):
        raise InputError(f"An edit names a layer twice in {edit.layer!r}. Name each once.")
    if isinstance(edit, Add):
        return _additions(edit, span, layers, extent, backend)
    if isinstance(edit, Noise):
        return _noise(edit, span, layers, extent, backend.width)
    if isinstance(edit, Remove | Swap):
        return _projections(edit, span, layers, backend.width)
    if (isinstance(edit, Mask) or edit.part != "state") and 0 in layers:
        raise InputError(
            f"Layer 0 is the embedding, which no part writes. Choose from 1 to {backend.depth}."
        )
    if isinstance(edit, Mask):
        return _masks(edit, span, layers, extent, backend)
    if isinstance(edit, Ablate) and edit.sources is not None:
        return [_unreading(edit, edit.sources, span, layer, extent, backend) for layer in layers]
    source = None
    if isinstance(edit, Patch):
        span, source = patch_source(edit, span, extent, backend)
    elif edit.mean is not None:
        span, source = mean_source(edit, span, extent, backend)
    if edit.neuron is not None:
        steps = []
        for layer in layers:
            units = torch.zeros(1, count_of(backend, layer, "neuron"), dtype=torch.bool)
            units[0, units_of(edit.neuron, layer, backend, "neuron")] = True
            steps.append(_setting_of_units(span.at(layer, "neurons"), source, units))
        return steps
    propagate = edit.part == "state" or bool(edit.propagate)
    return [
        {**span.at(layer, part, head), "kind": "set", "source": source, "propagate": propagate}
        for layer in layers
        for head in ([None] if edit.head is None else units_of(edit.head, layer, backend))
        for part in PARTS[edit.part]
    ]


def _setting_of_units(at: StepAt, source: Source | None, units: torch.Tensor) -> EditStep:
    return {**at, "kind": "set", "source": source, "propagate": True, "units": units}


def _keeping(edit: Keep, extent: Extent, backend: Backend) -> list[EditStep]:
    """One step for each layer, which says at which positions each head is set."""
    everywhere = Span([], 0)
    if edit.mean is not None:
        like = Ablate(1, position="all", mean=edit.mean, pool=False)
        span, source = mean_source(like, everywhere, extent, backend, can_pool=False)
    else:
        span, source = patch_source(
            Patch(1, edit.source, position="all"), everywhere, extent, backend
        )
        if len(span.positions) < extent.needed:
            raise InputError(
                f"The source has no position {len(span.positions)} to take the other heads from. "
                f"Give mean= prompts of {extent.length} tokens, or work within the prompt."
            )
        warn_if_unedited(len(span.positions), extent)
    counts = {layer: count_of(backend, layer, "head") for layer in range(1, backend.depth + 1)}
    is_set = {
        k: torch.ones(len(span.positions), count, dtype=torch.bool) for k, count in counts.items()
    }
    kept = edit.positions_by_head()
    for head, positions in zip(components_of(kept, backend, "head"), kept.values(), strict=True):
        listed = span_of(positions, extent, backend).listed(extent.length)
        is_set[head.layer][[t for t in listed if t < len(span.positions)], head.number] = False
    name = f"keep {sorted(kept)}"
    return [
        _setting_of_units({**span.at(layer, "heads"), "name": name}, source, units)
        for layer, units in is_set.items()
        if counts[layer]
    ]


def _additions(
    edit: Add, span: Span, layers: list[int], extent: Extent, backend: Backend
) -> list[EditStep]:
    width = backend.width
    if edit.by_position is None:
        vectors = _for_each_layer(edit.vector, 1, len(layers), width)
    else:
        span = _with_vectors(edit, span, extent, backend)
        if edit.by_position.shape[-2:-1] != (len(span.positions),):
            raise InputError(
                f"by_position has shape {edit.by_position.shape}, and the edit acts at "
                f"{len(span.positions)} positions. Give [{len(span.positions)}, {width}]."
            )
        vectors = _for_each_layer(edit.by_position, 2, len(layers), width)
    return [
        {**span.at(layer), "kind": "add", "value": torch.tensor(vector)}
        for layer, vector in zip(layers, vectors, strict=True)
    ]


def _with_vectors(edit: Add, span: Span, extent: Extent, backend: Backend) -> Span:
    """The positions of ``by_position``, in its order."""
    count = edit.by_position.shape[-2] if edit.by_position.ndim > 1 else 0
    if runs_past_prompt(edit.position, extent):
        in_prompt = [t for t in span.listed(len(extent.prompt)) if t < len(extent.prompt)]
        if count == len(in_prompt) < len(span.listed(extent.generated_on or extent.length)):
            return within_prompt(edit, extent, backend)
    if span.onward is None:
        return span
    stop = extent.length
    if extent.generated_on is not None:  # it may have ended before its vectors did
        stop = max(extent.generated_on, span.onward + count - len(span.positions))
    return Span([*span.positions, *range(span.onward, stop)])


def _noise(
    edit: Noise, span: Span, layers: list[int], extent: Extent, width: int
) -> list[EditStep]:
    span, steps = Span(span.listed(max(extent.length, (span.onward or 0) + 1))), list[EditStep]()
    for layer in layers:
        randoms = (np.random.default_rng([edit.seed, layer, t]) for t in span.positions)
        draws = np.stack([random.standard_normal(width, np.float32) for random in randoms])
        name, value = f"noise {edit.std}", torch.tensor(edit.std * draws)
        steps.append({**span.at(layer), "kind": "add", "value": value, "name": name})
    return steps


def _masks(
    edit: Mask, span: Span, layers: list[int], extent: Extent, backend: Backend
) -> list[EditStep]:
    read_at = _read_at(edit.sources, span, extent, backend)
    # Of a generation, the last position that it might have come to.
    last = extent.length - 1 if extent.generated_on is None else extent.reach - 1
    hidden = set(read_at)
    for position in [*span.positions, *([] if span.onward is None else [last])]:
        if all(source in hidden for source in range(position + 1)):
            raise InputError(
                f"This mask leaves position {position} nothing to read. Leave it a source, or "
                "ablate the attention."
            )
    steps: list[EditStep] = []
    for layer in layers:
        heads = None if edit.head is None else units_of(edit.head, layer, backend)
        step: MaskStep = {
            **span.at(layer, "scores"),
            "kind": "mask",
            "read_at": read_at,
            "heads": heads,
            "last": last,
        }
        steps.append(step)
    return steps


def _read_at(sources: Positions, span: Span, extent: Extent, backend: Backend) -> list[int]:
    read_at = span_of(sources, extent, backend).listed(extent.reach)
    if span.onward is None and min(read_at) > max(span.positions):
        raise InputError(
            f"Position {max(span.positions)} cannot read the later position {min(read_at)}. "
            "Give sources at or before the edit's position."
        )
    return read_at


def _unreading(
    edit: Ablate, sources: Positions, span: Span, layer: int, extent: Extent, backend: Backend
) -> EditStep:
    heads, read_at = units_of(edit.head, layer, backend), _read_at(sources, span, extent, backend)
    return {
        **span.at(layer, "attention"),
        "kind": "unread",
        "read_at": read_at,
        "heads": None if edit.head is None else heads,
        "propagate": bool(edit.propagate),
    }


def _for_each_layer(vectors: np.ndarray, axes: int, count: int, width: int) -> np.ndarray:
    fits_layers = vectors.ndim <= axes or vectors.shape[:-axes] == (count,)
    if vectors.shape[-1:] != (width,) or not vectors.size or not fits_layers:
        raise InputError(
            f"The vector has shape {vectors.shape}, and this model's states have ({width},). "
            f"Give one of that size, or one for each of the {count} layers."
        )
    return np.broadcast_to(vectors, (count, *vectors.shape[-axes:]))


def _projections(edit: Remove | Swap, span: Span, layers: list[int], width: int) -> list[EditStep]:
    if isinstance(edit, Remove):
        bases = _for_each_layer(np.atleast_2d(edit.vectors), 2, len(layers), width)
    else:
        pair = [_for_each_layer(each, 1, len(layers), width) for each in (edit.first, edit.second)]
        bases = np.stack(pair, axis=1)
    steps: list[EditStep] = []
    for layer, basis in zip(layers, bases.astype(float), strict=True):
        lengths = np.linalg.norm(basis, axis=1, keepdims=True)
        if not lengths.all():
            raise InputError("A vector is zero, and has no direction. Leave it out.")
        dual = np.linalg.pinv(basis / lengths, SMALLEST_DIRECTION) / lengths.T
        if isinstance(edit, Swap) and not np.allclose(basis @ dual, np.eye(2), atol=1e-3):
            raise InputError("The two vectors of a Swap are parallel. Give different directions.")
        steps.append(
            {
                **span.at(layer),
                "kind": "project",
                "swaps": isinstance(edit, Swap),
                "basis": torch.tensor(basis).float(),
                "dual": torch.tensor(dual).float(),
            }
        )
    return steps
