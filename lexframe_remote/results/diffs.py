"""How two models differ on one prompt, layer by layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..errors import InputError
from ..support.records import JsonObject, jsonable, storable
from ..text.prompts import Tokenized
from .base import Info, Label, Measure, Measured, Row, with_columns
from .noise import CLEARANCE

# Float32 cannot tell a smaller KL from none.
SMALLEST_KL = 1e-6
DIRECTIONS = ("rising", "falling")


@storable
@dataclass(frozen=True, eq=False)
class Diff(Measured):
    """How the other model differs from ours. Arrays are [layer, position], unless they say.

    Attributes:
        models, fingerprints: Ours, and then the other. ``info`` and ``other_info`` say the rest.
        layers, positions, position_names, rank_by, words_only: As in the call.
        cosine: Of the two states.
        distance: The norm of their difference, over that of our state.
        kl: From the other's reading to ours, in nats. A reading passes through its own model's
            later layers, so it differs even below the layers that were changed.
        rising, falling: [layer, position, k]: the tokens that the other reads more, and less.
        rising_ids, falling_ids, rising_change, falling_change: Their ids, and the other's
            probability or log-probability less ours.
        output_kl: [position]: from the other's output to ours.
        patched_kl: What remains of that when we go on from the other's states of a layer, at every
            position. None with ``recovered=False``.
        recovered: [layer]: the share of ``output_kl``, summed over the positions, that goes then.
            It is NaN where the outputs do not differ.
        noise: The ``output_kl`` that rounding alone gives, as a mean over the positions.
        recovered_noise: About how far rounding moves each ``recovered``. Trust steps of twice that.
    """

    info: Info
    other_info: Info
    models: tuple[str, str]
    fingerprints: tuple[str, str]
    prompt: Tokenized
    layers: np.ndarray
    positions: np.ndarray
    position_names: tuple[Label | None, ...]
    rank_by: str
    words_only: bool
    cosine: np.ndarray
    distance: np.ndarray
    kl: np.ndarray
    rising: np.ndarray
    rising_ids: np.ndarray
    rising_change: np.ndarray
    falling: np.ndarray
    falling_ids: np.ndarray
    falling_change: np.ndarray
    output_kl: np.ndarray
    patched_kl: np.ndarray | None
    noise: float

    # Each is a mean over the prompt's positions.
    MEASURES: ClassVar = {
        "distance": Measure(("layer",), "distance of the states (over our norm)"),
        "cosine": Measure(("layer",)),
        "kl": Measure(("layer",), "KL of the readings (nats)"),
        "recovered": Measure(("layer",), "share recovered", over="output_kl"),
        "output_kl": Measure((), "KL of the outputs (nats)"),
        "noise": Measure((), "What rounding alone gives of that"),
    }
    TITLE: ClassVar = "diff by {method}"

    @property
    def recovered(self) -> np.ndarray | None:
        if self.patched_kl is None:
            return None
        whole = self.output_kl.mean()
        return np.array(1 - self.patched_kl.mean(1) / (whole if whole > SMALLEST_KL else np.nan))

    @property
    def recovered_noise(self) -> float:
        # A KL is a squared distance, so an error beside a large one counts by their product.
        return float(np.sqrt(self.noise / max(self.output_kl.mean(), SMALLEST_KL)))

    @property
    def is_within_noise(self) -> bool:
        return bool(self.output_kl.mean() < CLEARANCE * self.noise)

    @property
    def caption(self) -> str:
        ranked = self.rank_by.replace("_", "-")
        return (
            f"{self.caption_of_numbers} A token rises if the other model reads it more, by the "
            f"change in its {ranked}."
        )

    @property
    def caption_of_numbers(self) -> str:
        sentences = [
            "Distance is the norm of the states' difference, over that of ours.",
            "KL runs from the other's reading to ours.",
            "Each model reads through its own later layers and head, so readings can differ where "
            "states do not.",
        ]
        if self.info.carrier is not None:
            sentences.append("These readings are of a carrier text, and not of the next token.")
        if self.patched_kl is not None:
            sentences.append(
                "Recovered is the share of the outputs' KL that goes when the other's states of "
                "that layer are patched in, at every position."
            )
        return " ".join(sentences)

    def measures(self) -> dict[str, np.ndarray | float]:
        """A summary divides the mean KL that is recovered by the mean KL of the outputs."""
        whole = float(self.output_kl.mean())
        means = {name: getattr(self, name).mean(1) for name in ("distance", "cosine", "kl")}
        patched = {} if self.patched_kl is None else {"recovered": whole - self.patched_kl.mean(1)}
        return (
            means | patched | {"output_kl": whole} | ({"noise": self.noise} if self.noise else {})
        )

    def listed_tokens(self) -> dict[str, np.ndarray]:
        return {"rising": self.rising, "falling": self.falling}

    def position_labels(self) -> list[tuple[Label | None, ...]]:
        return self._labels(self.positions, self.position_names)

    def setting(self) -> list[Any]:
        other = [self.other_info.calibration_fingerprint, self.other_info.lens_fingerprint]
        listed = [self.rank_by, self.words_only, self.rising.shape[-1], self.patched_kl is None]
        return [*super().setting(), self.fingerprints, other, listed]

    def is_correct(self) -> bool:
        raise InputError("A diff has no answer that could be right. Leave only_correct out.")

    def rows(self) -> Iterator[Row]:
        """A row for each layer, position and rank."""
        recovered = self.recovered
        for layer, column, rank in np.ndindex(self.rising.shape):
            position = int(self.positions[column])
            row: Row = {
                "prompt": self.prompt.text,
                "model": self.models[0],
                "other": self.models[1],
                "method": self.info.method,
                "layer": int(self.layers[layer]),
                "position": position,
                "input_token": self.prompt.tokens[position],
                **{
                    name: float(getattr(self, name)[layer, column])
                    for name in ("cosine", "distance", "kl")
                },
                "recovered": None if recovered is None else float(recovered[layer]),
                "recovered_noise": self.recovered_noise,
                "output_kl": float(self.output_kl[column]),
                "noise": self.noise,
                "rank_by": self.rank_by,
                "rank": rank + 1,
            }
            for name in DIRECTIONS:
                row[name] = getattr(self, name)[layer, column, rank]
                row[f"{name}_id"] = int(getattr(self, f"{name}_ids")[layer, column, rank])
                row[f"{name}_change"] = float(getattr(self, f"{name}_change")[layer, column, rank])
            yield with_columns(row | {"edits": "; ".join(self.info.edits)}, self.prompt)

    def to_json(self) -> JsonObject:
        derived = {
            name: getattr(self, name) for name in ("recovered", "recovered_noise", "caption")
        }
        return super().to_json() | jsonable(derived)
