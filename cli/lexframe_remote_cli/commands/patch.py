"""lexframe patch"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from lexframe_remote.errors import InputError
from lexframe_remote.support.selection import PATCH_PARTS, one_of

from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import InputOptions
from ..options import ChatOptions, Layers, ModelOptions, OnePrompt, TargetOptions, check_indices
from ..output import Output


def patch(
    aim: TargetOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    source: Annotated[str | None, Option(help="The prompt to take from.")] = None,
    part: Annotated[str, Option(help="state, layer, attention or mlp.")] = "state",
    layers: Layers = None,
    positions: Annotated[str | None, Option(help="Such as -1, 2:5 or all (the default).")] = None,
    source_positions: Annotated[str | None, Option(help="The default is --positions.")] = None,
) -> None:
    """Put another prompt's states in, place by place, and show the effect on the output."""
    one_of(part, PATCH_PARTS, "part")
    check_indices(layers, "layer")
    check_indices(source_positions, "position")
    check_indices(positions, "position")
    if source is None and given.source_column is None:
        raise InputError("Patching takes from another prompt. Give --source or --source-column.")
    options = aim.keywords(given.token) | {
        "source": None if source is None else chatting.prompt(source),
        "part": part,
        "layers": layers,
        "positions": given.positions(positions, "all"),
        "source_positions": source_positions,
    }
    prompts = given.prompts(prompt, chatting, [])
    experiment = Experiment(many, given, where, output, ("patch", options))
    experiment.run(prompts, each_alone("patch", given, prompts, **options))
