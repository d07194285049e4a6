"""A calibration: each layer's typical attention, fitted for one model on one text."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import InputError
from ..models.identity import Identity
from ..support.files import PathLike
from ..support.hub_files import fetched
from ..support.records import JsonObject
from ..support.selection import one_of
from ..support.storage import digest, read_file, write_file

Maps = dict[int, dict[str, np.ndarray]]

PASSAGE_TOKENS = 32
WITH_HEADS = "regression+heads"


@dataclass(frozen=True, eq=False)
class Calibration:
    """Typical attention: each attention's output, as a linear map of a position's own input.

    ``rank`` is the model's width for a full calibration. The ``variant`` "regression+heads" also
    holds a number for each head, and its rank is that of the rest.

    ``text`` digests the token ids, and ``passages`` holds a hash of each stretch of them.
    """

    model: Identity
    dtype: str
    text: str
    sequences: int
    tokens: int
    rank: int
    variant: str = "regression"
    passages: Sequence[int] = field(default=(), repr=False)
    maps: Maps = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        freeze_maps(self.maps)

    @property
    def fingerprint(self) -> str:
        return digest([self.model.key(), self.dtype, self.text, self.rank, self.variant])

    def overlaps(self, ids: list[int]) -> bool:
        """Whether a sequence shares a passage with the text that this was fitted on."""
        starts = range(max(1, len(ids) - PASSAGE_TOKENS + 1))
        return not {_passage_hash(ids, start) for start in starts}.isdisjoint(self.passages)

    def control(self, variant: str) -> Calibration:
        """A control without the regression: each attention gives its "mean", or "zero"."""
        weight = float(one_of(variant, ("mean", "zero"), "control") == "mean")
        maps = {
            layer: {"bias": weight * affine["a_mean"], "a_mean": affine["a_mean"]}
            for layer, affine in self.maps.items()
        }
        return replace(self, variant=variant, rank=0, maps=maps)

    def save(self, path: PathLike) -> None:
        write_file(path, "calibration", header_of(self), flatten_maps(self.maps))

    @classmethod
    def load(cls, path: PathLike) -> Calibration:
        return cls(**read_maps(fetched(path), "calibration"))


def passages_of(sequences: list[list[int]]) -> tuple[int, ...]:
    hashes = {
        _passage_hash(ids, start)
        for ids in sequences
        for start in range(0, max(1, len(ids) - PASSAGE_TOKENS + 1), PASSAGE_TOKENS)
    }
    return tuple(sorted(hashes))


def _passage_hash(ids: list[int], start: int) -> int:
    text = repr(ids[start : start + PASSAGE_TOKENS]).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=6).digest())


def header_of(fitted: Any) -> JsonObject:
    return asdict(replace(fitted, maps={})) | {"maps": sorted(fitted.maps)}


def freeze_maps(maps: Maps) -> None:
    for array in flatten_maps(maps).values():
        array.flags.writeable = False


def flatten_maps(maps: Maps) -> dict[str, np.ndarray]:
    return {
        f"{layer}.{name}": array for layer, affine in maps.items() for name, array in affine.items()
    }


def read_maps(path: PathLike, kind: str) -> JsonObject:
    """The fields of a stored calibration or lens."""
    header, arrays = read_file(path, kind)
    try:
        maps: Maps = {layer: {} for layer in header["maps"]}
        for key, array in arrays.items():
            layer, name = key.split(".")
            maps[int(layer)][name] = array
        return header | {"maps": maps, "model": header["model"] and Identity(**header["model"])}
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} lacks parts of a {kind}. Make a new one.") from None
