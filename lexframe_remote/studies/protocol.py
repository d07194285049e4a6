"""What the studies share: their sequences, their resumable work, and their intervals."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from ..context import warn
from ..errors import InputError
from ..fitting.calibration import Calibration
from ..frame import LexFrame
from ..methods import LENS_METHODS, needs_calibration, resolve_methods
from ..resolving.corpus import CALIBRATION_SEQUENCES, SEQUENCE_LENGTH, Texts, require_sequences
from ..results.bootstrap import bootstrap
from ..results.study import Study
from ..support.cache import if_writable, locked, place
from ..support.progress import Reporter
from ..support.records import JsonObject
from ..support.selection import Indices, resolve_layers, whole_number
from ..support.storage import digest, read_file, write_file

Measured = dict[str, np.ndarray]
SPREAD_LAYERS = 5


@dataclass(frozen=True)
class Protocol:
    """Options of every study. None takes the study's own default.

    ``calibration_texts`` serve this study alone, each cut into ``calibration_splits`` disjoint
    parts. The first part serves every method; each later one adds a row for order 1, as
    ``controls`` does for mean and for zero typical attention.
    """

    sequences: int | None = None
    length: int | None = None
    layers: Indices | None = None
    methods: Sequence[str] | None = None
    controls: bool = False
    calibration_texts: Sequence[Any] = ()
    calibration_sequences: int | None = None
    calibration_splits: int = 1
    seed: int = 0
    resamples: int = 1000
    progress: bool = True


@dataclass(frozen=True)
class Defaults:
    """``with_lenses`` adds the fitted lenses that exist for the model."""

    sequences: int
    methods: tuple[str, ...]
    every_layer: bool = False
    with_lenses: bool = False


class Run:
    """One study in progress. ``spare`` further sequences are kept apart from the test ones."""

    def __init__(
        self,
        name: str,
        frame: LexFrame,
        text: Texts,
        protocol: Protocol,
        defaults: Defaults,
        spare: int = 0,
    ) -> None:
        self.name, self.frame, self.protocol = name, frame, protocol
        self.reporter = Reporter(protocol.progress)
        self.seed = whole_number(protocol.seed, "seed", 0)
        self.resamples = whole_number(protocol.resamples, "resamples", 300)
        asked = defaults.sequences if protocol.sequences is None else protocol.sequences
        self.count = whole_number(asked, "The number of sequences")
        self.layers = _layers(protocol.layers, frame.depth, defaults.every_layer)
        self.inner = np.array([0 < layer < frame.depth for layer in self.layers])
        if not self.inner.any():
            raise InputError(f"Means are over layers 1 to {frame.depth - 1}. Choose some of them.")
        source = _held_out_text() if text is None else text
        ids = frame.sequences(source, most=self.count + spare, length=protocol.length)
        ids = [sequence for sequence in ids if len(sequence) > 1]
        require_sequences(ids, self.count + spare, "This study", protocol.length or SEQUENCE_LENGTH)
        self.sequences, self.spare = ids[: self.count], ids[self.count :]
        self.methods = self._methods(defaults)
        self.settings: JsonObject = {
            "text": "bundled" if text is None else text.name if isinstance(text, Path) else "given",
            "text_fingerprint": digest(ids),
            "sequences": self.count,
            "length": max(map(len, ids)),
            "layers": self.layers,
            "methods": self.methods,
            "lenses": {kind: lens.fingerprint for kind, lens in self.lenses.items()},
            "seed": self.seed,
            "resamples": self.resamples,
        }

    def arms(self) -> dict[str, tuple[LexFrame, str]]:
        """Each row of the table, with the frame and the method that measure it."""
        others = self._calibrate()
        if self.protocol.controls:
            others |= {kind: self.frame.calibration.control(kind) for kind in ("mean", "zero")}
        arms = {method: (self.frame, method) for method in self.methods}
        for name, calibration in others.items():
            arms[f"order1:{name}"] = (self.frame.with_calibration(calibration), "order1")
        used = {
            name: arm.calibration for name, (arm, how) in arms.items() if needs_calibration(how)
        }
        self.settings["calibrations"] = {
            name: {
                key: getattr(value, key) for key in ("fingerprint", "rank", "sequences", "tokens")
            }
            for name, value in used.items()
        }
        shared = sum(any(each.overlaps(ids) for each in used.values()) for ids in self.sequences)
        if shared:
            warn(
                f"{shared} of {self.count} test sequences overlap the calibration text, which "
                "flatters the readings. Test on other text."
            )
        return arms

    def random(self, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, index])

    def positions(self, index: int, count: int = 1) -> list[int]:
        """Seeded, and past the first eighth of the sequence, so that each has a prefix."""
        length = len(self.sequences[index])
        allowed = np.arange(max(1, length // 8), length)
        count = whole_number(count, "The number of states in a sequence", 1, len(allowed))
        return list(self.random(index).choice(allowed, count, replace=False).tolist())

    def spread_tokens(self, count: int) -> list[int]:
        """At even steps through the test text's tokens, ranked by frequency."""
        ranked = [
            each for each, _ in Counter(i for ids in self.sequences for i in ids).most_common()
        ]
        if len(ranked) < whole_number(count, "The number of tokens"):
            raise InputError(
                f"The study needs {count} different tokens, and the test text has {len(ranked)}. "
                "Give more text, or ask for fewer tokens."
            )
        return [ranked[round(at)] for at in np.linspace(0, len(ranked) - 1, count)]

    def measure(
        self, work: Callable[[list[int]], Iterator[Measured]], **settings: Any
    ) -> list[Measured]:
        """``work`` yields for each sequence index. What it yields is stored until all is done."""
        self.settings |= settings
        self.info = self.frame.read(self.sequences[0][:1], method="logit", layers=0).info
        name = digest([self.name, self.settings, self.frame.fingerprint, self.info.to_json()])
        folder = place("studies", name)
        with locked(folder, self.reporter):
            done = {}
            for index in range(self.count):
                with suppress(InputError):
                    done[index] = read_file(folder / str(index), "unfinished study")[1]
            if done:
                self.reporter.say(f"Resuming: {len(done)} of {self.count} sequences are done.")
            left = [index for index in range(self.count) if index not in done]
            with self.reporter.bar(f"Measuring {self.name}", self.count, len(done)) as reach:
                for index, measured in zip(left, work(left), strict=True):
                    with if_writable():
                        folder.mkdir(exist_ok=True)
                        write_file(folder / str(index), "unfinished study", {}, measured)
                    done[index] = measured
                    reach(len(done))
            shutil.rmtree(folder, ignore_errors=True)
        return [done[index] for index in range(self.count)]

    def interval(self, statistic: Callable[[np.ndarray], Any], count: int | None = None) -> Any:
        return bootstrap(
            statistic, self.count if count is None else count, self.resamples, self.seed
        )

    def by_layer(self, statistic: Callable[[np.ndarray], np.ndarray]) -> JsonObject:
        """``statistic(indices)`` gives a value for each layer; their mean is unweighted."""

        def with_mean(drawn: np.ndarray) -> np.ndarray:
            values = statistic(drawn)
            return np.append(values, np.nanmean(values[self.inner]))

        found = self.interval(with_mean)
        means = {key: values[-1] for key, values in found.items()}
        return means | {"by_layer": {key: values[:-1] for key, values in found.items()}}

    def mean_by_layer(self, measured: list[Measured], name: str) -> JsonObject:
        """Of each sequence's array [layer, state], over the states that are defined."""
        sums = np.stack([np.nansum(sample[name], axis=1, dtype=float) for sample in measured])
        counts = np.stack([(~np.isnan(sample[name])).sum(1) for sample in measured])
        return self.by_layer(lambda drawn: sums[drawn].sum(0) / counts[drawn].sum(0))

    def finish(self, methods: dict[str, Any], **details: Any) -> Study:
        calibrations = self.settings.get("calibrations", {})
        first: Any = next(
            (calibrations[method] for method in self.methods if method in calibrations), {}
        )
        info = replace(
            self.info,
            method=",".join(methods),
            calibration_rank=first.get("rank"),
            calibration_fingerprint=first.get("fingerprint"),
        )
        return Study(info, self.name, self.settings, self.layers, methods, details)

    def _calibrate(self) -> dict[str, Calibration]:
        """Puts the first calibration to use, and returns the others by name."""
        texts, size = self.protocol.calibration_texts, self.protocol.calibration_sequences
        splits = whole_number(self.protocol.calibration_splits, "The number of splits")
        texts = [texts] if isinstance(texts, str | Path) else list(texts)
        if not texts and size is None and splits == 1:
            return {}
        parts = []
        for text in texts or [None]:
            most = splits * (CALIBRATION_SEQUENCES if size is None else size)
            ids = self.frame.sequences(text, most=most)
            require_sequences(ids, splits * (size or 2), "The calibration", SEQUENCE_LENGTH)
            each = len(ids) // splits
            parts += [ids[start * each : (start + 1) * each] for start in range(splits)]
        if len(parts) == 1 and not (
            self.protocol.controls or any(map(needs_calibration, self.methods))
        ):
            return {}
        first, *others = (self.frame.with_calibration().calibrate(part) for part in parts)
        self.frame = self.frame.with_calibration(first)
        return {f"text{number}": each for number, each in enumerate(others, start=2)}

    def _methods(self, defaults: Defaults) -> list[str]:
        chosen = resolve_methods(self.protocol.methods or defaults.methods)
        for kind in LENS_METHODS if defaults.with_lenses and not self.protocol.methods else ():
            try:
                self.frame.lens(kind)
                chosen.append(kind)
            except InputError as error:
                self.reporter.say(f"The {kind} lens is left out. {error}")
        self.lenses = {kind: self.frame.lens(kind) for kind in chosen if kind in LENS_METHODS}
        for kind, lens in self.lenses.items():
            if not set(np.array(self.layers)[self.inner].tolist()) <= set(lens.layers):
                warn(
                    f"The {kind} lens lacks some of these layers, so its means cover fewer than "
                    f"the others'. For a fair table, choose layers from {lens.layers}."
                )
        return chosen


def _layers(chosen: Indices | None, depth: int, every_layer: bool) -> list[int]:
    if chosen is not None:
        return sorted(set(resolve_layers(chosen, depth)))
    spread = np.linspace(0, depth, SPREAD_LAYERS + 2).round().astype(int).tolist()
    return [layer for layer in range(1, depth) if every_layer or layer in spread]


def _held_out_text() -> str:
    return resources.files("lexframe_remote.data").joinpath("held_out/prose.txt").read_text("utf-8")
