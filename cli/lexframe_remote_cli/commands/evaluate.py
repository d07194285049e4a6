"""lexframe eval"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import typer
from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError
from lexframe_remote.methods import resolve_methods
from lexframe_remote.support.selection import one_of

from ..options import CarrierText, Encoding, Layers, ModelOptions, Text, check_indices, require_file
from ..output import Output
from .calibrate import Column, read_text

# Each study, with the options that only some studies take.
STUDIES = {
    "readings": (),
    "directions": ("tokens", "probe_sequences"),
    "substitution": ("pairs",),
    "selectivity": ("tokens", "solver"),
    "steering": ("states", "solver", "margin"),
    "attribution": ("states",),
    "checkpoints": ("tokens", "revisions"),
    "concepts": ("input", "k", "read_at", "carrier"),
}
# What the concepts study shares with the paper's.
FOR_CONCEPTS = ("methods", "layers", "seed", "resamples")


@dataclass
class ProtocolOptions:
    HEADING: ClassVar = "The protocol"

    methods: Annotated[str | None, Option(help="Such as logit,order1,tuned.")] = None
    sequences: Annotated[int | None, Option(min=1, help="Test sequences. The paper has 64.")] = None
    length: Annotated[int | None, Option(min=2, help="Tokens in each (128).")] = None
    layers: Layers = None
    calibration_sequences: Annotated[int | None, Option(min=2, help="Up to 256 by default.")] = None
    calibration_splits: Annotated[
        int, Option(min=1, help="Disjoint calibrations from each text.")
    ] = 1
    controls: Annotated[bool, Option("--controls", help="Add mean and zero attention.")] = False
    seed: Annotated[int, Option(min=0, help="For positions and resamples.")] = 0
    resamples: Annotated[int, Option(min=300, help="For the intervals.")] = 1000

    def __post_init__(self) -> None:
        check_indices(self.layers, "layer")
        if self.methods is not None:
            resolve_methods(self.methods)


@dataclass
class StudyOptions:
    HEADING: ClassVar = "For some studies"

    tokens: Annotated[int | None, Option(min=1, help="directions, selectivity: how many (64).")] = (
        None
    )
    probe_sequences: Annotated[int | None, Option(min=0, help="directions: for the probe (8).")] = (
        None
    )
    pairs: Annotated[int | None, Option(min=3, help="substitution: for each state (32).")] = None
    states: Annotated[int | None, Option(min=1, help="steering, attribution: a sequence.")] = None
    solver: Annotated[str | None, Option(help="selectivity, steering: exact or lsmr.")] = None
    margin: Annotated[float | None, Option(min=0, help="steering: past the flip (0.1).")] = None
    revisions: Annotated[str | None, Option(help="checkpoints: revisions or folders, a,b,c.")] = (
        None
    )
    input: Annotated[list[Path] | None, Option(help="concepts: a set of prompts. Repeatable.")] = (
        None
    )
    k: Annotated[int | None, Option("--k", "--top-k", min=1, help="concepts: recall at (10).")] = (
        None
    )
    read_at: Annotated[str | None, Option(help="concepts: last, target or newline.")] = None
    carrier: CarrierText = None


def evaluate(
    study: Annotated[
        str,
        typer.Argument(help=f"One of {', '.join(STUDIES)}.", autocompletion=lambda: list(STUDIES)),
    ],
    protocol: ProtocolOptions,
    particular: StudyOptions,
    output: Output,
    where: ModelOptions,
    text: Text = None,
    column: Column = None,
    encoding: Encoding = None,
    calibration_text: Annotated[list[Path] | None, Option(help="Repeatable, to compare.")] = None,
) -> None:
    """Run one of the paper's studies on a text, or measure the recall of unspoken concepts."""
    one_of(study, STUDIES, "study")
    options = {name: value for name, value in vars(particular).items() if value not in (None, [])}
    for name in options.keys() - STUDIES[study]:
        raise InputError(f"The {study} study takes no --{name.replace('_', '-')}. Leave it out.")
    if study == "concepts":
        shared = {name: vars(protocol)[name] for name in FOR_CONCEPTS}
        if text or calibration_text or protocol != ProtocolOptions(**shared):
            raise InputError(
                "The concepts study takes its prompts from --input, and nothing about sequences, "
                "texts or calibrating. Leave those options out."
            )
        files = options.pop("input", None)
        for path in files or []:
            require_file(path)
        options |= shared | {"column": column, "encoding": encoding}
        output.show(lfr.studies.concepts(where.open(), files, **options))
        return
    for path in filter(None, [text, *(calibration_text or [])]):
        require_file(path)
    if where.calibration and (calibration_text or protocol.calibration_sequences):
        raise InputError("Both a calibration and a text for one are given. Give one.")
    options |= vars(protocol) | {
        "calibration_texts": [
            read_text(each, None, encoding) if encoding else each for each in calibration_text or []
        ],
        "progress": not where.quiet,
    }
    corpus = read_text(text, column, encoding) if column or encoding else text
    if study != "checkpoints":
        output.show(getattr(lfr.studies, study)(where.open(), corpus, **options))
        return
    revisions = options.pop("revisions", "").split(",")
    if len(revisions) < 2 or where.revision or where.calibration:
        raise InputError(
            "This study needs --revisions a,b,.. and takes no --revision or --calibration."
        )
    shared = {name: value for name, value in where.frame_options().items() if name != "revision"}
    output.show(
        lfr.studies.checkpoints(where.model, revisions, corpus, frame_options=shared, **options)
    )
