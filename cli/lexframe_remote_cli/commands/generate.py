"""lexframe generate"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from ..command import without
from ..experiment import Experiment, ExperimentOptions, Portion
from ..input_options import ABOUT_ANSWERS, InputOptions, unescaped
from ..options import ChatOptions, ModelOptions, OnePrompt, check_indices
from ..output import Group, ReadingOutput, print_tables
from ..reading_options import AblationOptions, ShownOptions, edit_position
from ..vector_files import by_layer, vectors_to_add

OF_THE_REPLY = ("text", "ids", "tokens", "temperature", "seed", "top_p", "top_k")
ABOUT_SUMMARIES = ("summary", "group_by", "only_correct", "summary_csv")


@without(*ABOUT_ANSWERS, *ABOUT_SUMMARIES, "source_column", "at", "at_column")
def generate(
    given: InputOptions,
    many: ExperimentOptions,
    chatting: ChatOptions,
    ablating: AblationOptions,
    what: ShownOptions,
    output: ReadingOutput,
    where: ModelOptions,
    prompt: OnePrompt = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The reply's length at most.")] = 20,
    temperature: Annotated[float, Option(min=0, help="0 takes the top token.")] = 0.0,
    seed: Annotated[int | None, Option(min=0, help="For sampling.")] = None,
    samples: Annotated[int, Option(min=1, help="How many replies to draw.")] = 1,
    top_p: Annotated[
        float | None, Option(help="Draw from the fewest that hold this share.")
    ] = None,
    sample_top_k: Annotated[int | None, Option(min=1, help="Draw from this many tokens.")] = None,
    stop: Annotated[
        list[str] | None, Option(help=r"End before this text; \n is a newline. Repeatable.")
    ] = None,
    add: Annotated[Path | None, Option(help="Add this vector: .npy, safetensors or JSON.")] = None,
    layers: Annotated[
        str | None, Option(help="Where --add adds it, or else what --read reads.")
    ] = None,
    add_positions: Annotated[str | None, Option(help="The default is each new token's.")] = None,
    scale: Annotated[float, Option(help="A factor for the vector.")] = 1.0,
    read: Annotated[bool, Option("--read", help="Read the reply token by token.")] = False,
) -> None:
    """Write a reply, under edits if any are given."""
    check_indices(layers, "layer")
    if many.summary or given.at or given.any_spelling:
        raise InputError("Replies have no summary, position or answer. Leave those options out.")
    prompts, edits = given.prompts(prompt, chatting, []), ablating.edits("generated")
    vectors = None if add is None else vectors_to_add(add, layers)
    position = edit_position(add_positions, "generated")
    reads = bool(read or output.html or output.plot)
    if not reads and (what != ShownOptions() or (layers and not add)):
        raise InputError("Methods, layers and tracked tokens are for a reading. Add --read.")
    shown = {"layers": None if add else layers, **what.shown()}
    options = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "seed": seed,
        "samples": samples,
        "top_p": top_p,
        "top_k": sample_top_k,
        "stop": list(map(unescaped, stop or [])),
    }

    def groups_from(frame: lfr.LexFrame, portion: Portion) -> Iterator[Group]:
        from lexframe_remote.operations.generation import require_few_replies

        require_few_replies(len(prompts) * samples)
        added = []
        if vectors is not None and layers is not None:
            added = [
                lfr.Add(layers, scale * by_layer(vectors, layers, frame.depth), position=position)
            ]
        if reads:  # a bad layer or token is refused before a reply is written
            frame.stream("compare", ["."], **shown)
            reader = frame.reader(**shown)  # the samples share their prompt's work
        replies = frame.stream(
            "generate",
            prompts,
            start=portion.start // samples,
            shard=portion.shard,
            skip_bad=given.skip_bad_rows,
            edits=edits + added,
            **options,
        )

        def group_of(reply: lfr.Generation) -> Group:
            if not reads:
                return Group([reply])
            if not output.as_json:
                print_tables(reply)
            numbered = {"sample": reply.sample} if samples > 1 else {}
            own = lfr.Prompt(reply, columns={**reply.prompt.columns, **numbered})
            # A reply that a stop text has left empty was still predicted from the prompt's end.
            reading = reader(own, positions="generated" if len(reply.ids) else -1)
            return Group([reading], {key: reply.to_json()[key] for key in OF_THE_REPLY})

        return map(group_of, islice(replies, portion.start % samples, None))

    numbers = vectors and vectors.vectors
    settings = (options, edits, numbers, layers, position, scale, reads, shown)
    experiment = Experiment(many, given, chatting, where, output, "generate", settings)
    experiment.run(prompts, groups_from, what.top_k or 1, samples)
