"""lexframe calibrate"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from lexframe_remote.errors import InputError

from ..options import AsJson, Encoding, ModelOptions, OutputFile, Text
from ..output import print_json

Column = Annotated[str | None, Option(help="The column or field of --text that holds it.")]


def calibrate(
    where: ModelOptions,
    text: Text = None,
    column: Column = None,
    encoding: Encoding = None,
    sequences: Annotated[int | None, Option(min=2, help="Of 128 tokens (up to 256).")] = None,
    output: OutputFile = None,
    as_json: AsJson = False,
) -> None:
    """Fit a model's typical attention on a text. A first reading does this by itself."""
    corpus = read_text(text, column, encoding)
    frame = where.open()
    from lexframe_remote.fitting.calibration_fit import cache_path
    from lexframe_remote.resolving.corpus import CALIBRATION_SEQUENCES

    ids = frame.sequences(corpus, most=sequences or CALIBRATION_SEQUENCES)
    made = frame.calibrate(ids, sequences=sequences)
    if output:
        made.save(output)
    path = str(output or cache_path(made))
    if as_json:
        about = {key: getattr(made, key) for key in ("rank", "fingerprint", "sequences", "tokens")}
        model = {"model": made.model.name, "revision": made.model.revision, "dtype": made.dtype}
        print_json({**model, "calibration": about, "path": path})
        return
    typer.echo(f"Calibrated {made.model.name} on {made.tokens:,} tokens, at rank {made.rank}.")
    if os.path.exists(path):
        typer.echo(f"Use it with --calibration {path}")


def read_text(path: Path | None, column: str | None, encoding: str | None) -> Any:
    """Before the model is opened, so that a bad file fails at once."""
    from lexframe_remote.datasets.prompt_files import read_corpus

    if path is None and column is not None:
        raise InputError("--column names a part of a file. Give --text too.")
    return None if path is None else read_corpus(path, column, encoding)
