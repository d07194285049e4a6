"""lexframe activations, and lexframe logits"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

import typer
from typer import Option

from lexframe_remote.errors import InputError
from lexframe_remote.support.selection import one_of

from ..command import without
from ..input_options import ABOUT_ANSWERS, InputOptions
from ..options import ChatOptions, ModelOptions, OnePrompt, check_indices
from ..reading_options import AblationOptions


@dataclass
class ArrayOptions:
    HEADING: ClassVar = "The arrays"

    output: Annotated[Path | None, Option("--output", "-o", help="A .safetensors file.")] = None
    csv: Annotated[
        Path | None, Option(help="Each row's prompt, token and columns, such as its label.")
    ] = None
    positions: Annotated[
        str | None, Option(help="Such as -1 (the default), 2:5 or all. Each is a row.")
    ] = None

    def __post_init__(self) -> None:
        if self.output is None or self.output.suffix.lower() != ".safetensors":
            raise InputError("The arrays go to a safetensors file. Give --output NAME.safetensors.")
        check_indices(self.positions, "position")


@without("source_column", *ABOUT_ANSWERS)
def activations(
    arrays: ArrayOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    of: Annotated[
        list[str], Option(help="Such as 9.9, 9.mlp, 9.mlp.1234, 9.neurons or 9.state. Repeatable.")
    ],
    prompt: OnePrompt = None,
    pool: Annotated[str | None, Option(help="mean gives one row for a prompt's positions.")] = None,
) -> None:
    """Write what components have on some prompts, as arrays for NumPy or scikit-learn."""
    options = {"of": ",".join(of), "pool": pool and one_of(pool, ["mean"], "pool")}
    _write("activations", options, arrays, ablating, given, chatting, where, prompt)


@without("source_column", *ABOUT_ANSWERS)
def logits(
    arrays: ArrayOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    prompt: OnePrompt = None,
) -> None:
    """Write the model's logits on some prompts, as an array."""
    _write("logits", {}, arrays, ablating, given, chatting, where, prompt)


def _write(
    operation: str,
    options: dict[str, Any],
    arrays: ArrayOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    typed: str | None,
) -> None:
    assert arrays.output is not None
    options |= {"position": given.positions(arrays.positions, -1), "edits": ablating.edits(-1)}
    prompts = given.prompts(typed, chatting, [])
    frame = where.open()
    from ..array_files import write_arrays

    opened = frame._operation(operation, options)
    shapes = write_arrays(opened, prompts, given.skip_bad_rows, arrays.output, arrays.csv)
    chatting.tell_of_template(frame, prompts, where.quiet)
    for name, shape in shapes.items():
        typer.echo(f"{name}: {list(shape)}")
