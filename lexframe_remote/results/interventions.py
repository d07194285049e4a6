"""The results of attribution, patching, steering and generation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..edits.base import Edit
from ..errors import InputError
from ..methods import method_named
from ..support.components import head_name as head_name
from ..support.records import Frozen, JsonObject, jsonable, storable
from ..support.selection import WRITE_PARTS
from ..text.prompts import Continuation, Tokenized
from .base import (
    Info,
    Label,
    Measure,
    Measured,
    Result,
    Row,
    in_logits,
    of_metric,
    view,
    with_columns,
)
from .noise import known_noise


@storable
@dataclass(frozen=True, eq=False)
class Target(Frozen):
    """One token or set, measured against the mean logit, or a contrast of two.

    ``ids`` has each set's first member. ``first_of`` is the whole answer, where that is longer.
    """

    ids: np.ndarray | Any
    tokens: np.ndarray
    members: tuple[tuple[int, ...], ...] = ()
    first_of: tuple[str | None, ...] = ()

    def to_json(self) -> JsonObject:
        sets = {"members": self.members} if any(len(each) > 1 for each in self.members) else {}
        longer = {"first_of": self.first_of} if any(self.first_of) else {}
        return jsonable({"ids": self.ids, "tokens": self.tokens} | sets | longer)


class OfTarget(Measured):
    """``top_id`` is the model's answer. Under edits, ``correct`` is the unedited model's
    verdict.
    """

    target: Target
    base: float
    top_id: int | None
    correct: bool | None = None

    def is_correct(self) -> bool:
        if self.correct is not None:
            return self.correct
        if len(self.target.ids) == 2:
            return self.base > 0
        if self.top_id is None:
            raise InputError("This stored result does not hold the model's answer. Run it again.")
        return self.top_id in self.target.members[0]

    def about(self) -> Row:
        target, against = [*self.target.tokens, None][:2]
        return {"prompt": self.prompt.text, "target": target, "against": against}

    def _row(self, cells: Row) -> Row:
        return with_columns(cells | self.about(), self.prompt)


class Effects(OfTarget):
    """``noise`` is the size of an effect that rounding alone gives, as a root mean square.

    It is 0 in float32, and NaN for a result in half precision that was stored without it.
    """

    noise: float

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noise", known_noise(self.noise, self.info.dtype))

    def about(self) -> Row:
        metric = {} if self.metric is None else {"metric": self.metric}
        return super().about() | {"noise": self.noise} | metric

    def _sign_of_a_patch(self) -> str:
        if self.metric is None:
            return "Patched minus unpatched, in logits: positive if the source raises the target."
        return "Patched minus unpatched: positive if the source raises the metric."

    def _what_is_measured(self) -> str:
        if self.metric is None:
            return in_logits(self.info, len(self.target.ids) == 2)
        return of_metric(self.info, self.metric)

    @classmethod
    def pooled(cls, measures: Mapping[str, Any]) -> np.ndarray:
        """All effects among these measures, in one line."""
        arrays = [np.ravel(each) for name, each in measures.items() if name.endswith("effects")]
        return np.concatenate(arrays)


class ByBlock(OfTarget):
    """Effects of the parts of layers, which papers number by block.

    ``alignment`` says how a source's positions were paired.
    """

    layers: np.ndarray
    IS_BY_BLOCK: ClassVar = True

    def setting(self) -> list[Any]:
        names = ("part", "linear", "window", "to", "through_mlps", "propagate")
        kind = [getattr(self, name, None) for name in names]
        return [*super().setting(), *kind, list(self.measures())]

    def strongest_heads(self, count: int = 10) -> dict[str, float]:
        """The heads whose effect is largest in magnitude, by name."""
        if "head_effects" not in (measures := self.measures()):
            raise InputError("This result has no effects of heads. Ask for them with heads=True.")
        return strongest_heads(np.asarray(measures["head_effects"]), self.layers, count)

    @property
    def blocks(self) -> np.ndarray:
        """Each row's index in the model's own list of blocks. The embedding has -1."""
        return self.layers - 1

    def to_json(self) -> JsonObject:
        return super().to_json() | {"blocks": self.blocks.tolist(), "caption": self.caption}


class AtPosition(ByBlock):
    position: int

    def is_correct(self) -> bool:
        if self.position != len(self.prompt) - 1:
            raise InputError(
                "Only the last position tells whether the model gets a prompt right. "
                "Work there, or summarise all prompts."
            )
        return super().is_correct()


def strongest_heads(effects: np.ndarray, layers: np.ndarray, count: int) -> dict[str, float]:
    """Of [layer, ..., head]. A head with several effects is listed with its largest."""
    found: dict[str, float] = {}
    for flat in np.argsort(-np.abs(effects), axis=None)[: np.isfinite(effects).sum()]:
        index = np.unravel_index(flat, effects.shape)
        found.setdefault(head_name(int(layers[index[0]]), int(index[-1])), float(effects[index]))
    return dict(list(found.items())[:count])


def _part_columns(layer: int, part: str, head: int | None) -> JsonObject:
    return {"part": part, "head": head, "name": None if head is None else head_name(layer, head)}


@storable
@dataclass(frozen=True, eq=False)
class Attribution(AtPosition, Effects):
    """How much each write adds to the target: its value with the write, less that without.

    Attributes:
        base: The target in the prediction made at ``position``: a centred logit, or a logit
            difference.
        effects: [layer, part], for the ``layers`` 1 to L and the ``parts`` layer, attention and
            MLP. So row b is block b.
        head_effects: [layer, head].
        neurons, neuron_effects: The largest, in the order of their magnitudes.
        embedding, bias, added: In direct attribution, the shares of the embedding, of the biases of
            the final norm and the head, and of what edits added to later states. With the layers'
            writes they add up to ``base``.
        source, source_position, alignment: Where the replacing writes came from.
        position_name, linear, propagate: As in the call.
    """

    info: Info
    prompt: Tokenized
    source: Tokenized | None
    position: int
    target: Target
    linear: bool
    base: float
    layers: np.ndarray
    effects: np.ndarray
    head_effects: np.ndarray | None
    parts: tuple[str, ...] = WRITE_PARTS
    embedding: float | None = None
    bias: float | None = None
    source_position: int | None = None
    alignment: str | None = None
    top_id: int | None = None
    position_name: Label | None = None
    neurons: tuple[str, ...] = ()
    neuron_effects: np.ndarray | None = None
    added: float | None = None
    correct: bool | None = None
    propagate: bool = False
    noise: float = math.nan

    TITLE: ClassVar = "{method} attribution"
    MEASURES: ClassVar = {
        "base": Measure((), "The target"),
        "effects": Measure(("layer", "part"), "effect (logits)"),
        "head_effects": Measure(("layer", "head"), "effect (logits)"),
    }

    def setting(self) -> list[Any]:
        return [*super().setting(), self.source is None]

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        return self._labels([self.position], (self.position_name,))

    @property
    def caption(self) -> str:
        responds = "Later layers respond, and the write's own layer does not."
        if self.info.method == "direct":
            what = "the write" if self.source is None else "the write minus the source's"
            sign = f"Direct effect, in logits: positive if {what} itself raises the target."
            responds = "No layer responds."
        elif self.source is None:
            sign = "Intact minus removed, in logits: positive if the write raises the target."
        else:
            sign = "Unpatched minus patched, in logits: positive if the source lowers the target."
        if not method_named(self.info.method).responds and self.info.method != "direct":
            responds = "No layer responds: the lens reads the change."
            if self.propagate:
                responds = "The write's own layer responds, and the lens reads the change."
        elif self.propagate:
            responds = "Later layers respond, and the write's own layer too, as to a hook."
        where = "The target is read in the prediction made at the write's own position."
        return f"{sign} {where} {responds} {in_logits(self.info, len(self.target.ids) == 2)}"

    def rows(self) -> Iterator[Row]:
        for i, layer in enumerate(self.layers.tolist()):
            cells: list[Any] = list(zip(self.parts, [None] * 3, self.effects[i], strict=True))
            if self.head_effects is not None:
                cells += [("head", *pair) for pair in enumerate(self.head_effects[i])]
            for part, head, effect in cells:
                place = {"layer": layer, "block": layer - 1, **_part_columns(layer, part, head)}
                yield self._row(place | {"effect": float(effect)})
        for name, effect in self.effects_by_neuron().items():
            block = int(name.partition(".")[0])
            place = {"layer": block + 1, "block": block, "part": "neuron", "head": None}
            yield self._row(place | {"name": name, "effect": effect})

    def effects_by_neuron(self) -> dict[str, float]:
        effects = [] if self.neuron_effects is None else self.neuron_effects.tolist()
        return dict(zip(self.neurons, effects, strict=True))


@storable
@dataclass(frozen=True, eq=False)
class Patching(ByBlock, Effects):
    """The change at the last position when one place takes the source's state or write.

    Attributes:
        base, source: The target's value for the prompt and for ``source_prompt``, unpatched: a
            centred logit, a logit difference, or the ``metric``.
        effects: Patched minus unpatched, [layer, position]. The ``layers`` start at 0, so by
            default row b + 1 is block b. Layer 0 has no write, and so NaN for one.
        kl: From the unpatched output to the patched, [layer, position].
        head_effects, head_kl: [layer, position, head].
        positions, position_names, source_positions, alignment: How the two prompts were paired. A
            position without a counterpart has NaN, as its effects do.
        part, window: As in the call.
    """

    info: Info
    prompt: Tokenized
    source_prompt: Tokenized
    target: Target
    part: str
    base: float
    source: float
    layers: np.ndarray
    positions: np.ndarray
    source_positions: np.ndarray
    effects: np.ndarray
    kl: np.ndarray
    head_effects: np.ndarray | None
    head_kl: np.ndarray | None
    alignment: str | None = None
    top_id: int | None = None
    position_names: tuple[Label | None, ...] = ()
    window: int = 1
    correct: bool | None = None
    noise: float = math.nan
    metric: str | None = None

    @classmethod
    def pooled(cls, measures: Mapping[str, Any]) -> np.ndarray:
        """A patch that changes nothing has an effect of exactly 0, which is no rounding."""
        effects = super().pooled(measures)
        return effects[effects != 0]

    TITLE: ClassVar = "patching the {part}"
    MEASURES: ClassVar = {
        "base": Measure((), "The target"),
        "source": Measure((), "In the source"),
        "effects": Measure(("layer", "position"), "change (logits)"),
        "kl": Measure(("layer", "position")),
        "head_effects": Measure(("layer", "position", "head"), "effect (logits)"),
        "head_kl": Measure(("layer", "position", "head")),
    }

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        return self._labels(self.positions, self.position_names)

    def to_json(self) -> JsonObject:
        paired = [None if np.isnan(each) else int(each) for each in self.source_positions]
        return super().to_json() | {"source_positions": paired}

    @property
    def caption(self) -> str:
        together = (
            f" {self.window} layers around each are patched together." if self.window > 1 else ""
        )
        edited = " The prompt is under the edits, and the source is not." if self.info.edits else ""
        return (
            f"{self._sign_of_a_patch()} The target is read at the last position. All that follows "
            f"the patch responds, the same block's MLP too.{together}{edited} "
            f"{self._what_is_measured()}"
        )

    def rows(self) -> Iterator[Row]:
        for i, j in np.ndindex(self.effects.shape):
            layer, position = int(self.layers[i]), int(self.positions[j])
            cells: list[Any] = [(self.part, None, self.effects[i, j], self.kl[i, j])]
            if self.head_effects is not None and self.head_kl is not None:
                pairs = zip(self.head_effects[i, j], self.head_kl[i, j], strict=True)
                cells += [("head", head, *pair) for head, pair in enumerate(pairs)]
            for part, head, effect, kl in cells:
                yield self._row(
                    {
                        "layer": layer,
                        "block": layer - 1,
                        "position": position,
                        "input_token": self.prompt.tokens[position],
                        **_part_columns(layer, part, head),
                        "effect": float(effect),
                        "kl": float(kl),
                    }
                )


@storable
@dataclass(frozen=True, eq=False)
class Generation(Result, Continuation):
    """A continuation. As a prompt, it stands for the whole text under its edits.

    Attributes:
        text, ids, tokens: The reply, without the prompt.
        sample: Its number among the replies to its prompt.
        edits, temperature, seed, top_p, top_k, stop: As it was made.
    """

    info: Info
    prompt: Tokenized
    text: str
    ids: np.ndarray
    tokens: np.ndarray
    edits: tuple[Edit, ...]
    temperature: float
    seed: int | None
    top_p: float | None = None
    top_k: int | None = None
    sample: int = 0
    stop: tuple[str, ...] = ()

    def rows(self) -> Iterator[Row]:
        """A row for each token. A reply that a stop text has left empty has one without a token."""
        about = {"sample": self.sample, "seed": self.seed, "prompt": self.prompt.text}
        about["edits"] = "; ".join(self.info.edits)
        tokens = list(zip(self.ids.tolist(), self.tokens, strict=True)) or [(None, None)]
        for index, (token_id, token) in enumerate(tokens):
            row = {"position": len(self.prompt) + index, "token_id": token_id, "token": token}
            yield with_columns(row | about, self.prompt)


class Generations(list[Generation]):
    """A list that a notebook shows side by side, by prompt. ``generate_many`` gives one.

    ``Generations(plain + steered)`` joins two.
    """

    def _repr_html_(self) -> str | None:
        are_replies = self and all(isinstance(each, Generation) for each in self)
        return str(view("notebook:html_of")(self)) if are_replies else None
