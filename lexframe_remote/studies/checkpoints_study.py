"""The readings and directions of several revisions of one model."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..frame import LexFrame
from ..resolving.corpus import CALIBRATION_SEQUENCES, Texts
from ..results.study import Study
from ..support.cache import Resumable, discard, place
from ..support.records import load, save_result
from ..support.storage import digest
from ..version import VERSION
from .directions_study import directions
from .readings_study import readings

METHODS = ("logit", "order0", "order1")
SEQUENCES = 4


def checkpoints(
    model: str,
    revisions: Sequence[str],
    text: Texts = None,
    *,
    tokens: int = 64,
    frame_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Study:
    """The studies ``readings`` and ``directions`` over the course of training.

    Each of ``revisions`` is a revision of ``model`` or a folder, and is calibrated anew.
    """
    revisions = [str(each) for each in revisions]
    if len(set(revisions)) < max(2, len(revisions)):
        raise InputError("This study compares checkpoints. Give two or more different ones.")
    frames = {each: _open(model, each, frame_options or {}) for each in revisions}
    if len({(frame.depth, frame.width) for frame in frames.values()}) > 1:
        raise InputError("These checkpoints differ in depth or width. Give revisions of one model.")
    options = options | {"methods": options.get("methods") or METHODS}
    options["sequences"] = SEQUENCES if options.get("sequences") is None else options["sequences"]
    studies: dict[str, Any] = {}
    stored = []
    for revision in revisions:
        frame = frames.pop(revision)
        texts = [text, *options.get("calibration_texts", ())]
        most = max(
            options["sequences"], options.get("calibration_sequences") or CALIBRATION_SEQUENCES
        )
        ids = [frame.sequences(each, most=most) for each in texts]
        name = digest([frame.fingerprint, ids, tokens, repr(options), repr(frame_options), VERSION])
        stored.append(place("studies", f"{name}.result"))
        so_far = Resumable(stored[-1], load, save_result)
        studies[revision] = so_far.recall()
        if studies[revision] is None:
            turned = directions(frame, text, tokens=tokens, probe_sequences=0, **options)
            studies[revision] = [
                readings(frame, text, **options | {"layers": turned.layers}),
                turned,
            ]
            so_far.save(studies[revision])
        del frame
        gc.collect()  # nnsight's cycles would keep this checkpoint's weights
    discard(*stored)
    return _merged(studies)


def _open(model: str, revision: str, options: Mapping[str, Any]) -> LexFrame:
    if (Path(revision) / "config.json").is_file():
        return LexFrame(revision, **options)
    return LexFrame(model, revision=revision, **options)


def _merged(studies: dict[str, list[Study]]) -> Study:
    methods, details = {}, {}
    for revision, (read, turned) in studies.items():
        for method, each in read.methods.items():
            kept = {"kl": each["kl"], "top1": each["top1"]}
            methods[f"{revision}:{method}"] = kept | {"cosine": turned.methods[method]["cosine"]}
        details[revision] = {"readings": read.to_json(), "directions": turned.to_json()}
    settings = turned.settings | {"revisions": list(studies)}
    del settings["calibrations"]  # each revision has its own, in the details
    info = replace(read.info, revision=None, calibration_fingerprint=None, method=",".join(methods))
    return Study(info, "checkpoints", settings, read.layers, methods, {"revisions": details})
