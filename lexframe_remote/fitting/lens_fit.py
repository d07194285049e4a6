"""Fit a lens on this machine. Work is stored as it is done, so an interrupted fit resumes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..backends.base import Subject, Task
from ..backends.local import LocalSubject
from ..engine.programs.lenses import SKIPPED_POSITIONS, mean_jacobians
from ..errors import InputError, LexFrameError
from ..support.cache import discard, if_writable, locked, place, recall
from ..support.methods import LENS_METHODS
from ..support.selection import one_of, resolve_layers, whole_number
from ..support.storage import digest, read_file, write_file
from ..text.corpus import SEQUENCE_LENGTH, require_sequences, sequences_of
from .calibration import Maps
from .lens import Lens
from .tuning import fit_tuned

DEFAULT_SEQUENCES = {"jacobian": 8, "tuned": 200}
DEFAULT_STEPS = 200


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
    if any(weight.is_inference() for weight in subject.held_weights()):
        raise InputError(
            "This model was loaded under torch.inference_mode(), and fitting a lens needs "
            "gradients through it. Load it outside that mode."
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
        ids = [sequence for sequence in ids if len(sequence) > SKIPPED_POSITIONS + 1]
    ids = [sequence for sequence in ids if len(sequence) > 2]
    what = f"The {kind} lens" + (f", which skips {SKIPPED_POSITIONS} tokens of each," * first)
    require_sequences(ids, sequences or 1, what, length or SEQUENCE_LENGTH)

    settings = {"text": digest(ids), "sequences": len(ids), "tokens": sum(map(len, ids))}
    settings |= {"layers": chosen, "dtype": subject.dtype}
    if kind == "tuned":
        settings["steps"] = whole_number(DEFAULT_STEPS if steps is None else steps, "steps")
        settings["seed"] = whole_number(seed, "seed", 0)
    name = digest([subject.identity().key(), settings])
    path = place("lenses", f"{kind}-{name}-v1.safetensors")
    with locked(path, subject.reporter):
        lens = recall(path, Lens.load)
        if lens is None:
            fit = _fit_jacobian if kind == "jacobian" else fit_tuned
            maps = fit(subject, ids, settings, path.with_suffix(".partial"))
            lens = Lens(kind, subject.identity(), settings, maps)
            with if_writable():
                lens.save(path)
                discard(path.with_suffix(".partial"))
    return lens


def _fit_jacobian(
    subject: Subject, ids: list[list[int]], settings: dict[str, Any], partial: Path
) -> Maps:
    width, layers = subject.width, settings["layers"]
    header, sums = {"done": 0}, {str(k): np.zeros((width, width), np.float32) for k in layers}
    header, sums = recall(partial, lambda path: read_file(path, "unfinished lens")) or (
        header,
        sums,
    )
    total, done = len(ids) * width, header["done"]
    with subject.reporter.bar("Fitting the Jacobian lens", total, done * width) as reach:
        for index in range(done, len(ids)):
            arguments = {"ids": ids[index], "layers": layers}
            arguments["on_progress"] = lambda rows, before=index * width: reach(before + rows)
            jacobians = subject.run([Task(mean_jacobians, arguments, len(ids[index]))])["results"][
                0
            ]
            sums = {name: each + jacobians[name].numpy() for name, each in sums.items()}
            with if_writable():
                write_file(partial, "unfinished lens", {"done": index + 1}, sums)
    bias = np.zeros(width, np.float32)
    return {int(name): {"matrix": each / len(ids), "bias": bias} for name, each in sums.items()}
