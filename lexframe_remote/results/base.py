"""What every result shares."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from ..errors import InputError, import_extra
from ..support.files import PathLike
from ..support.records import Frozen, jsonable, load, save_result, storable
from ..text.prompts import Tokenized
from ..version import JSON_SCHEMA, VERSION


@storable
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
    route: str = "opened"
    carrier: str | None = None
    carrier_scale: float | None = None  # of a broadcast
    anchors: tuple[int, ...] = ()

    def to_json(self) -> dict[str, Any]:
        calibration = {"rank": self.calibration_rank, "fingerprint": self.calibration_fingerprint}
        return {
            "schema": JSON_SCHEMA,
            "version": self.version,
            "model": self.model,
            "revision": self.revision,
            "dtype": self.dtype,
            "remote": self.remote,
            "route": self.route,
            "calibration": calibration,
            "edits": list(self.edits),
        }

    def of_method(self) -> dict[str, Any]:
        """As JSON, what only some methods have."""
        names = ("carrier", "carrier_scale", "anchors")
        return {name: jsonable(getattr(self, name)) for name in names if getattr(self, name)}


class Result(Frozen):
    """Subclasses give ``info`` and ``rows``; JSON holds their fields unless they say otherwise."""

    info: Info

    def rows(self) -> Iterator[dict[str, Any]]:
        """A tidy table, one observation a row."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        """Built-in values for strict JSON: an undefined cell is None."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
        info = values.pop("info")
        made = {"method": info.method, "derivatives": info.derivatives, **info.of_method()}
        return {**info.to_json(), **made, **jsonable(values), "edits": list(info.edits)}

    def to_pandas(self) -> Any:
        return import_extra("pandas", "pandas").DataFrame(self.rows())

    def save(self, path: PathLike) -> None:
        save_result(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        result = load(path)
        if not isinstance(result, cls):
            raise InputError(
                f"{path} holds a {type(result).__name__}, not a {cls.__name__}. Use lfr.load."
            )
        return result

    def __rich__(self) -> Any:
        return view("terminal:Tables")(self)

    def _repr_html_(self) -> str:
        return str(view("notebook:html_of")(self))


class Plottable(Result):
    def plot(self, kind: str | None = None) -> Any:
        """A matplotlib figure. Readings have five kinds: grid, tracked, rank, kl and words."""
        return view("plots:figure_of")(self, kind)


class Measured(Plottable):
    """One prompt's result by layer, which a summary can take."""

    prompt: Tokenized
    layers: Any

    def measures(self) -> dict[str, Any]:
        """The fields of which a summary gives means."""
        raise NotImplementedError

    def is_correct(self) -> bool:
        """Whether the model gets this prompt right."""
        raise NotImplementedError

    def setting(self) -> list[Any]:
        """What results must share for their mean to have a meaning."""
        info = self.info
        made = [
            info.model,
            info.revision,
            info.method,
            info.calibration_fingerprint,
            info.lens_fingerprint,
            info.carrier,
            info.anchors,
        ]
        return [type(self), *made, bool(info.edits), self.layers.tolist()]


def with_columns(row: dict[str, Any], prompt: Tokenized) -> dict[str, Any]:
    """The caller's columns come first. One that shares a name with ours gets a prefix."""
    carried = {}
    for name, value in prompt.columns.items():
        while name in row or name in carried:
            name = f"input_{name}"
        carried[name] = value
    return carried | row


def view(name: str) -> Any:
    """Views import results and heavy libraries, so a result finds its own only when it is shown."""
    return pkgutil.resolve_name(f"lexframe_remote.views.{name}")
