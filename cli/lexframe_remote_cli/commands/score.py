"""lexframe score"""

from __future__ import annotations

from typing import Annotated

from typer import Option

import lexframe_remote as lfr

from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import InputOptions
from ..options import (
    CarrierText,
    ChatOptions,
    Layers,
    MethodOptions,
    ModelOptions,
    OnePrompt,
    check_indices,
)
from ..output import Output
from ..reading_options import AblationOptions


def score(
    how: MethodOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    target: Annotated[str | None, Option(help="The answer, with its leading space.")] = None,
    layers: Layers = None,
    carrier: CarrierText = None,
) -> None:
    """Show how likely each layer makes a whole answer, of any number of tokens."""
    check_indices(layers, "layer")
    if target is None and given.target_column is None:
        raise lfr.InputError("A score is of an answer. Give --target or --target-column.")
    if given.at:
        raise lfr.InputError("An answer follows the whole prompt. Leave --at out.")
    options = {
        "answer": target and given.token(target),
        **how.keywords(),
        "layers": layers,
        "carrier": carrier,
        "edits": ablating.edits(-1),
    }
    prompts = given.prompts(prompt, chatting, [])
    experiment = Experiment(many, given, where, output, ("score", options))
    experiment.run(prompts, each_alone("score", given, prompts, **options))
