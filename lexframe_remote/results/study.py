"""The result of a study."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..support.records import JsonObject, jsonable, storable
from .base import Info, Plottable, Row


@storable
@dataclass(frozen=True, eq=False)
class Study(Plottable):
    """What a study measured.

    ``methods[method][statistic]`` has a "mean" and its 95% interval from "low" to "high".
    Most also have "by_layer", with the same three as lists along ``layers``. ``details`` holds
    what is no mean over layers, such as a fit. ``name`` and ``settings`` say which study ran,
    and how.
    """

    info: Info
    name: str
    settings: JsonObject
    layers: list[int]
    methods: dict[str, dict[str, dict[str, Any]]]
    details: JsonObject = field(default_factory=dict)

    def rows(self) -> Iterator[Row]:
        """The means have no layer. A study of several sets has each, after the mean over them."""
        for name, methods in [(None, self.methods), *self.details.get("sets", {}).items()]:
            about = {"study": self.name} | ({"set": name} if "sets" in self.details else {})
            yield from (about | row for row in self._rows_of(methods))

    def _rows_of(self, methods: dict[str, dict[str, Any]]) -> Iterator[Row]:
        for method, statistics in methods.items():
            for statistic, each in statistics.items():
                shared = {"method": method, "statistic": statistic}
                yield shared | {"layer": None} | {key: each[key] for key in ("mean", "low", "high")}
                for index, layer in enumerate(self.layers if "by_layer" in each else []):
                    by_layer = {key: values[index] for key, values in each["by_layer"].items()}
                    yield shared | {"layer": layer} | by_layer

    def to_json(self) -> JsonObject:
        values = {
            name: getattr(self, name) for name in ("settings", "layers", "methods", "details")
        }
        return self.info.to_json() | {"study": self.name} | jsonable(values)
