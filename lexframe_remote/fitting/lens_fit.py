"""Fit a lens on this machine. Work is stored as it is done, so an interrupted fit resumes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..backends.base import Backend, task
from ..backends.local import LocalBackend
from ..engine.programs.lenses import SKIPPED_POSITIONS, mean_jacobians, require_backward
from ..errors import InputError, LexFrameError
from ..methods import method_named
from ..resolving.corpus import SEQUENCE_LENGTH, Texts, require_sequences, sequences_of
from ..support.cache import discard, if_writable, locked, place, recall, resumable_arrays
from ..support.records import JsonObject
from ..support.selection import Indices, one_of, resolve_layers, whole_number
from ..support.storage import digest
from .calibration import Maps
from .lens import Lens
from .tuning import fit_tuned

DEFAULT_STEPS = 200


class Fitter(NamedTuple):
    """How one kind of lens is fitted."""

    fit: Callable[[Backend, list[list[int]], dict[str, Any], Path], Maps]
    sequences: int  # by default
    first_layer: int = 0
    skipped_tokens: int = 0  # at the start of each sequence
    is_trained: bool = False  # in steps, from a seed
    differentiates_layers: bool = False


def fit_lens(
    backend: Backend,
    kind: str,
    texts: Texts,
    sequences: int | None,
    length: int | None,
    layers: Indices | None,
    steps: int | None,
    seed: int,
) -> Lens:
    fitter = FITTERS[one_of(kind, FITTERS, "lens")]
    if not isinstance(backend, LocalBackend):
        raise LexFrameError(
            "Fitting a lens needs gradients through the model, which NDIF's sandbox does not give. "
            "Fit it on a machine that holds the model, or take a published file, and pass it with "
            "--lens (lenses=). Order 0 and order 1 need no gradients."
        )
    if any(weight.is_inference() for weight in backend.held_weights()):
        raise InputError(
            "This model was loaded under torch.inference_mode(), and fitting a lens needs "
            "gradients through it. Load it outside that mode."
        )
    first = fitter.first_layer
    asked = resolve_layers(layers, backend.depth)
    chosen = sorted(layer for layer in set(asked) if first <= layer < backend.depth)
    if not chosen:
        raise InputError(f"The {kind} lens is fitted for layers {first} to {backend.depth - 1}.")
    most = fitter.sequences if sequences is None else sequences
    ids = sequences_of(texts, backend, most=most, length=length)
    if steps is not None and not fitter.is_trained:
        title = method_named(kind).title
        raise InputError(f"The {title} is a mean, and takes no steps. Leave them out.")
    ids = [sequence for sequence in ids if len(sequence) > max(2, fitter.skipped_tokens + 1)]
    what = f"The {kind} lens"
    if fitter.skipped_tokens:
        what += f", which skips {fitter.skipped_tokens} tokens of each,"
    require_sequences(ids, sequences or 1, what, length or SEQUENCE_LENGTH)

    settings = {"text": digest(ids), "sequences": len(ids), "tokens": sum(map(len, ids))}
    settings |= {"layers": chosen, "dtype": backend.dtype}
    if fitter.is_trained:
        settings["steps"] = whole_number(DEFAULT_STEPS if steps is None else steps, "steps")
        settings["seed"] = whole_number(seed, "seed", 0)
    name = digest([backend.identity().key(), settings])
    path = place("lenses", f"{kind}-{name}-v1.safetensors")
    with locked(path, backend.reporter):
        lens = recall(path, Lens.load)
        if lens is None:
            through = (
                range(chosen[0] + 1, backend.depth + 1) if fitter.differentiates_layers else ()
            )
            backend.run([task(require_backward, layers=list(through))])
            maps = fitter.fit(backend, ids, settings, path.with_suffix(".partial"))
            lens = Lens(kind, backend.identity(), settings, maps)
            with if_writable():
                lens.save(path)
                discard(path.with_suffix(".partial"))
    return lens


def _fit_jacobian(
    backend: Backend, ids: list[list[int]], settings: JsonObject, partial: Path
) -> Maps:
    width, layers = backend.width, settings["layers"]
    so_far = resumable_arrays(partial, "unfinished lens")
    zeros = {str(layer): np.zeros((width, width), np.float32) for layer in layers}
    header, sums = so_far.recall() or ({"done": 0}, zeros)
    total, done = len(ids) * width, header["done"]
    with backend.reporter.bar("Fitting the Jacobian lens", total, done * width) as reach:

        def report(index: int, rows: int) -> None:
            reach(index * width + rows)

        for index in range(done, len(ids)):
            work = task(
                mean_jacobians,
                ids=ids[index],
                layers=layers,
                on_progress=functools.partial(report, index),
            )
            (jacobians,) = backend.run([work.sized(len(ids[index]))])["results"]
            sums = {name: each + jacobians[int(name)].numpy() for name, each in sums.items()}
            so_far.save(({"done": index + 1}, sums))
    bias = np.zeros(width, np.float32)
    return {int(name): {"matrix": each / len(ids), "bias": bias} for name, each in sums.items()}


FITTERS = {
    "jacobian": Fitter(
        _fit_jacobian,
        8,
        first_layer=1,
        skipped_tokens=SKIPPED_POSITIONS,
        differentiates_layers=True,
    ),
    "tuned": Fitter(fit_tuned, 200, is_trained=True),
}
