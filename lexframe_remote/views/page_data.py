"""What the page draws of a result. Tokens are made visible, and numbers short."""

from __future__ import annotations

from functools import singledispatch

import numpy as np

from ..errors import InputError
from ..methods import method_named
from ..results.base import Result
from ..results.circuits import Attention
from ..results.interventions import Attribution
from ..results.ledger import Ledger
from ..results.noise import CLEARANCE
from ..results.readings import Reading
from ..results.steering import Steering
from ..support.records import JsonObject, jsonable
from .text import (
    band_title,
    edit_lines,
    has_probabilities,
    is_about_words,
    noise_notes,
    notes_on,
    provenance,
    target_title,
    visible,
)

DIGITS = 5
# The whole pattern is drawn up to this many tokens. Beyond, the last ones alone read.
MOST_QUERIES = 512


@singledispatch
def page_data(result: Result) -> JsonObject:
    raise InputError(f"The page does not draw a {type(result).__name__}. Ask for its JSON.")


@page_data.register
def _grid(reading: Reading) -> JsonObject:
    method, is_shown = method_named(reading.info.method), has_probabilities(reading.info)
    ids = [*reading.ids.ravel().tolist(), *reading.output_ids.ravel().tolist()]
    names = dict(zip(ids, [*reading.tokens.ravel(), *reading.output_tokens.ravel()], strict=True))
    tracked = [
        {
            "id": members[0] if len(members) == 1 else None,
            "name": visible(reading.tracked_tokens[column]),
            "firstOf": reading.tracked_first_of[column],
            "probs": _short(reading.tracked_probability[..., column]) if is_shown else None,
            "ranks": reading.tracked_rank[..., column],
        }
        for column, members in enumerate(reading.tracked_members)
    ]
    return dict(
        jsonable(
            {
                "method": reading.info.method,
                "title": method.title,
                "meaning": method.meaning,
                "about": "; ".join([provenance(reading.info), *edit_lines(reading.info)]),
                "note": " ".join(notes_on(reading.as_comparison())) if reading.words_only else "",
                "layers": reading.layers,
                "positions": reading.positions,
                "inputs": list(map(visible, reading.prompt.tokens[reading.positions])),
                "names": {str(token): visible(text) for token, text in names.items()},
                "ids": reading.ids,
                "probs": _short(reading.probs) if is_shown else None,
                "kl": _short(reading.kl) if is_shown else None,
                "output": {
                    "ids": reading.output_ids,
                    "probs": _short(reading.output_probs),
                    "greedy": reading.greedy_ids,
                },
                "tracked": tracked,
                "band": _band(reading) if is_about_words(reading) else None,
            }
        )
    )


@page_data.register
def _with_target(result: Attribution | Ledger) -> JsonObject:
    noise = result.noise if isinstance(result, Attribution) else 0.0
    marked = {"under": CLEARANCE * noise, "noiseNote": " ".join(noise_notes(noise, result.info))}
    return result.to_json() | {"title": target_title(result.target)} | marked


@page_data.register
def _steering(result: Steering) -> JsonObject:
    found = {
        "title": visible(result.target.tokens[0]),
        "met": result.met,
        "verdict": result.verdict,
    }
    return found | {"id": int(result.target.ids[0]), "kl": jsonable(result.kl)}


@page_data.register
def _pattern(result: Attention) -> JsonObject:
    if len(result.shown) != 1:
        raise InputError("The page draws one head. Name it with heads.")
    weights, first = result[result.shown[0]], max(0, len(result.prompt) - MOST_QUERIES)
    rows = [weights[query, : query + 1].astype(float) for query in range(first, len(weights))]
    return {
        "head": result.shown[0],
        "heads": result.weights.shape[1],
        "weights": jsonable([row.round(DIGITS) for row in rows]),
    }


def _band(reading: Reading) -> JsonObject:
    words = [[(visible(w.word), w.weight) for w in each] for each in reading.standing_out()]
    return {"title": band_title(reading), "words": words}


def _short(array: np.ndarray) -> np.ndarray:
    """By significant digits, so that a small probability is not zero."""
    return np.reshape([float(f"{each:.{DIGITS}g}") for each in array.ravel().tolist()], array.shape)
