"""What the layers of one prompt hold about the next token."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from ..errors import InputError
from ..support.files import PathLike
from ..support.records import JsonObject, jsonable, storable
from ..support.selection import Indices, plain, resolve_layers, whole_number
from ..text.answers import Answer
from ..text.prompts import Tokenized
from ..text.targets import AnyOf, Contrast, Tracked, Word
from .base import Info, Label, Measure, Measured, Plottable, Row, in_logits, view, with_columns


class Standing(NamedTuple):
    """A word, and the layers at which it is among the top tokens."""

    word: str
    weight: float
    layers: tuple[int, ...]


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Reading(Measured):
    """One method's reading. Where a lens lacks a layer, numbers are NaN, ids -1 and tokens "".

    Attributes:
        layers, positions, position_names: Those that were read.
        ids, tokens, probs: The top tokens, [layer, position, k]. With ``words_only`` they are words
            alone, though every number is of all tokens.
        kl: From the model's output to the reading, in nats, [layer, position].
        entropy: Of the reading, in nats, [layer, position].
        next_probability, next_rank: Of the token that follows in the prompt, [layer, position].
        output_ids, output_tokens, output_probs: The model's own prediction, [position, k].
        greedy_ids: What a greedy generation writes, [position]. Half precision may round it level
            with the top token.
        tracked_ids, tracked_tokens, tracked_names: [tracked]. A name is as the caller spelt it.
        tracked_probability, tracked_rank, tracked_coefficient: [layer, position, tracked].
        tracked_first_of: The whole answer, where a tracked token is only its first.
        tracked_members: The ids of a set, whose first is in ``tracked_ids``.
        contrasts: Where among the tracked tokens each contrast's two sides begin.
        has_target: Whether the first tracked token is the prompt's target.
    """

    info: Info
    prompt: Tokenized
    layers: np.ndarray
    positions: np.ndarray
    ids: np.ndarray
    tokens: np.ndarray
    probs: np.ndarray
    kl: np.ndarray
    entropy: np.ndarray
    next_probability: np.ndarray
    next_rank: np.ndarray
    output_ids: np.ndarray
    output_tokens: np.ndarray
    output_probs: np.ndarray
    tracked_ids: np.ndarray
    tracked_tokens: np.ndarray
    tracked_names: np.ndarray
    tracked_probability: np.ndarray
    tracked_rank: np.ndarray
    tracked_coefficient: np.ndarray
    tracked_first_of: tuple[str | None, ...] = ()
    tracked_members: tuple[tuple[int, ...], ...] = ()
    has_target: bool = False
    words_only: bool = False
    position_names: tuple[Label | None, ...] = ()
    contrasts: tuple[int, ...] = ()
    correct: bool | None = None
    greedy_ids: np.ndarray | None = None

    MEASURES: ClassVar = {
        "kl": Measure(("layer", "position"), "KL (nats)"),
        "tracked_probability": Measure(("layer", "position", "tracked"), "probability"),
        "tracked_rank": Measure(("layer", "position", "tracked"), "rank"),
        "difference": Measure(("layer", "position", "contrast"), "logit difference"),
        "above_zero": Measure(("layer", "position", "contrast"), "share above zero"),
        "first_layer": Measure(("position", "tracked")),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        whole = self.tracked_first_of or (None,) * len(self.tracked_ids)
        object.__setattr__(self, "tracked_first_of", whole)
        sets = self.tracked_members or tuple((token,) for token in self.tracked_ids.tolist())
        object.__setattr__(self, "tracked_members", sets)
        if self.greedy_ids is None:
            object.__setattr__(self, "greedy_ids", self.output_ids[:, 0])

    def probability(self, token: Tracked) -> np.ndarray:
        """A tracked token's probability, [layer, position]."""
        return self.tracked_probability[..., self._column(token)]

    def rank(self, token: Tracked) -> np.ndarray:
        """A tracked token's rank, [layer, position]. The top token has rank 1."""
        return self.tracked_rank[..., self._column(token)]

    @property
    def differences(self) -> np.ndarray:
        """Each contrast's logit difference, before any soft cap: [layer, position, contrast]."""
        first = np.array(self.contrasts, dtype=int)
        return self.tracked_coefficient[..., first] - self.tracked_coefficient[..., first + 1]

    @property
    def caption(self) -> str:
        return in_logits(self.info, is_contrast=True) if self.contrasts else ""

    def coefficient(self, token: Tracked | Contrast) -> np.ndarray:
        """A tracked token's logit minus the mean logit, before any soft cap: [layer, position].

        Of a ``Contrast``, the logit difference.
        """
        if isinstance(token, Contrast):
            first, second = (self._column(side) for side in (token.token, token.against))
            return self.tracked_coefficient[..., first] - self.tracked_coefficient[..., second]
        return self.tracked_coefficient[..., self._column(token)]

    def first_layer(self, token: Tracked, *, top: int = 1, settled: bool = False) -> np.ndarray:
        """The first layer read at which a tracked token is among the ``top``: [position].

        NaN if there is none. With ``settled``, it must stay there in every later layer read.
        """
        return self._arrival(self.rank(token), top, settled)

    def band(self) -> np.ndarray:
        """The layers read, or of all layers the middle three fifths, between input and output."""
        read = np.unique(self.layers)
        is_all = len(read) == read[-1] + 1
        return read[len(read) // 5 : len(read) - len(read) // 5] if is_all else read

    def standing_out(
        self, layers: Indices | None = None, *, count: int = 5
    ) -> list[list[Standing]]:
        """For each position, the top tokens that stand out over these layers, or the ``band``.

        Spellings of a word are merged. Its weight is the mean over the layers of 1 / its place.
        """
        chosen = self.band() if layers is None else resolve_layers(layers, int(self.layers.max()))
        if missing := sorted(set(chosen) - set(self.layers.tolist())):
            raise InputError(f"Layer {missing[0]} was not read. Choose among those that were.")
        rows = {int(layer): self.layers.tolist().index(layer) for layer in chosen}
        found = []
        for tokens in self.tokens.swapaxes(0, 1):
            places: dict[str, dict[int, int]] = {}
            names: dict[str, str] = {}
            for k, (layer, i) in itertools.product(range(tokens.shape[1]), rows.items()):
                if word := tokens[i, k].strip(" ") or tokens[i, k]:
                    names.setdefault(word.casefold(), word)
                    places.setdefault(word.casefold(), {}).setdefault(layer, k + 1)
            words = [
                Standing(names[key], sum(1 / k for k in at.values()) / len(rows), tuple(sorted(at)))
                for key, at in places.items()
            ]
            found.append(
                sorted(words, key=lambda word: -word.weight)[: whole_number(count, "count")]
            )
        return found

    def measures(self) -> JsonObject:
        arrivals = [
            self._arrival(ranks, 1, False) for ranks in np.moveaxis(self.tracked_rank, 2, 0)
        ]
        fields = {
            name: getattr(self, name) for name in ("kl", "tracked_probability", "tracked_rank")
        }
        if self.contrasts:
            fields |= {
                "difference": self.differences,
                "above_zero": np.heaviside(self.differences, 0),
            }
        return fields | {"first_layer": np.reshape(arrivals, (-1, len(self.positions))).T}

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        return self._labels(self.positions, self.position_names)

    def tracked_labels(self) -> list[tuple[str, str]]:
        roles = dict.fromkeys((first + 1 for first in self.contrasts), "against")
        roles |= {0: "target"} if self.has_target else {}
        return [(token, roles.get(i, "tracked")) for i, token in enumerate(self.tracked_tokens)]

    def is_correct(self) -> bool:
        if self.correct is not None:
            return self.correct
        positions, last = self.positions.tolist(), len(self.prompt) - 1
        if last not in positions or not (self.has_target or len(self.tracked_ids) == 1):
            raise InputError(
                "To tell which prompts the model gets right, a reading needs the last position and "
                "one answer. Read that position, and track one token or give a target."
            )
        self._require_unedited()
        return self.output_ids[positions.index(last), 0] in self.tracked_members[0]

    def _arrival(self, ranks: np.ndarray, top: int, settled: bool) -> np.ndarray:
        order = [i for i in np.argsort(self.layers) if not np.isnan(ranks[i]).all()]
        if not order:
            return np.full(len(self.positions), np.nan)
        reached = ranks[order] <= whole_number(top, "top")
        if settled:
            reached = np.logical_and.accumulate(reached[::-1])[::-1]
        return np.where(reached.any(0), self.layers[order][reached.argmax(0)], np.nan)

    def rows(self) -> Iterator[Row]:
        """A row for each top token and each tracked token of each state.

        A contrast's ``difference`` stands in the row of its first side.
        """
        differences = self.differences
        for i, j in np.ndindex(self.kl.shape):
            state = {
                "prompt": self.prompt.text,
                "method": self.info.method,
                "edits": "; ".join(self.info.edits),
                "layer": int(self.layers[i]),
                "position": int(self.positions[j]),
                "input_token": self.prompt.tokens[self.positions[j]],
                "kl": float(self.kl[i, j]),
                "entropy": float(self.entropy[i, j]),
            }
            top = (self.ids[i, j], self.tokens[i, j], self.probs[i, j])
            ranks = np.where(top[0] >= 0, np.arange(1, len(top[0]) + 1), np.nan)
            tracked = (self.tracked_ids, self.tracked_tokens, self.tracked_probability[i, j])
            leads = dict(zip(self.contrasts, differences[i, j].tolist(), strict=True))
            for kind, each in (
                ("top", (*top, ranks, [None] * len(ranks))),
                ("tracked", (*tracked, self.tracked_rank[i, j], self.tracked_first_of)),
            ):
                for column, cells in enumerate(zip(*each, strict=True)):
                    token_id, token, probability, rank, first_of = cells
                    row = state | {"kind": kind, "token_id": int(token_id), "token": token}
                    row |= {
                        "probability": float(probability),
                        "rank": _whole(rank),
                        "first_of": first_of,
                    }
                    if self.contrasts:
                        row["difference"] = leads.get(column) if kind == "tracked" else None
                    yield with_columns(row, self.prompt)

    def setting(self) -> list[Any]:
        return [*super().setting(), bool(self.info.through_edits)]

    def to_json(self) -> JsonObject:
        return self.as_comparison().to_json()

    def save_html(self, path: PathLike) -> None:
        """One page that works offline."""
        self.as_comparison().save_html(path)

    def as_comparison(self) -> Comparison:
        return Comparison({str(self.info.method): self})

    def __repr__(self) -> str:
        shape = f"{len(self.layers)} layers, {len(self.positions)} positions"
        return f"<Reading {self.info.method} of {self.prompt.text[:40]!r}: {shape}>"

    def _column(self, token: Tracked | Sequence[Tracked]) -> int:
        if isinstance(token, Answer):  # it is known by its text, with or without a space in front
            spellings = (
                [token.text] if token.as_typed else [token.text.strip(), f" {token.text.strip()}"]
            )
            token = next((each for each in spellings if each in self.tracked_names), token.text)
        token = repr(token) if isinstance(token, Word | AnyOf) else token
        by_text = isinstance(token, str)
        key: Any = token if by_text else (plain(token),)
        names = [self.tracked_names.tolist(), self.tracked_tokens.tolist()]
        for known in names if by_text else [list(self.tracked_members)]:
            if key in known:
                return int(known.index(key))
        raise InputError(f"{token!r} was not tracked. Read again with track=[{token!r}].")


@storable
class Comparison(dict[str, Reading], Plottable):
    """``{method: Reading}`` for one prompt, from one run."""

    @property
    def first(self) -> Reading:
        """All readings share its prompt, layers, positions and output."""
        return next(iter(self.values()))

    @property
    def info(self) -> Info:  # type: ignore[override]
        infos = [reading.info for reading in self.values()]
        calibrated = next((info for info in infos if info.calibration_fingerprint), infos[0])
        own: Any = {"lens_fingerprint": None, "carrier": None, "carrier_scale": None, "anchors": ()}
        return replace(calibrated, method=",".join(self), **own)

    def rows(self) -> Iterator[Row]:
        for reading in self.values():
            yield from reading.rows()

    def to_json(self) -> JsonObject:
        first = self.first
        output = {
            "ids": first.output_ids,
            "tokens": first.output_tokens,
            "probs": first.output_probs,
        }
        shared = {"prompt": first.prompt, "layers": first.layers, "positions": first.positions}
        readings = {method: _reading_json(reading) for method, reading in self.items()}
        return self.info.to_json() | jsonable(shared | {"output": output}) | {"readings": readings}

    def save_html(self, path: PathLike) -> None:
        """One page that works offline."""
        view("page:write_page")([self], path)

    def as_comparison(self) -> Comparison:
        return self

    def stored_fields(self) -> dict[str, Reading]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Comparison, (dict(self),)

    def _refuse_change(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A Comparison cannot be changed. Copy it with dict().")

    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change


def _whole(rank: float) -> int | float:
    return float(rank) if np.isnan(rank) else int(rank)


def _reading_json(reading: Reading) -> JsonObject:
    def ranks(array: np.ndarray) -> list[list[int | float]]:
        return [[_whole(rank) for rank in row] for row in array]

    tracked = [
        {
            "id": token_id,
            "token": reading.tracked_tokens[column],
            "probability": reading.tracked_probability[..., column],
            "rank": ranks(reading.tracked_rank[..., column]),
            "coefficient": reading.tracked_coefficient[..., column],
        }
        | ({"first_of": whole} if whole else {})
        | ({"members": members} if len(members := reading.tracked_members[column]) > 1 else {})
        for column, (token_id, whole) in enumerate(
            zip(reading.tracked_ids, reading.tracked_first_of, strict=True)
        )
    ]
    contrasts = [
        {
            "tokens": reading.tracked_tokens[first : first + 2],
            "difference": reading.differences[..., index],
        }
        for index, first in enumerate(reading.contrasts)
    ]
    defined = reading.ids >= 0
    return jsonable(
        {
            "ids": np.where(defined, reading.ids.astype(object), None),  # type: ignore[call-overload]
            "tokens": np.where(defined, reading.tokens, None),  # type: ignore[call-overload]
            "probs": reading.probs,
            "kl": reading.kl,
            "entropy": reading.entropy,
            "next_probability": reading.next_probability,
            "next_rank": ranks(reading.next_rank),
            "tracked": tracked,
            **({"contrasts": contrasts} if contrasts else {}),
            "lens": reading.info.lens_fingerprint,
            **({"words_only": True} if reading.words_only else {}),
            **reading.info.of_method(),
        }
    )
