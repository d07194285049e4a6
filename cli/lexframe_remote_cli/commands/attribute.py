"""lexframe attribute"""

from __future__ import annotations

from typing import Annotated

from typer import Option

from ..command import without
from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import InputOptions
from ..options import ChatOptions, MethodOptions, ModelOptions, OnePrompt, TargetOptions
from ..output import Output
from ..reading_options import AblationOptions


@without("track_column")
def attribute(
    aim: TargetOptions,
    how: MethodOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    position: Annotated[int | None, Option(help="The default is -1, the last.")] = None,
    linear: Annotated[
        bool, Option("--linear", help="The linear form: readout times write.")
    ] = False,
    source: Annotated[str | None, Option(help="A corrupt prompt, in place of zero.")] = None,
    source_position: Annotated[int | None, Option(help="The default is --position.")] = None,
    neurons: Annotated[int, Option(min=0, help="Also this many of the strongest neurons.")] = 0,
    own_block: Annotated[
        bool, Option("--own-block", help="--propagate for the writes measured, not for --ablate.")
    ] = False,
) -> None:
    """Show how much each layer's attention and MLP add to a token."""
    # Beside --ablate, --propagate is about that alone.
    is_of_ablations, has_hook_form = bool(ablating.ablate), not linear and how.name != "direct"
    options = aim.keywords(given.token) | {
        **how.keywords(),
        "position": given.positions(position, -1),
        "linear": linear,
        "source": None if source is None else chatting.prompt(source),
        "source_position": source_position,
        "neurons": neurons,
        "propagate": own_block or (ablating.propagate and not is_of_ablations and has_hook_form),
        "edits": ablating.edits(-1),
    }
    prompts = given.prompts(prompt, chatting, [])
    experiment = Experiment(many, given, chatting, where, output, "attribute", options)
    experiment.run(prompts, each_alone("attribute", given, prompts, **options))
