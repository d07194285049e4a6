"""lexframe generate"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from ..options import ChatOptions, ModelOptions, PromptArgument, check_indices
from ..output import Group, ReadingOutput, print_tables
from ..reading_options import AblationOptions, ShownOptions, edit_position
from ..vector_files import by_layer, vectors_to_add

OF_THE_REPLY = ("text", "ids", "tokens", "temperature", "seed", "top_p", "top_k")


def generate(
    prompt: PromptArgument,
    chatting: ChatOptions,
    ablating: AblationOptions,
    what: ShownOptions,
    output: ReadingOutput,
    where: ModelOptions,
    max_new_tokens: Annotated[int, Option(min=1, help="The reply's length at most.")] = 20,
    temperature: Annotated[float, Option(min=0, help="0 takes the top token.")] = 0.0,
    seed: Annotated[int | None, Option(min=0, help="For sampling.")] = None,
    samples: Annotated[int, Option(min=1, help="How many replies to draw.")] = 1,
    top_p: Annotated[
        float | None, Option(help="Draw from the fewest that hold this share.")
    ] = None,
    sample_top_k: Annotated[int | None, Option(min=1, help="Draw from this many tokens.")] = None,
    add: Annotated[Path | None, Option(help="Add this vector: .npy or safetensors.")] = None,
    layers: Annotated[
        str | None, Option(help="Where --add adds it, or else what --read reads.")
    ] = None,
    add_positions: Annotated[str | None, Option(help="The default is each new token's.")] = None,
    scale: Annotated[float, Option(help="A factor for the vector.")] = 1.0,
    read: Annotated[bool, Option("--read", help="Read the reply token by token.")] = False,
) -> None:
    """Write a reply, under edits if any are given."""
    check_indices(layers, "layer")
    text, edits = chatting.prompt(prompt), ablating.edits("generated")
    vectors = None if add is None else vectors_to_add(add, layers)
    position = edit_position(add_positions, "generated")
    reads = bool(read or output.html or output.plot)
    if not reads and (what != ShownOptions() or (layers and not add)):
        raise InputError("Methods, layers and tracked tokens are for a reading. Add --read.")
    frame = where.open()
    if vectors is not None and layers is not None:
        edits.append(
            lfr.Add(layers, scale * by_layer(vectors, layers, frame.depth), position=position)
        )
    if reads:  # a bad layer or token is refused before the reply is written
        shown = {"layers": None if add else layers, **what.shown()}
        frame.stream("compare", [text], **shown)
        reader = frame.reader(**shown)  # the samples share their prompt's work
    replies = frame.generate_many(
        [text],
        edits=edits,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        samples=samples,
        top_p=top_p,
        top_k=sample_top_k,
    )
    chatting.tell_of_template(frame, [text], where.quiet)

    def with_reading(reply: lfr.Generation) -> Group:
        if not reads:
            return Group([reply])
        if not output.as_json:
            print_tables(reply)
        reading = reader(reply, positions="generated")
        return Group([reading], {key: reply.to_json()[key] for key in OF_THE_REPLY})

    output.stream(map(with_reading, replies), samples > 1, what.top_k or 1)
