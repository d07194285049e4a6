"""One edit, checked against a prompt, as the steps that the engine takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from ..backends.base import Backend
from ..context import warn
from ..edits import Ablate, Add, Declared, Keep, Mask, Noise, Patch, Remove, Swap
from ..engine.passes.steps import EditStep, MaskStep, Place, PlacePart, Source, StepAt, WritePart
from ..errors import InputError
from ..support.selection import resolve_index, resolve_indices, whole_number
from ..text import positions as places
from ..text.positions import Positions
from ..text.prompts import PromptLike, Tokenized
from .components import components_of, count_of, units_of
from .means import Means
from .prompts import resolve_source

# Of the largest singular value: a direction below this is rounding, not part of a span.
SMALLEST_DIRECTION = 1e-5
FEW_FOR_A_MEAN = 5
PARTS: dict[str, list[Literal["state"] | WritePart]] = {
    "state": ["state"],
    "layer": ["attention", "mlp"],
    "attention": ["attention"],
    "mlp": ["mlp"],
}


@dataclass(frozen=True)
class Extent:
    """Names and negative positions count within ``prompt``; others may go up to ``reach``.

    The model runs on the first ``length`` positions at most. Where a generation is read, it had
    run on the first ``generated_on``, so its edits need have no value for a later one.
    """

    prompt: Tokenized
    reach: int
    length: int
    means: Means
    generated_on: int | None = None

    @property
    def needed(self) -> int:
        """The positions for which an edit of them all must have a value."""
        return min(self.length, self.generated_on or self.length)


@dataclass(frozen=True)
class Span:
    """Some positions, and all from ``onward`` on."""

    positions: list[int]
    onward: int | None = None

    def at(self, layer: int, part: PlacePart = "state", head: int | None = None) -> StepAt:
        place = Place(layer=layer, part=part, head=head)
        return {"place": place, "sequence": 0, "positions": self.positions, "onward": self.onward}

    def listed(self, stop: int) -> list[int]:
        return sorted([*self.positions, *(() if self.onward is None else range(self.onward, stop))])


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
        span, source = _patch_source(edit, span, extent, backend)
    elif edit.mean is not None:
        span, source = _mean_source(edit, span, extent, backend)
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


def span_of(position: Positions, extent: Extent, backend: Backend) -> Span:
    """Where tokens follow the prompt, a range with an open end covers them too."""
    if isinstance(position, str) and position in ("all", "generated"):
        return Span([], 0 if position == "all" else len(extent.prompt) - 1)
    located = places.parsed(places.locate(position, extent.prompt, backend.vocabulary))
    found: list[int] = []
    onward: list[int] = []
    if not located:
        raise InputError("No position is selected. Choose some.")
    for item in located:
        if not (isinstance(item, slice) and item.stop is None and _goes_on(extent)):
            found += resolve_indices([item], len(extent.prompt), "position", extent.reach)
            continue
        start = resolve_index(item.start or 0, len(extent.prompt), "position", extent.reach)
        if item.step in (None, 1):
            onward.append(start)
        else:
            found += range(start, extent.length, whole_number(item.step, "A range's step"))
    is_covered = any(t >= start for start in onward for t in found) or len(onward) > 1
    if is_covered or len(set(found)) < len(found):
        raise InputError(f"An edit names a position twice in {position!r}. Name each once.")
    return Span(found, onward[0] if onward else None)


def _goes_on(extent: Extent) -> bool:
    return extent.reach > len(extent.prompt)


def _within_prompt(edit: Add | Ablate | Patch, extent: Extent, backend: Backend) -> Span:
    """For an edit with an open end, which has values for the prompt's positions alone."""
    backend.reporter.say_once(
        f"This {type(edit).__name__} has no values for positions past the prompt, so it ends there."
    )
    return span_of(edit.position, replace(extent, reach=len(extent.prompt)), backend)


def _is_open_range(position: Positions) -> bool:
    is_word = isinstance(position, str) and position in ("all", "generated")
    return not is_word and any(
        isinstance(item, slice) and item.stop is None for item in places.parsed(position)
    )


def _setting_of_units(at: StepAt, source: Source | None, units: torch.Tensor) -> EditStep:
    return {**at, "kind": "set", "source": source, "propagate": True, "units": units}


def _keeping(edit: Keep, extent: Extent, backend: Backend) -> list[EditStep]:
    """One step for each layer, which says at which positions each head is set."""
    everywhere = Span([], 0)
    if edit.mean is not None:
        like = Ablate(1, position="all", mean=edit.mean, pool=False)
        span, source = _mean_source(like, everywhere, extent, backend, can_pool=False)
    else:
        span, source = _patch_source(
            Patch(1, edit.source, position="all"), everywhere, extent, backend
        )
        if len(span.positions) < extent.needed:
            raise InputError(
                f"The source has no position {len(span.positions)} to take the other heads from. "
                f"Give mean= prompts of {extent.length} tokens, or work within the prompt."
            )
        _warn_if_unedited(len(span.positions), extent)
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
    if _goes_on(extent) and _is_open_range(edit.position):
        in_prompt = [t for t in span.listed(len(extent.prompt)) if t < len(extent.prompt)]
        if count == len(in_prompt) < len(span.listed(extent.generated_on or extent.length)):
            return _within_prompt(edit, extent, backend)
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


def _patch_source(edit: Patch, span: Span, extent: Extent, backend: Backend) -> tuple[Span, Source]:
    appended = extent.prompt.appended_ids()
    source, chosen = resolve_source(edit.source, backend, edit.source_position, appended)
    if chosen is not None:
        chosen = places.locate(chosen, source.prompt, backend.vocabulary)
    length, source_length = len(extent.prompt), len(source.prompt)

    def taken_at(positions: list[int]) -> Source:
        return {"ids": [source.ids], "positions": [positions], "pooled": False, "key": None}

    selection, is_open = edit.position, _goes_on(extent) and _is_open_range(edit.position)
    if span.onward is not None or is_open:
        selection = -1 if isinstance(selection, str) and selection == "generated" else selection
        if chosen is not None or (not is_open and selection == -1):
            wanted = selection if chosen is None else chosen
            single = resolve_indices(wanted, source_length, "source position")
            if len(single) == 1:  # one value serves every position, the new ones too
                return span, taken_at(single)
        goes_on = extent.length > length
        span = (
            _within_prompt(edit, extent, backend)
            if is_open and goes_on
            else Span([t for t in span.listed(length) if t < length])
        )
    if chosen is None and places.has_names(selection):
        chosen = places.pair(extent.prompt, selection, source.prompt, None, backend.vocabulary)[0]
        if places.UNPAIRED in chosen:
            raise places.unpaired(length, source_length)
    if chosen is None and length != source_length and places.depends_on_length(selection):
        raise places.unpaired(length, source_length)
    wanted = selection if chosen is None else chosen
    return span, taken_at(places.in_source(wanted, len(span.positions), source_length))


def _mean_source(
    edit: Ablate, span: Span, extent: Extent, backend: Backend, can_pool: bool = True
) -> tuple[Span, Source]:
    given, appended = tuple(edit.mean or ()), extent.prompt.appended_ids()
    word = edit.position if isinstance(edit.position, str) else None
    selection: Positions
    if edit.pool:
        selection, is_pooled = "all", True
    elif word == "all" and edit.pool is None:
        warn(
            'A mean at position="all" pools all tokens, so it also removes what marks each '
            "position. Say pool=False for each position's own mean, or pool=True."
        )
        selection, is_pooled = "all", True
    elif word == "all":
        given, count = _lined_up(given, extent, can_pool)
        selection, is_pooled, span = slice(0, count), False, Span(list(range(count)))
    elif word == "generated":
        selection, is_pooled = -1, True
    else:
        if _goes_on(extent) and _is_open_range(edit.position):
            span = _within_prompt(edit, extent, backend)
        selection, is_pooled = edit.position, False
    found = extent.means.at(given, selection, appended)
    if not is_pooled and any(len(each) != len(span.positions) for each in found.positions):
        cause = "The mean's prompts do not each have the edit's number of positions"
        if edit.pool is not None:
            raise InputError(f"{cause}. Give prompts of one length, or pool=True.")
        warn(f"{cause}, so one mean is pooled over them. Give prompts of one length, or pool=True.")
        is_pooled = True
    key = f"{found.key} {is_pooled}"
    return span, {"ids": found.ids, "positions": found.positions, "pooled": is_pooled, "key": key}


def _lined_up(
    given: tuple[PromptLike, ...], extent: Extent, can_pool: bool
) -> tuple[tuple[PromptLike, ...], int]:
    """The prompts that give each position its own mean, and how many positions they serve."""
    lengths = list(map(len, extent.means.at(given, "all", extent.prompt.appended_ids()).ids))
    own = len(extent.prompt)
    fewest = FEW_FOR_A_MEAN if can_pool else 1  # a pooled mean would serve better than a poor one
    if len(set(lengths)) > 1 and lengths.count(own) >= fewest and extent.needed <= own:
        given = tuple(each for each, length in zip(given, lengths, strict=True) if length == own)
        lengths = [own]
        extent.means.backend.reporter.say_once(
            "The mean's prompts differ in length, so a prompt's means are over those of its own."
        )
        if len(given) < FEW_FOR_A_MEAN:
            warn(
                f"Fewer than {FEW_FOR_A_MEAN} of the mean's prompts are as long as an edited one, "
                "so its means say little. Give more of each length."
            )
    if min(lengths) < extent.needed:
        raise InputError(
            f"Position {min(lengths)} has no mean of its own, since a prompt of the mean ends "
            f"before it. Give prompts of {extent.needed} "
            f"tokens{', or pool=True' if can_pool else ''}."
        )
    count = min(*lengths, extent.length)
    _warn_if_unedited(count, extent)
    if extent.generated_on is None and set(lengths) not in ({extent.length}, {own}):
        warn("A mean's prompts are longer than the edited one, and are lined up from their start.")
    return given, count


def _warn_if_unedited(count: int, extent: Extent) -> None:
    if count < extent.length:
        warn(
            f"An edit of this generation has no values from position {count} on, which it never "
            'ran on, so that stays unedited. Read positions="generated".'
        )
