"""What the page draws of a result. Tokens are made visible, and numbers short."""

from __future__ import annotations

import base64
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from ..errors import InputError, LexFrameError
from ..methods import method_named
from ..results.base import Info, Result
from ..results.circuits import Attention, Sweep
from ..results.edges import Circuit
from ..results.interventions import Attribution, Generation, Patching
from ..results.ledger import Ledger
from ..results.noise import CLEARANCE
from ..results.readings import Reading
from ..results.steering import Steering
from ..support.metrics import words_of
from ..support.records import JsonObject, jsonable
from .circuit_layout import drawing_of
from .graph_files import arcs_of
from .text import (
    band_title,
    edit_lines,
    has_probabilities,
    is_about_words,
    labels_of,
    measured_title,
    noise_notes,
    notes_on,
    prompt_line,
    provenance,
    target_title,
    visible,
)

DIGITS = 5
# Of attention, in two bytes each. The largest value stands for a weight that is not known.
MOST_WEIGHTS, FULL_WEIGHT = 800_000, 65_534
CIRCUIT_SIZES, EDGES_LISTED = (25, 50, 100, 200), 10


class Part(NamedTuple):
    """Of a reading: so many of its last positions, and of its first top and tracked tokens."""

    positions: int
    top_k: int
    tracked: int


@singledispatch
def page_data(result: Result) -> JsonObject:
    raise InputError(f"The page does not draw a {type(result).__name__}. Ask for its JSON.")


@page_data.register
def _grid(reading: Reading) -> JsonObject:
    return grid_data(reading, None)


def grid_data(reading: Reading, part: Part | None) -> JsonObject:
    part = part or Part(len(reading.positions), reading.ids.shape[-1], len(reading.tracked_ids))
    at, top = slice(-part.positions, None), slice(part.top_k)
    method, is_shown = method_named(reading.info.method), has_probabilities(reading.info)
    ids, output_ids = reading.ids[:, at, top], reading.output_ids[at, :1]
    texts = [*reading.tokens[:, at, top].ravel(), *reading.output_tokens[at, 0]]
    names = dict(zip([*ids.ravel().tolist(), *output_ids[:, 0].tolist()], texts, strict=True))
    tracked = [
        {
            "id": members[0] if len(members) == 1 else -2 - column,
            "name": visible(reading.tracked_tokens[column]),
            "firstOf": reading.tracked_first_of[column],
            "probs": _short(reading.tracked_probability[:, at, column]) if is_shown else None,
            "ranks": reading.tracked_rank[:, at, column],
        }
        for column, members in enumerate(reading.tracked_members[: part.tracked])
    ]
    assert reading.greedy_ids is not None
    return _plain(
        method=reading.info.method,
        title=method.title,
        meaning=method.meaning,
        about=about_of(reading.info),
        note=" ".join(notes_on(reading.as_comparison())) if reading.words_only else "",
        runsLayers=method.responds,
        wordsOnly=reading.words_only,
        layers=reading.layers,
        positions=reading.positions[at],
        inputs=np.array(labels_of(reading.prompt.tokens), object)[reading.positions[at]],
        names={str(token): visible(text) for token, text in names.items()},
        ids=ids,
        probs=_short(reading.probs[:, at, top]) if is_shown else None,
        kl=_short(reading.kl[:, at]) if is_shown else None,
        entropy=_short(reading.entropy[:, at]) if is_shown else None,
        output={
            "ids": output_ids,
            "probs": _short(reading.output_probs[at, :1]),
            "greedy": reading.greedy_ids[at],
        },
        tracked=tracked,
        band=_band(reading, at) if is_about_words(reading) else None,
    )


@page_data.register
def _with_target(result: Attribution | Ledger) -> JsonObject:
    noise = result.noise if isinstance(result, Attribution) else 0.0
    return result.to_json() | {"title": target_title(result.target)} | _noise(noise, result)


@page_data.register
def _sweep(result: Sweep) -> JsonObject:
    return result.to_json() | {"title": target_title(result.target)}


@page_data.register
def _steering(result: Steering) -> JsonObject:
    return _plain(
        phrase=result.phrase,
        ids=result.phrase_ids,
        shown=labels_of(result.phrase_tokens),
        places=[move.position - result.position for move in result.moves],
        written={"ids": result.written_ids, "shown": labels_of(result.written_tokens)},
        flipped=result.flipped,
        kl=result.kl,
    )


@page_data.register
def _generation(result: Generation) -> JsonObject:
    return _plain(text=result.text, ids=result.ids, shown=labels_of(result.tokens))


@page_data.register
def _attention(result: Attention) -> JsonObject:
    """``weights`` is [block, head, query, key] in base64, of as many last queries as fit.

    A query has no weights past its own position.
    """
    _, heads, count, _ = result.weights.shape
    blocks = min(len(result.layers), max(1, MOST_WEIGHTS // (heads * count)))
    sizes = blocks * heads * np.arange(count, 0, -1).cumsum()
    first = count - max(1, int((sizes <= MOST_WEIGHTS).sum()))
    weights = result.weights[:blocks, :, first:][..., np.tri(count - first, count, first, bool)]
    whole = np.nan_to_num(weights.clip(0, 1) * FULL_WEIGHT, nan=FULL_WEIGHT + 1).round()
    return _plain(
        blocks=result.blocks[:blocks],
        heads=heads,
        tokens=labels_of(result.prompt.tokens),
        firstQuery=first,
        shown=result.shown,
        full=FULL_WEIGHT,
        weights=base64.b64encode(whole.astype("<u2").tobytes()).decode(),
    )


@page_data.register
def _patching(result: Patching) -> JsonObject:
    return patching_data(result, len(result.positions))


def patching_data(result: Patching, positions: int) -> JsonObject:
    """Of so many last positions."""
    at, inputs = slice(-positions, None), labels_of(result.prompt.tokens)
    sources = labels_of(result.source_prompt.tokens)
    paired = [None if np.isnan(each) else int(each) for each in result.source_positions[at]]
    return _noise(result.noise, result) | _plain(
        title=measured_title(result),
        caption=result.caption,
        part=result.part,
        sourceText=prompt_line(result.source_prompt.text),
        base=result.base,
        source=result.source,
        layers=result.layers,
        positions=result.positions[at],
        inputs=[inputs[position] for position in result.positions[at]],
        sourcePositions=paired,
        sourceInputs=[None if position is None else sources[position] for position in paired],
        effects=_short(result.effects[:, at]),
        kl=_short(result.kl[:, at]),
        headEffects=None if result.head_effects is None else _short(result.head_effects[:, at]),
    )


@page_data.register
def _circuit(result: Circuit) -> JsonObject:
    first = result.ranking()[:EDGES_LISTED]
    try:
        sizes = [size for size in CIRCUIT_SIZES if len(result.top_numbers(size))]
        pictures, lack = [_picture(result, size) for size in sizes], ""
    except LexFrameError as error:  # Graphviz is optional
        pictures, lack = [], f"There is no picture. {error}"
    return _plain(
        caption=result.caption,
        metric=words_of(result.metric).title,
        base=result.base,
        source=result.source,
        edges=len(result.graph),
        first=list(zip(result.graph.names(first), _short(result.scores[first]), strict=True)),
        pictures=pictures,
        lack=lack,
    )


def about_of(info: Info) -> str:
    return "; ".join([provenance(info), *edit_lines(info)])


def _picture(circuit: Circuit, size: int) -> JsonObject:
    """Of ``top(size)``, in points from its top left corner."""
    arcs = arcs_of(circuit, size)
    labels, boxes, layout = drawing_of(circuit, arcs)

    def placed(points: np.ndarray) -> np.ndarray:
        return (points * [1, -1] + [0, layout.size[1]]).round(1)

    nodes = [
        {
            "name": name,
            "token": labels[name],
            "centre": placed(layout.centres[name]),
            "size": [box.width, box.height],
        }
        for name, box in boxes.items()
    ]
    edges = [
        arc._asdict() | {"name": name, "curve": placed(spline.controls), "tip": placed(spline.tip)}
        for name, arc, spline in zip(circuit.top(size), arcs, layout.splines, strict=True)
    ]
    return {"top": size, "size": layout.size, "nodes": nodes, "edges": edges}


def _noise(noise: float, result: Result) -> JsonObject:
    return _plain(under=CLEARANCE * noise, noiseNote=" ".join(noise_notes(noise, result.info)))


def _band(reading: Reading, at: slice) -> JsonObject:
    words = [[(visible(w.word), w.weight) for w in each] for each in reading.standing_out()[at]]
    return {"title": band_title(reading), "words": words}


def _plain(**values: object) -> JsonObject:
    return dict(jsonable(values))


def _short(array: np.ndarray) -> np.ndarray:
    """By significant digits, so that a small probability is not zero."""
    return np.reshape([float(f"{each:.{DIGITS}g}") for each in array.ravel().tolist()], array.shape)
