"""lexframe steer"""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from lexframe_remote.support.selection import DIRECTIONS, SOLVERS, one_of

from ..options import AsJson, ChatOptions, MethodOptions, ModelOptions, PromptArgument, parse_layer
from ..output import Output


def steer(
    prompt: PromptArgument,
    how: MethodOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    toward: Annotated[str | None, Option(help="One token. The default is the runner-up.")] = None,
    layer: Annotated[
        str | None, Option(help="Such as 10 or b9. The default is the middle one.")
    ] = None,
    direction: Annotated[str, Option(help="basis or readout.")] = "basis",
    solver: Annotated[str, Option(help="For the basis: exact or lsmr.")] = "exact",
    max_new_tokens: Annotated[int, Option(min=1, help="The length of the continuations.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Make another token the top one, and show the continuation before and after."""
    one_of(direction, DIRECTIONS, "direction")
    one_of(solver, SOLVERS, "solver")
    text = chatting.prompt(prompt)
    chosen = None if layer is None else parse_layer(layer)
    frame = where.open()
    from lexframe_remote.views.text import prompt_line

    chosen = frame.depth // 2 if chosen is None else chosen
    result = frame.steer(
        text, toward=toward, layer=chosen, direction=direction, solver=solver, **how.keywords()
    )
    continuations = {
        name: frame.generate(text, edits=edits, max_new_tokens=max_new_tokens).text
        for name, edits in (("before", []), ("after", [result.edit]))
    }
    Output(as_json).show(result, continuations=continuations)
    if not as_json:
        typer.echo()
        for name, continuation in continuations.items():
            typer.echo(f"{name:>6}: {prompt_line(continuation, 10_000)}")
