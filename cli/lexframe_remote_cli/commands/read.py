"""lexframe read"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import lexframe_remote as lfr

from ..command import complain, without
from ..experiment import (
    Experiment,
    ExperimentOptions,
    GroupsFrom,
    before_and_after,
    each_alone,
    with_its_before,
)
from ..input_options import InputOptions
from ..options import ChatOptions, ModelOptions
from ..output import Group, ReadingOutput
from ..reading_options import AblationOptions, ReadingOptions

if TYPE_CHECKING:
    from lexframe_remote.text.prompts import PromptLike

# What people try at an interactive prompt, and would not mean as text.
LIKE_A_COMMAND = re.compile(
    r"^\s*[:/]\w+\s*$|^\s*:[a-z]+ |^\s*(help|exit|quit|\?)\s*$|^\s*--[a-z]"
    r"|\s--(track|methods?|order|layers|positions|ablate|top-k|chat)\b"
)


@without("source_column")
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

    def groups_from(prompts: list[PromptLike]) -> GroupsFrom:
        if edits:
            return before_and_after("compare", source, prompts, edits, options, shows_before=True)
        return each_alone("compare", source, prompts, **options)

    if prompt is None and source.input is None and sys.stdin.isatty():
        frame = where.open()
        chatting.tell_of_template(frame, [""], where.quiet)
        plain, edited = frame.reader(**options), frame.reader(**options, edits=edits)

        def group_of(text: str) -> Group:
            typed = chatting.prompt(text)
            return with_its_before(plain(typed), edited(typed)) if edits else Group([plain(typed)])

        output.stream(_typed(group_of), True, what.top_k or 1)
        return
    prompts = source.prompts(prompt, chatting, options["track"])
    experiment = Experiment(many, source, chatting, where, output, "read", (what, ablating))
    experiment.run(prompts, groups_from(prompts), what.top_k or 1)


def _typed(group_of: Callable[[str], Group]) -> Iterator[Group]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its history and editing)
    typer.echo("Type a prompt and press Enter. Ctrl-D ends.", err=True)
    while True:
        try:
            text = input("> " if sys.stdout.isatty() else "")
            if LIKE_A_COMMAND.search(text):
                typer.echo(
                    "Each line here is a prompt, and Ctrl-D ends. Give options when you start, as "
                    'in `lexframe read --track " Paris"`; `lexframe read --help` lists them. To '
                    "read this very text, give it there in quotes.",
                    err=True,
                )
            elif text:
                yield group_of(text)
        except EOFError:
            return
        except lfr.InputError as error:
            complain("Error", error)
