"""lexframe steer"""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Option

from lexframe_remote.directions import DIRECTIONS
from lexframe_remote.errors import InputError
from lexframe_remote.support.selection import SOLVERS, finite_number, one_of
from lexframe_remote.text.answers import Answer

from ..options import AsJson, ChatOptions, MethodOptions, ModelOptions, PromptArgument, parse_layer
from ..output import Output
from ..reading_options import AblationOptions


def steer(
    prompt: PromptArgument,
    how: MethodOptions,
    ablating: AblationOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    toward: Annotated[str | None, Option(help="One token. The default is the runner-up.")] = None,
    whole: Annotated[
        bool, Option("--whole", help="--toward is a word or a phrase: steer each token in turn.")
    ] = False,
    layer: Annotated[
        str | None, Option(help="Such as 10 or b9. The default is the middle one.")
    ] = None,
    change: Annotated[
        list[str] | None,
        Option(help='In place of --toward: a change of a centred logit, " Paris=-4". Repeatable.'),
    ] = None,
    direction: Annotated[
        str, Option(help="basis, readout, or fisher, which reaches far words with least harm.")
    ] = "basis",
    margin: Annotated[float | None, Option(help="Nats past the flip at which to stop.")] = None,
    solver: Annotated[str, Option(help="For the basis: exact or lsmr.")] = "exact",
    max_new_tokens: Annotated[int, Option(min=1, help="The length of the continuations.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Steer to a token, a word or a phrase, and show the continuation before and after."""
    along, solved_by = one_of(direction, DIRECTIONS, "direction"), one_of(solver, SOLVERS, "solver")
    text = chatting.prompt(prompt)
    chosen = None if layer is None else parse_layer(layer)
    changes = list(map(parse_change, change)) if change else None
    edits = ablating.edits("generated")
    frame = where.open()
    from lexframe_remote.views.text import prompt_line

    chosen = frame.depth // 2 if chosen is None else chosen
    result = frame.steer(
        text,
        toward=Answer(toward) if whole and toward is not None else toward,
        whole=whole,
        changes=changes,
        margin=margin,
        layer=chosen,
        direction=along,
        solver=solved_by,
        edits=edits,
        **how.keywords(),
    )
    count = max(max_new_tokens, len(result.phrase_ids))
    continuations = {
        name: frame.generate(text, edits=each, max_new_tokens=count).text
        for name, each in (("before", edits), ("after", [*edits, result.edit]))
    }
    chatting.tell_of_template(frame, [text], where.quiet)
    Output(as_json).show(result, continuations=continuations)
    if not as_json:
        typer.echo()
        for name, continuation in continuations.items():
            typer.echo(f"{name:>6}: {prompt_line(continuation, 10_000)}")


def parse_change(text: str) -> tuple[str, float]:
    """The token may hold an equals sign itself."""
    token, _, amount = text.rpartition("=")
    try:
        number = float(amount.replace("−", "-"))
    except ValueError:
        token = ""
    if not token:
        raise InputError(f'{text!r} is no change. Give a token and a number, as in " Paris=-4".')
    return token, finite_number(number, f"The change of {token!r}")
