"""What every result shares."""

from __future__ import annotations

import itertools
import pkgutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from ..edits.description import Description
from ..errors import InputError, import_extra
from ..support.files import PathLike
from ..support.metrics import unit_of, words_of
from ..support.records import Frozen, JsonObject, jsonable, load, save_result, storable
from ..text.prompts import Tokenized
from ..version import JSON_SCHEMA, VERSION
from .old_descriptions import upgraded

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame
    from rich.console import ConsoleRenderable


# A position or a variant: by its number, or by a name such as the text that stands there.
Label = int | float | str
# One observation of a tidy table, by column.
Row: TypeAlias = dict[str, Any]


class Measure(NamedTuple):
    """A field of which a summary gives means. One without a ``title`` is in its files alone."""

    axes: tuple[str, ...] = ()
    title: str = ""  # with its unit in brackets
    over: str | None = None  # its mean is divided by that of this measure


@storable
@dataclass(frozen=True)
class Info:
    """How a result was made. A field is None or empty where the method has no use for it.

    Attributes:
        model, revision, dtype, remote, route, version: What ran, where, and by which release.
        method, carrier, carrier_scale, anchors: How states got to the head.
        calibration_rank, calibration_fingerprint, lens_fingerprint: What had been fitted.
        edits: The text of each edit.
        through_edits: Whether the layers that carried a state had the edits too.
        experiment: A digest that edits share if they differ only in positions and sources.
        derivatives: Where any derivatives came from.
        logit_cap: The model's soft cap, before which logits are read.
    """

    model: str
    revision: str | None
    dtype: str
    method: str | None = None
    calibration_rank: int | None = None
    calibration_fingerprint: str | None = None
    lens_fingerprint: str | None = None
    edits: tuple[Description, ...] = ()
    derivatives: str | None = None
    remote: bool = False
    version: str = VERSION
    route: str = "opened"
    carrier: str | None = None
    carrier_scale: float | None = None
    anchors: tuple[int, ...] = ()
    experiment: str | None = None
    logit_cap: float | None = None
    through_edits: bool | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "edits", tuple(map(upgraded, self.edits)))

    def to_json(self) -> JsonObject:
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
            "edits": list(map(str, self.edits)),
            **({} if self.through_edits is None else {"through_edits": self.through_edits}),
        }

    def of_method(self) -> JsonObject:
        """As JSON, what only some methods have."""
        names = ("carrier", "carrier_scale", "anchors")
        return {name: jsonable(getattr(self, name)) for name in names if getattr(self, name)}


class Result(Frozen):
    """What every call gives. It is immutable, and shows as tables in a notebook and by ``print``.

    All but directions, readings of vectors, examples, steerings and generations also have
    ``plot()``, which gives a matplotlib figure.

    Attributes:
        info: How it was made.
        prompt: Its ``text``, ``ids``, ``tokens`` and ``columns``.
        target: Where there is one, its ``tokens`` and ``ids``.
        top_id: The model's top token.
        correct: Under edits, whether the unedited model gets the prompt right.
        noise: What rounding alone does to an effect, as a root mean square. It is 0 in float32.
        metric: The name of the one that was asked for, or None.
        caption: What the numbers are, and what their sign means.
    """

    info: Info

    def rows(self) -> Iterator[Row]:
        """A tidy table, one observation a row."""
        raise NotImplementedError

    def to_json(self) -> JsonObject:
        """Built-in values for strict JSON: an undefined cell is None."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
        info = values.pop("info")
        made = {"method": info.method, "derivatives": info.derivatives, **info.of_method()}
        return {**info.to_json(), **made, **jsonable(values), "edits": list(map(str, info.edits))}

    def to_pandas(self) -> DataFrame:
        """A tidy table, one observation a row."""
        return import_extra("pandas", "pandas").DataFrame(self.rows())

    def save(self, path: PathLike) -> None:
        """Write a file that ``load`` opens."""
        save_result(self, path)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        result = load(path)
        if not isinstance(result, cls):
            raise InputError(
                f"{path} holds a {type(result).__name__}, not a {cls.__name__}. Use lfr.load."
            )
        return result

    def __str__(self) -> str:
        """Its tables, as plain text."""
        return str(view("terminal:plain_text")(self))

    def __rich__(self) -> ConsoleRenderable:
        return view("terminal:Tables")(self)

    def _repr_html_(self) -> str:
        return str(view("notebook:html_of")(self))


class Plottable(Result):
    def plot(self, kind: str | None = None) -> Figure:
        """A matplotlib figure. Readings have five kinds: grid, tracked, rank, kl and words."""
        return view("registry:figure_of")(self, kind)


class Measured(Plottable):
    """One prompt's result. It declares its measures, and its rows and summaries follow."""

    prompt: Tokenized
    layers: Any
    metric: str | None = None
    MEASURES: ClassVar[dict[str, Measure]]
    TITLE: ClassVar = "{method}"  # of a summary, which also fills in the {part}
    # Measures by layer and position that are drawn as maps, each with the title of its columns.
    MAPS: ClassVar[dict[str, str]] = {}
    IS_BY_BLOCK: ClassVar = False  # whether its layers are also shown as blocks

    @property
    def caption(self) -> str:
        """What the numbers are, and what their sign means."""
        return ""

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        """For each position, the true ways to call it, the best first."""
        return []

    def axis_tokens(self) -> list[str]:
        """Where its figure has tokens on its axes, those."""
        return []

    def listed_tokens(self) -> dict[str, np.ndarray]:
        """By name, top tokens [layer, position, k], of which a summary gives the most frequent."""
        return {}

    def tracked_labels(self) -> list[tuple[str, str]]:
        """For each tracked token, its text, and what it is there for."""
        return []

    @classmethod
    def titles(cls, present: Collection[str], metric: str | None = None) -> dict[str, str]:
        """Of those measures that a summary has and shows."""
        titles = {
            name: measure.title.replace("(logits)", f"({unit_of(metric)})")
            for name, measure in cls.MEASURES.items()
        }
        if metric is not None:
            titles["base"] = f"The {words_of(metric).title}"
        return {name: title for name, title in titles.items() if title and name in present}

    def labels(self) -> dict[str, tuple[Label, ...]]:
        """Of its own axes, which all results of a summary must share. Others are numbered."""
        return {}

    def measures(self) -> dict[str, np.ndarray | float]:
        """The values of those measures that this result has."""
        values = {name: getattr(self, name) for name in self.MEASURES}
        return {name: value for name, value in values.items() if value is not None}

    def rows(self) -> Iterator[Row]:
        """A row for each cell of the largest measure, with all measures that are defined there."""
        values = {name: np.asarray(value) for name, value in self.measures().items()}
        largest = max(values, key=lambda name: values[name].ndim)
        axes, labels = self.MEASURES[largest].axes, {"layer": self.layers.tolist(), **self.labels()}
        for index in np.ndindex(values[largest].shape):
            at = dict(zip(axes, index, strict=True))
            row: Row = {axis: labels[axis][i] if axis in labels else i for axis, i in at.items()}
            for name, value in values.items():
                if at.keys() >= set(self.MEASURES[name].axes):
                    row[name] = float(value[tuple(map(at.__getitem__, self.MEASURES[name].axes))])
            yield with_columns(row | self.about(), self.prompt)

    def about(self) -> Row:
        """The columns that all of its rows have."""
        return {"prompt": self.prompt.text}

    def is_correct(self) -> bool:
        """Whether the unedited model gets this prompt right."""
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
        return [type(self), *made, self.metric, self.layers.tolist(), self.labels()]

    def _labels(
        self, positions: Iterable[int], names: tuple[Label | None, ...]
    ) -> list[tuple[Label | None, ...]]:
        """The caller's name, then the distance from the end, then the index."""
        pairs = itertools.zip_longest(names, map(int, positions))
        return [(name, position - len(self.prompt), position) for name, position in pairs]

    def _require_unedited(self) -> None:
        if self.info.edits:
            raise InputError("This stored result lacks the unedited model's answer. Run it again.")


def in_logits(info: Info, is_contrast: bool) -> str:
    """What "logits" means in a caption."""
    what = (
        "A contrast is a logit difference"
        if is_contrast
        else "A token's logit is centred: less the mean logit"
    )
    cap = (
        f" Logits are read before the model's soft cap of {info.logit_cap:g}."
        if info.logit_cap
        else ""
    )
    return f"{what}.{cap}"


def of_metric(info: Info, metric: str) -> str:
    """What a caption says of a metric."""
    cap = f", after its soft cap of {info.logit_cap:g}" if info.logit_cap else ""
    return f"The metric is the {words_of(metric).title}, in the model's own output{cap}."


def with_columns(row: Row, prompt: Tokenized) -> JsonObject:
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
