"""lexframe attribute"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from ..options import (
    ChatOptions,
    MethodOptions,
    ModelOptions,
    Position,
    PromptArgument,
    TargetOptions,
)
from ..output import Output


def attribute(
    prompt: PromptArgument,
    aim: TargetOptions,
    how: MethodOptions,
    chatting: ChatOptions,
    output: Output,
    where: ModelOptions,
    position: Position = -1,
    linear: Annotated[
        bool, Option("--linear", help="The linear form: readout times write.")
    ] = False,
    source: Annotated[str | None, Option(help="A corrupt prompt, in place of zero.")] = None,
    source_position: Annotated[int | None, Option(help="The default is --position.")] = None,
) -> None:
    """Show how much each layer's attention and MLP add to a token."""
    clean, corrupt = chatting.prompt(prompt), None if source is None else chatting.prompt(source)
    result = where.open().attribute(
        clean,
        method=how.name,
        position=position,
        linear=linear,
        source=corrupt,
        source_position=source_position,
        **aim.keywords(),
    )
    output.show(result)
