"""lexframe examples"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from ..command import without
from ..options import Encoding, ModelOptions, check_indices, parse_layer, require_file
from ..output import Output
from ..reading_options import AblationOptions
from .calibrate import Column, read_text

# Anything else is a file's name.
NAMES = r"(embedding|[0-9]+\.([0-9]+|attention|mlp|neurons|state))([.,][\w., ]*)?"


@without("plot")
def examples(
    of: Annotated[
        Path, Argument(help="Such as 9.mlp.1234,9.9; or a file of vectors, also hf://..")
    ],
    ablating: AblationOptions,
    output: Output,
    where: ModelOptions,
    text: Annotated[
        Path | None,
        Option("--text", "--input", help="Prose, or a table of texts. The default is bundled."),
    ] = None,
    column: Column = None,
    encoding: Encoding = None,
    features: Annotated[str | None, Option(help="Of the vectors, such as 0:50 or 3,17.")] = None,
    layer: Annotated[str | None, Option(help="Such as 10 or b9, if the file has none.")] = None,
    top: Annotated[int, Option(min=1, help="Places for each.")] = 10,
    lowest: Annotated[bool, Option("--lowest", help="The smallest values instead.")] = False,
    skip: Annotated[int, Option(min=0, help="Leave out each text's first tokens.")] = 0,
    context: Annotated[int, Option(min=0, help="Tokens on each side of a place.")] = 12,
    length: Annotated[int | None, Option(help="The tokens that run together (256).")] = None,
) -> None:
    """Find the places in a text where a neuron, a head or your own vectors are most active."""
    if output.plot:
        raise InputError("Examples have no picture. Leave --plot out.")
    check_indices(features, "feature")
    options: dict[str, Any] = {
        "of": _names_or_vectors(of, features),
        "layer": layer and parse_layer(layer),
        "top": top,
        "lowest": lowest,
        "skip": skip,
        "context": context,
        "length": length,
        "edits": ablating.edits("all"),
    }
    corpus = read_text(text, column, encoding)
    # In a list, a short text cannot be taken for a file's name.
    output.show(where.open().examples([corpus] if isinstance(corpus, str) else corpus, **options))


def _names_or_vectors(given: Path, features: str | None) -> str | lfr.Vectors:
    if not given.exists() and re.fullmatch(NAMES, str(given)):
        if features is not None:
            raise InputError("--features chooses among the vectors of a file. Leave it out.")
        return str(given)
    require_file(given)
    return lfr.load_vectors(given, features=features)
