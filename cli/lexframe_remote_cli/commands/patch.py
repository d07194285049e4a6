"""lexframe patch"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from lexframe_remote.support.selection import PATCH_PARTS, one_of

from ..options import (
    ChatOptions,
    Layers,
    ModelOptions,
    PromptArgument,
    TargetOptions,
    check_indices,
)
from ..output import Output


def patch(
    prompt: PromptArgument,
    source: Annotated[str, Option(help="The prompt to take from.", show_default=False)],
    aim: TargetOptions,
    chatting: ChatOptions,
    output: Output,
    where: ModelOptions,
    part: Annotated[str, Option(help="state, layer, attention or mlp.")] = "state",
    layers: Layers = None,
    positions: Annotated[str, Option(help="Such as -1, 2:5 or all.")] = "all",
    source_positions: Annotated[str | None, Option(help="The default is --positions.")] = None,
) -> None:
    """Put another prompt's states in, place by place, and show the effect on the output."""
    one_of(part, PATCH_PARTS, "part")
    check_indices(layers, "layer")
    check_indices(source_positions, "position")
    check_indices(positions, "position")
    clean, other = chatting.prompt(prompt), chatting.prompt(source)
    result = where.open().patch(
        clean,
        source=other,
        part=part,
        layers=layers,
        positions=positions,
        source_positions=source_positions,
        **aim.keywords(),
    )
    output.show(result)
