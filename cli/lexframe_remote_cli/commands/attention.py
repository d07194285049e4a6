"""lexframe attention"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from lexframe_remote.errors import InputError

from ..command import without
from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import ABOUT_ANSWERS, InputOptions
from ..options import ChatOptions, Layers, ModelOptions, OnePrompt, check_indices
from ..output import Output
from ..reading_options import AblationOptions


@without(*ABOUT_ANSWERS, "source_column", "at", "at_column", "only_correct")
def attention(
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    heads: Annotated[str | None, Option(help="Those to show, such as 5.5,9.9.")] = None,
    layers: Layers = None,
) -> None:
    """Show where heads look."""
    check_indices(layers, "layer")
    if given.at:
        raise InputError("Attention is shown from every position. Leave --at out.")
    options = {"heads": heads or (), "layers": layers, "edits": ablating.edits(-1)}
    prompts = given.prompts(prompt, chatting, [])
    experiment = Experiment(many, given, chatting, where, output, "attention", options)
    experiment.run(prompts, each_alone("attention", given, prompts, **options))
