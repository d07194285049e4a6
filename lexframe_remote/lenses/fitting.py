"""Fit a lens on this machine. Work is stored as it is done, so an interrupted fit resumes."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..calibrating import locked
from ..calibration import Maps
from ..corpus import SEQUENCE_LENGTH, require_sequences, sequences_of
from ..engine.programs.lenses import SKIPPED_POSITIONS
from ..errors import InputError, LexFrameError
from ..selection import LENS_METHODS, one_of, resolve_layers, whole_number
from ..storage import FORMAT_VERSION, cache_folder, digest, read_file, write_file
from ..subjects.base import Subject
from ..subjects.local import LocalSubject
from .lens import Lens

DEFAULT_SEQUENCES = {"jacobian": 8, "tuned": 200}
DEFAULT_STEPS = 200
SEQUENCES_PER_STEP = 2
# Adam's rate for the matrix, times the width. It falls linearly to zero.
LEARNING_RATE = 1.0
SECONDS_BETWEEN_SAVES = 20


def fit_lens(
    subject: Subject,
    kind: str,
    texts: Any,
    sequences: int | None,
    length: int | None,
    layers: Any,
    steps: int | None,
    seed: int,
) -> Lens:
    one_of(kind, LENS_METHODS, "lens")
    if not isinstance(subject, LocalSubject):
        raise LexFrameError(
            "Fitting a lens needs gradients through the model, which NDIF's sandbox does not give. "
            "Fit it on a machine that holds the model, or take a published file, and pass it with "
            "--lens (lenses=). Order 0 and order 1 need no gradients."
        )
    first = 1 if kind == "jacobian" else 0
    asked = resolve_layers(layers, subject.depth)
    chosen = sorted(layer for layer in set(asked) if first <= layer < subject.depth)
    if not chosen:
        raise InputError(f"The {kind} lens is fitted for layers {first} to {subject.depth - 1}.")
    most = DEFAULT_SEQUENCES[kind] if sequences is None else sequences
    ids = sequences_of(texts, subject, most=most, length=length)
    if kind == "jacobian":
        if steps is not None:
            raise InputError("The Jacobian lens is a mean, and takes no steps. Leave them out.")
        ids = [own for own in ids if len(own) > SKIPPED_POSITIONS + 1]
    what = f"The {kind} lens" + (f", which skips {SKIPPED_POSITIONS} tokens of each," * first)
    require_sequences(ids, sequences or 1, what, length or SEQUENCE_LENGTH)

    settings = {"text": digest(ids), "sequences": len(ids), "tokens": sum(map(len, ids))}
    settings |= {"layers": chosen, "dtype": subject.dtype}
    if kind == "tuned":
        settings["steps"] = whole_number(DEFAULT_STEPS if steps is None else steps, "steps")
        settings["seed"] = whole_number(seed, "seed", 0)
    name = digest([subject.identity().key(), settings])
    path = cache_folder("lenses") / f"{kind}-{name}-v{FORMAT_VERSION}.safetensors"
    with locked(path, subject.reporter):
        if not path.exists():
            fit = _fit_jacobian if kind == "jacobian" else _fit_tuned
            maps = fit(subject, ids, settings, path.with_suffix(".partial"))
            Lens(kind, subject.identity(), settings, maps).save(path)
            path.with_suffix(".partial").unlink(missing_ok=True)
    return Lens.load(path)


def _fit_jacobian(
    subject: Subject, ids: list[list[int]], settings: dict[str, Any], partial: Path
) -> Maps:
    width, layers = subject.width, settings["layers"]
    header, sums = _resume(partial, {str(k): np.zeros((width, width), np.float32) for k in layers})
    total, done = len(ids) * width, header["done"]
    with subject.reporter.bar("Fitting the Jacobian lens", total, done * width) as reach:
        for index in range(done, len(ids)):
            arguments = {"ids": ids[index], "layers": layers}
            arguments["on_progress"] = lambda rows, before=index * width: reach(before + rows)
            jacobians = subject.run([("mean_jacobians", arguments)], {})["results"][0]
            sums = {name: own + jacobians[int(name)].numpy() for name, own in sums.items()}
            write_file(partial, "unfinished lens", {"done": index + 1}, sums)
    bias = np.zeros(width, np.float32)
    return {int(name): {"matrix": own / len(ids), "bias": bias} for name, own in sums.items()}


def _fit_tuned(
    subject: Subject, ids: list[list[int]], settings: dict[str, Any], partial: Path
) -> Maps:
    """Adam on x + A x + b from zero. Adds the "losses" to ``settings``.

    A few coordinates of a state are huge, and would swamp the others' gradients. So A is
    learnt for centred, standardised states, and for outputs on the scale of a typical coordinate.
    """
    layers, steps, width = settings["layers"], settings["steps"], subject.width
    statistics = _state_statistics(subject, ids, layers)
    shapes = {"matrix": (width, width), "bias": (width,)}
    names = [f"{layer}.{name}" for layer in layers for name in shapes]
    kinds = ("value", "exp_avg", "exp_avg_sq")
    start = {
        f"{n}.{kind}": np.zeros(shapes[n.split(".")[1]], np.float32)
        for n in names
        for kind in kinds
    }
    header, stored = _resume(partial, start)
    tensors = {name: torch.tensor(array) for name, array in stored.items()}
    parameters = {name: tensors[f"{name}.value"] for name in names}
    optimiser = torch.optim.Adam(list(parameters.values()), betas=(0.9, 0.99))
    for name, parameter in parameters.items():
        moments = {kind: tensors[f"{name}.{kind}"] for kind in kinds[1:]}
        optimiser.state[parameter] = {"step": torch.tensor(float(header["done"])), **moments}

    def current_maps() -> dict[int, dict[str, torch.Tensor]]:
        maps = {}
        for layer, (mean, spread, size) in statistics.items():
            matrix = size * parameters[f"{layer}.matrix"] / spread
            bias = size * width**0.5 * parameters[f"{layer}.bias"] - matrix @ mean
            maps[layer] = {"matrix": matrix, "bias": bias}
        return maps

    losses = header.get("losses", [])
    save = _now_and_then(partial, {name: tensor.numpy() for name, tensor in tensors.items()})
    with subject.reporter.bar("Fitting the tuned lens", steps, header["done"]) as reach:
        for step in range(header["done"], steps):
            batch = [ids[index] for index in _batch_of(step, len(ids), settings["seed"])]
            program = ("tuned_gradients", {"sequences": batch, "maps": current_maps()})
            result = subject.run([program], {})["results"][0]
            for layer, (mean, spread, _) in statistics.items():  # Adam ignores constant factors
                own = result["gradients"][layer]
                parameters[f"{layer}.matrix"].grad = own["matrix"].addr(own["bias"], -mean) / spread
                parameters[f"{layer}.bias"].grad = own["bias"]
            optimiser.param_groups[0]["lr"] = LEARNING_RATE / width * (1 - step / steps)
            optimiser.step()
            losses.append([result["losses"][layer] for layer in layers])
            save({"done": step + 1, "losses": losses})
            reach(step + 1)
    settings["losses"] = losses
    return {
        layer: {"matrix": (own["matrix"] + torch.eye(width)).numpy(), "bias": own["bias"].numpy()}
        for layer, own in current_maps().items()
    }


def _state_statistics(subject: Subject, ids: list[list[int]], layers: list[int]) -> dict[int, Any]:
    """Each layer's mean, the spread of each coordinate, and a typical coordinate's size.

    Position 0 is left out: it is often a hundred times larger than the rest.
    """
    sample = ids[:8]
    positions = [list(range(min(1, len(own) - 1), len(own))) for own in sample]
    arguments = {"sequences": sample, "positions": positions, "layers": layers}
    reply = subject.run([("states", arguments | {"edits": [], "functions": []})], {})
    statistics = {}
    for layer, states in zip(layers, reply["results"][0]["states"].float(), strict=True):
        spread = states.std(0, correction=0)
        size = spread.square().mean().sqrt().clamp_min(1e-6)
        statistics[layer] = (states.mean(0), spread.clamp_min(size / 10), size)
    return statistics


def _batch_of(step: int, count: int, seed: int) -> list[int]:
    """A function of the step alone, so that a resumed fit sees what an unbroken one would."""
    drawn = [divmod(step * SEQUENCES_PER_STEP + i, count) for i in range(SEQUENCES_PER_STEP)]
    return [int(np.random.default_rng([seed, epoch]).permutation(count)[i]) for epoch, i in drawn]


def _resume(partial: Path, start: dict[str, np.ndarray]) -> tuple[Any, dict[str, np.ndarray]]:
    return read_file(partial, "unfinished lens") if partial.exists() else ({"done": 0}, start)


def _now_and_then(partial: Path, arrays: dict[str, np.ndarray]) -> Callable[[Any], None]:
    last = time.monotonic()

    def save(header: Any) -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_SAVES:
            write_file(partial, "unfinished lens", header, arrays)
            last = time.monotonic()

    return save
