"""lexframe ledger"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from ..command import without
from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import InputOptions
from ..options import ChatOptions, ModelOptions, OnePrompt, TargetOptions
from ..output import Output
from ..reading_options import AblationOptions


@without("track_column", "source_column")
def ledger(
    aim: TargetOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    position: Annotated[int | None, Option(help="The default is -1, the last.")] = None,
) -> None:
    """Show which layers supplied an answer, and from which words of the prompt."""
    options = aim.keywords(given.token) | {
        "position": given.positions(position, -1),
        "edits": ablating.edits(-1),
    }
    prompts = given.prompts(prompt, chatting, [])
    experiment = Experiment(many, given, chatting, where, output, "ledger", options)
    experiment.run(prompts, each_alone("ledger", given, prompts, **options))
