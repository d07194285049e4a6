"""lexframe generate"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from ..options import ChatOptions, ModelOptions, PromptArgument, check_indices, require_file
from ..output import ReadingOutput, print_tables
from ..reading_options import AblationOptions, ShownOptions, edit_position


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
    if add is not None:
        edits.append(_addition(add, layers, scale, edit_position(add_positions, "generated")))
    reads = bool(read or output.html or output.plot)
    if not reads and (what != ShownOptions() or (layers and not add)):
        raise InputError("Methods, layers and tracked tokens are for a reading. Add --read.")
    frame = where.open()
    if reads:  # a bad layer or token is refused before the reply is written
        frame.stream("compare", [text], layers=None if add else layers, **what.shown())
    reply = frame.generate(
        text, edits=edits, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed
    )
    if not reads:
        output.show(reply)
        return
    if not output.as_json:
        print_tables(reply)
    reading = frame.compare(
        reply, positions="generated", layers=None if add else layers, **what.shown()
    )
    written = {
        key: value
        for key, value in reply.to_json().items()
        if key in ("text", "ids", "tokens", "temperature", "seed")
    }
    output.stream([([reading], written)], False, what.top_k or 1)


def _addition(path: Path, layers: str | None, scale: float, position: Any) -> lfr.Add:
    require_file(path)
    if layers is None:
        raise InputError("--add needs the layers to add it at. Give --layers.")
    vector = lfr.load_vectors(path).vectors
    return lfr.Add(
        layers, scale * (vector[0] if vector.shape[:-1] == (1,) else vector), position=position
    )
