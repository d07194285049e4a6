"""What every result shares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from ..errors import InputError, import_extra
from ..files import PathLike
from ..version import JSON_SCHEMA, VERSION


@dataclass(frozen=True)
class Info:
    """How a result was made. The calibration's fields are None where the method needs none."""

    model: str
    revision: str | None
    dtype: str
    method: str | None = None
    calibration_rank: int | None = None
    calibration_fingerprint: str | None = None
    lens_fingerprint: str | None = None
    edits: tuple[str, ...] = ()
    derivatives: str | None = None
    remote: bool = False
    version: str = VERSION

    def to_json(self) -> dict[str, Any]:
        calibration = {"rank": self.calibration_rank, "fingerprint": self.calibration_fingerprint}
        return {
            "schema": JSON_SCHEMA,
            "version": self.version,
            "model": self.model,
            "revision": self.revision,
            "dtype": self.dtype,
            "remote": self.remote,
            "calibration": calibration,
            "edits": list(self.edits),
        }


class Frozen:
    """For frozen dataclasses: fields annotated as arrays become read-only arrays."""

    def __post_init__(self) -> None:
        for own in fields(self):  # type: ignore[arg-type]
            value = getattr(self, own.name)
            if "ndarray" in str(own.type) and value is not None:
                array = np.array(value)
                array = array.astype(object) if array.dtype.kind == "U" else array
                array.flags.writeable = False
                object.__setattr__(self, own.name, array)


@dataclass(frozen=True, eq=False)
class Tokenized(Frozen):
    """A prompt as the model sees it."""

    text: str
    ids: np.ndarray | Any
    tokens: np.ndarray
    columns: Mapping[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def to_json(self) -> dict[str, Any]:
        own = {"text": self.text, "ids": self.ids, "tokens": self.tokens, "columns": self.columns}
        return jsonable(own)


class Result(Frozen):
    """Subclasses give ``info`` and ``rows``; JSON holds their fields unless they say otherwise."""

    info: Info

    def rows(self) -> Iterator[dict[str, Any]]:
        """A tidy table, one observation a row."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        """Built-in values for strict JSON: an undefined cell is None."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
        info = own.pop("info")
        made = {"method": info.method, "derivatives": info.derivatives}
        return {**info.to_json(), **made, **jsonable(own), "edits": list(info.edits)}

    def to_pandas(self) -> Any:
        return import_extra("pandas", "pandas").DataFrame(self.rows())

    def save(self, path: PathLike) -> None:
        from .files import save_result

        save_result(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        from .files import load

        result = load(path)
        if not isinstance(result, cls):
            raise InputError(
                f"{path} holds a {type(result).__name__}, not a {cls.__name__}. Use lfr.load."
            )
        return result

    def __rich__(self) -> Any:
        from ..views.terminal import Tables

        return Tables(self)

    def _repr_html_(self) -> str:
        from ..views.notebook import html_of

        return html_of(self)


class Plottable(Result):
    def plot(self, kind: str | None = None) -> Any:
        """A matplotlib figure. Readings have the kinds "grid", "tracked" and "kl"."""
        from ..views.plots import figure_of

        return figure_of(self, kind)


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
    return value if value is None or isinstance(value, str | int) else repr(value)
