"""lexframe read"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import lexframe_remote as lfr

from ..command import complain
from ..experiment import Experiment, ExperimentOptions, each_alone
from ..input_options import InputOptions
from ..options import ChatOptions, ModelOptions
from ..output import Group, ReadingOutput
from ..reading_options import AblationOptions, ReadingOptions


def read(
    what: ReadingOptions,
    ablating: AblationOptions,
    source: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: ReadingOutput,
    where: ModelOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="Without one, a terminal takes prompt after prompt.")
    ] = None,
) -> None:
    """Show what each layer holds about the next token."""
    options, edits = what.keywords(source), ablating.edits(-1)

    def groups(frame: lfr.LexFrame, prompts: list[Any], start: int = 0) -> Iterator[Group]:
        after = each_alone("compare", source, prompts, edits=edits, **options)(frame, start)
        if not edits:
            return after
        before = each_alone("compare", source, prompts, **options)(frame, start)
        return itertools.starmap(_before_and_after, zip(before, after, strict=True))

    if prompt is None and source.input is None and sys.stdin.isatty():
        frame = where.open()
        output.stream(
            _typed(lambda text: groups(frame, [chatting.prompt(text)])), True, what.top_k or 1
        )
        return
    prompts = source.prompts(prompt, chatting, options["track"])
    experiment = Experiment(many, source, where, output, ("read", what, ablating, chatting))
    experiment.run(prompts, lambda frame, start: groups(frame, prompts, start), what.top_k or 1)


def _typed(groups_of: Any) -> Iterator[Group]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its history and editing)
    typer.echo("Type a prompt and press Enter. Ctrl-D ends.", err=True)
    while True:
        try:
            if text := input("> " if sys.stdout.isatty() else ""):
                yield from groups_of(text)
        except EOFError:
            return
        except lfr.InputError as error:
            complain("Error", error)


def _before_and_after(before: Group, after: Group) -> Group:
    unedited = before[0][0].to_json()
    return before[0] + after[0], {"before": {key: unedited[key] for key in ("readings", "output")}}
