"""Immutable records of arrays, as JSON and in their stored form.

The stored form is a tree of JSON values, whose arrays lie beside it. It names each record's class
and fields, so neither can be renamed.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from ..errors import InputError
from .files import PathLike
from .hub_files import fetched
from .selection import plain
from .storage import read_file, write_file

Kind = TypeVar("Kind", bound=type)

JsonObject: TypeAlias = dict[str, Any]

STORABLE: dict[str, Any] = {}


def storable(kind: Kind) -> Kind:
    """For a dataclass, or for a class with ``stored_fields`` and ``from_stored``."""
    STORABLE[kind.__name__] = kind
    return kind


class Frozen:
    """For frozen dataclasses: fields annotated as arrays become read-only arrays."""

    def __post_init__(self) -> None:
        for member in fields(self):  # type: ignore[arg-type]
            value = getattr(self, member.name)
            if "ndarray" in str(member.type) and value is not None:
                array = np.array(value)
                array = array.astype(object) if array.dtype.kind == "U" else array
                array.flags.writeable = False
                object.__setattr__(self, member.name, array)


def jsonable(value: Any) -> Any:
    if hasattr(value, "to_json"):
        return value.to_json()
    if isinstance(value, np.ndarray | np.generic):
        return jsonable(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return str(value)
    return value if value is None or isinstance(value, int) else repr(value)


def spelt_out(value: Any) -> Any:
    """Every field of a setting, as JSON can hold it. A ``repr`` leaves some out."""
    if hasattr(value, "identity"):  # an edit
        return value.identity()
    if is_dataclass(value):
        members = {each.name: getattr(value, each.name) for each in fields(value)}
        return [type(value).__name__, spelt_out(members)]
    if isinstance(value, dict):
        return [[repr(key), spelt_out(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(spelt_out, value))
    if hasattr(value, "tobytes") and value.dtype != object:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    return repr(value)


def save_result(result: Any, path: PathLike) -> None:
    arrays: dict[str, np.ndarray] = {}
    write_file(path, "result", encode(result, arrays), arrays)


def load(path: PathLike) -> Any:
    """Open any result that was saved with ``save``."""
    tree, arrays = read_file(fetched(path), "result")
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
    if STORABLE.get(kind) is type(value):
        if not is_dataclass(value):
            return {"type": kind, "value": each(value.stored_fields())}
        return {
            "type": kind,
            "value": each({f.name: getattr(value, f.name) for f in fields(value)}),
        }
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"type": "texts", "value": value.ravel().tolist(), "shape": value.shape}
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = value
        return {"type": "array", "value": name}
    if isinstance(value, Mapping):
        return {"type": "dict", "value": each(value)}
    if isinstance(value, tuple | slice):
        items = [value.start, value.stop, value.step] if isinstance(value, slice) else list(value)
        return {"type": "slice" if kind == "slice" else "tuple", "value": encode(items, arrays)}
    value = plain(value)
    if isinstance(value, list | range):
        return [encode(item, arrays) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    what = (
        f"the function {getattr(value, '__qualname__', kind)}"
        if callable(value)
        else f"a value of type {kind}"
    )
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
    return (
        items if kind == "dict" else getattr(STORABLE[kind], "from_stored", STORABLE[kind])(**items)
    )
