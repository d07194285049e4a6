"""lexframe vectors"""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lexframe_remote as lfr
from lexframe_remote.context import warn
from lexframe_remote.errors import InputError

from ..options import MethodOptions, ModelOptions, check_indices, parse_layer, require_file
from ..output import Output
from ..reading_options import AblationOptions, WordOptions


def vectors(
    file: Annotated[
        Path, Argument(help="A dictionary or an array, also hf://..; or neurons: 9.mlp.1,9.mlp.7")
    ],
    how: MethodOptions,
    words: WordOptions,
    ablating: AblationOptions,
    output: Output,
    where: ModelOptions,
    features: Annotated[
        str | None, Option(help="Such as 0:50 or 3,17. The default is all.")
    ] = None,
    layer: Annotated[str | None, Option(help="Such as 10 or b9, if the file has none.")] = None,
    prompt: Annotated[str | None, Option(help="At whose last token each is added.")] = None,
    scale: Annotated[float, Option(help="Of each vector, in units of the state's norm.")] = 0.1,
    top_k: Annotated[int, Option(min=1, help="Tokens for each vector.")] = 5,
) -> None:
    """Name the features of a dictionary by the tokens that each promotes and suppresses."""
    are_neurons = re.match(r"[0-9]+\.mlp\.[0-9]", str(file)) and not file.exists()
    if not are_neurons:
        require_file(file)
    check_indices(features, "feature")
    if output.plot:
        raise InputError("Vectors have no picture. Leave --plot out.")
    options: dict[str, Any] = {
        "layer": layer and parse_layer(layer),
        "prompt": prompt,
        "scale": scale,
        "top_k": top_k,
        "edits": ablating.edits(-1),
    }
    found = str(file) if are_neurons else _alive(lfr.load_vectors(file, features=features))
    output.show(
        where.open().read_vectors(found, **how.keywords(), **options, **words.chosen_words())
    )


def _alive(found: lfr.Vectors) -> lfr.Vectors:
    is_alive = abs(found.vectors).max(1) > 0
    if is_alive.all() or not is_alive.any():
        return found
    first = found.names[is_alive.argmin()]
    warn(f"Features that are zero are left out: {(~is_alive).sum():,}, the first being {first}.")
    names = tuple(name for name, alive in zip(found.names, is_alive, strict=True) if alive)
    return replace(found, vectors=found.vectors[is_alive], names=names)
