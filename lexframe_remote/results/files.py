"""Results as files. The header is a tree of JSON values, whose arrays lie beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from ..answers import Answer
from ..edits import Ablate, Add, Patch, describe_edit
from ..errors import InputError
from ..files import PathLike
from ..prompts import Prompt
from ..selection import plain
from ..storage import read_file, write_file
from .base import Info, Tokenized
from .interventions import Attribution, Generation, Patching, Steering, Target
from .readings import Comparison, Reading
from .study import Study
from .vectors import Directions, States, TokenChanges, VectorReading, states_with_info

# Stored files name these classes and their fields, so neither can be renamed.
RESULTS = (Attribution, Directions, Generation, Patching, Reading, Steering, Study, VectorReading)
PIECES = (Ablate, Add, Answer, Info, Patch, Prompt, Target, TokenChanges, Tokenized)
RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (*RESULTS, *PIECES)}


def save_result(result: Any, path: PathLike) -> None:
    arrays: dict[str, np.ndarray] = {}
    write_file(path, "result", encode(result, arrays), arrays)


def load(path: PathLike) -> Any:
    """Open any result that was saved with ``save``."""
    tree, arrays = read_file(path, "result")
    try:
        return decode(tree, arrays)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} holds a result that this release does not know ({error}). "
            "Upgrade lexframe-remote."
        ) from None


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Every JSON object in the tree has a "type"."""

    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: encode(item, arrays) for name, item in items.items()}

    kind = type(value).__name__
    if RECORDS.get(kind) is type(value):
        return {
            "type": kind,
            "value": each({f.name: getattr(value, f.name) for f in fields(value)}),
        }
    if isinstance(value, States):
        return {"type": kind, "value": each({"array": np.asarray(value), "info": value.info})}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"type": "texts", "value": value.ravel().tolist(), "shape": value.shape}
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return {"type": "array", "value": name}
    if isinstance(value, Mapping):
        return {"type": kind if isinstance(value, Comparison) else "dict", "value": each(value)}
    if isinstance(value, tuple | slice):
        items = [value.start, value.stop, value.step] if isinstance(value, slice) else list(value)
        return {"type": "slice" if kind == "slice" else "tuple", "value": encode(items, arrays)}
    value = plain(value)
    if isinstance(value, list | range):
        return [encode(item, arrays) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    what = f"the {describe_edit(value)}" if callable(value) else f"a value of type {kind}"
    raise InputError(f"A file cannot hold {what}. Store the result's to_json() instead.")


def decode(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [decode(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    kind, value = tree["type"], tree["value"]
    if kind == "array":
        return arrays[value]
    if kind == "texts":
        return np.array(value, dtype=object).reshape(tree["shape"])
    if kind in ("tuple", "slice"):
        return slice(*value) if kind == "slice" else tuple(decode(value, arrays))
    items = {name: decode(item, arrays) for name, item in value.items()}
    if kind in ("dict", "Comparison"):
        return items if kind == "dict" else Comparison(items)
    return states_with_info(**items) if kind == "States" else RECORDS[kind](**items)
