"""Results that hold, or describe, vectors of the residual stream."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..support.records import Frozen, JsonObject, jsonable, storable
from ..text.prompts import Tokenized
from .base import Info, Result, Row


@storable
@dataclass(frozen=True, eq=False)
class Directions(Result):
    """Tokens' readouts or basis vectors, as ``kind`` says.

    Attributes:
        vectors: [layer, token, d].
        layers, ids, tokens, position, solver: As in the call.
    """

    info: Info
    prompt: Tokenized
    position: int
    kind: str
    solver: str | None
    layers: np.ndarray
    ids: np.ndarray
    tokens: np.ndarray
    vectors: np.ndarray

    def rows(self) -> Iterator[Row]:
        for i, j in np.ndindex(self.vectors.shape[:2]):
            yield {
                "layer": int(self.layers[i]),
                "token_id": int(self.ids[j]),
                "token": self.tokens[j],
                "norm": float(np.linalg.norm(self.vectors[i, j])),
            }


@storable
@dataclass(frozen=True, eq=False)
class TokenChanges(Frozen):
    """Tokens and the change in their coefficients, each [vector, k], the largest first."""

    ids: np.ndarray
    tokens: np.ndarray
    change: np.ndarray

    def to_json(self) -> JsonObject:
        return jsonable({"ids": self.ids, "tokens": self.tokens, "change": self.change})


@storable
@dataclass(frozen=True, eq=False)
class VectorReading(Result):
    """What each vector does to a state's reading.

    Attributes:
        promoted, suppressed: The ``tokens`` and ``ids`` whose centred logits rise and fall most,
            and each one's ``change``, [vector, k].
        kl: From the unmoved reading to the moved, [vector].
        names: [vector].
        before_mlp: Whether the vectors went in where attention writes.
        layer, position, mode, scale: As in the call. Neurons of several layers have no one layer.
    """

    info: Info
    prompt: Tokenized
    position: int
    layer: int | None
    mode: str
    scale: float | None
    promoted: TokenChanges
    suppressed: TokenChanges
    kl: np.ndarray
    names: tuple[str, ...] = ()
    before_mlp: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "names", self.names or tuple(map(str, range(len(self.kl)))))

    def rows(self) -> Iterator[Row]:
        for kind, each in (("promoted", self.promoted), ("suppressed", self.suppressed)):
            for vector, k in np.ndindex(each.ids.shape):
                yield {
                    "vector": vector,
                    "kind": kind,
                    "rank": k + 1,
                    "token_id": int(each.ids[vector, k]),
                    "token": each.tokens[vector, k],
                    "change": float(each.change[vector, k]),
                    "name": self.names[vector],
                }


@storable
class States(np.ndarray):
    """A read-only float32 array, of states, activations or logits, that also has ``info``."""

    info: Info | None

    def stored_fields(self) -> JsonObject:
        return {"array": np.asarray(self), "info": self.info}

    @staticmethod
    def from_stored(array: np.ndarray, info: Info | None) -> States:
        return states_with_info(array, info)

    def __array_finalize__(self, source: Any) -> None:
        self.info = getattr(source, "info", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from states is a plain array."""
        return array[()] if array.ndim == 0 else array.view(np.ndarray)


def states_with_info(array: np.ndarray, info: Info | None) -> States:
    states = np.array(array, dtype=np.float32).view(States)
    states.info = info
    states.flags.writeable = False
    return states
