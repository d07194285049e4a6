"""Which tables and which picture show a result. A view registers for its result's type."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache, singledispatch
from typing import TYPE_CHECKING, NamedTuple

from ..errors import InputError, import_extra
from ..results.base import Result
from ..results.interventions import Generations
from .tables.sheet import Sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Room(NamedTuple):
    """What a table may take: columns of text, and tokens for each state."""

    width: int
    top_k: int = 1


@singledispatch
def tables(result: Result | Generations, room: Room) -> Iterable[Sheet]:
    raise InputError(f"A {type(result).__name__} has no table. Use its to_pandas().")


@singledispatch
def picture(result: Result) -> Figure:
    raise InputError(f"A {type(result).__name__} has no picture. Leave --plot out.")


@singledispatch
def picture_of_kind(result: Result, kind: str) -> Figure:
    raise InputError("Only readings have several kinds of plot. Leave the kind out.")


def sheets_of(result: Result | Sheet, width: int, top_k: int = 1) -> list[Sheet]:
    return [result] if isinstance(result, Sheet) else list(each_sheet(result, width, top_k))


def each_sheet(result: Result | Generations, width: int, top_k: int = 1) -> Iterable[Sheet]:
    _import_views("tables")
    return tables(result, Room(width, top_k))


def figure_of(result: Result, kind: str | None) -> Figure:
    """matplotlib is optional, and is imported on first use."""
    import_extra("matplotlib", "plot")
    _import_views("figures")
    from .figures.canvas import finish

    return finish(picture(result) if kind is None else picture_of_kind(result, kind))


@cache
def _import_views(folder: str) -> None:
    package = importlib.import_module(f".{folder}", __package__)
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f".{module.name}", package.__name__)
