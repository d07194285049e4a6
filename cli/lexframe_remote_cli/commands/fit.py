"""lexframe fit"""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from lexframe_remote.methods import LENS_METHODS
from lexframe_remote.support.selection import one_of

from ..options import AsJson, Encoding, Layers, ModelOptions, OutputFile, Text, check_indices
from ..output import print_json, print_records
from .calibrate import Column, read_text

CURVE_POINTS = 10


def fit(
    kind: Annotated[str, typer.Argument(metavar="LENS", help="jacobian or tuned.")],
    where: ModelOptions,
    text: Text = None,
    column: Column = None,
    encoding: Encoding = None,
    sequences: Annotated[
        int | None, Option(min=1, help="8 for jacobian, up to 200 for tuned.")
    ] = None,
    length: Annotated[int | None, Option(min=3, help="Tokens in a sequence (128).")] = None,
    layers: Layers = None,
    steps: Annotated[
        int | None, Option(min=1, help="For tuned, of two sequences each (200).")
    ] = None,
    seed: Annotated[int, Option(min=0, help="For tuned: the order of the sequences.")] = 0,
    output: OutputFile = None,
    as_json: AsJson = False,
) -> None:
    """Fit the Jacobian lens or the tuned lens. An interrupted fit resumes."""
    one_of(kind, LENS_METHODS, "lens")
    check_indices(layers, "layer")
    corpus = read_text(text, column, encoding)
    lens = where.open().fit_lens(
        kind, corpus, sequences=sequences, length=length, layers=layers, steps=steps, seed=seed
    )
    if output:
        lens.save(output)
    if as_json:
        about = {"lens": kind, "fingerprint": lens.fingerprint, "path": output and str(output)}
        print_json({**about, **lens.settings})
        return
    if losses := lens.settings.get("losses"):
        print_records("KL in training, by layer", _curve(losses, lens.layers), as_json=False)
    typer.echo(
        f"Fitted the {kind} lens. Use it with --methods {kind}"
        + (f" --lens {output}" if output else "")
    )


def _curve(losses: list[list[float]], layers: list[int]) -> list[dict[str, str]]:
    """A row for each layer, with its mean loss over each tenth of the steps."""
    stride = -(-len(losses) // CURVE_POINTS)
    parts = [losses[start : start + stride] for start in range(0, len(losses), stride)]
    return [
        {"layer": str(layer)}
        | {
            str(stride * number + len(part)): f"{sum(step[i] for step in part) / len(part):.2f}"
            for number, part in enumerate(parts)
        }
        for i, layer in enumerate(layers)
    ]
