"""lexframe score"""

from __future__ import annotations

from typing import Annotated

from typer import Option

import lexframe_remote as lfr

from ..command import without
from ..experiment import Experiment, ExperimentOptions, before_and_after, each_alone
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
from ..reading_options import AblationOptions, ThroughEdits


@without("track_column", "source_column", "at", "at_column")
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
    against: Annotated[str | None, Option(help="A second answer, for their difference.")] = None,
    layers: Layers = None,
    carrier: CarrierText = None,
    through_edits: ThroughEdits = False,
) -> None:
    """Show how likely each layer makes a whole answer, of any number of tokens.

    Without a prompt, the answers are whole sentences, as in minimal pairs.
    """
    check_indices(layers, "layer")
    if against is not None and target is None:
        raise lfr.InputError("--against needs an answer to contrast with. Give --target too.")
    if target is None and given.target_column is None and given.against_column is None:
        raise lfr.InputError("A score is of an answer. Give --target or --target-column.")
    if given.at:
        raise lfr.InputError("An answer follows the whole prompt. Leave --at out.")
    answer = None if target is None else given.token(target)
    options = {
        "answer": answer
        if answer is None or against is None
        else lfr.Contrast(answer, given.token(against)),
        **how.keywords(),
        "layers": layers,
        "carrier": carrier,
        "through_edits": through_edits,
    }
    edits = ablating.edits(-1)
    is_sentence = prompt is None and given.input is None and against is not None
    prompts = [None] if is_sentence else given.prompts(prompt, chatting, [], takes_sentences=True)
    experiment = Experiment(many, given, chatting, where, output, "score", (options, edits))
    if edits and (many.summary or many.shard):  # shards may be summarised when they are merged
        experiment.run(
            prompts, before_and_after("score", given, prompts, edits, options, shows_before=False)
        )
    else:
        experiment.run(prompts, each_alone("score", given, prompts, edits=edits, **options))
