"""lexframe read"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import lexframe_remote as lfr

from ..command import complain
from ..options import ChatOptions, ModelOptions
from ..output import ReadingOutput
from ..reading_options import InputOptions, ReadingOptions

Groups = Iterator[tuple[list[Any], dict[str, Any]]]


def read(
    what: ReadingOptions,
    source: InputOptions,
    chatting: ChatOptions,
    output: ReadingOutput,
    where: ModelOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="Without one, a terminal takes prompt after prompt.")
    ] = None,
) -> None:
    """Show what each layer holds about the next token."""
    is_typed = prompt is None and source.input is None and sys.stdin.isatty()
    if is_typed:
        groups = _typed(where.open(), what, chatting)
    else:
        prompts = source.prompts(prompt, chatting, what.track or [])
        frame = where.open()
        source.warn_of_numbers(prompts, frame)
        groups = _several(frame, prompts, what) if source.input else _one(frame, prompts[0], what)
    output.stream(groups, several=is_typed or len(prompts) > 1, top_k=what.top_k or 1)


def _one(frame: lfr.LexFrame, prompt: Any, what: ReadingOptions) -> Groups:
    after = frame.compare(prompt, edits=what.edits, **what.keywords())
    yield _group(frame.compare(prompt, **what.keywords()) if what.edits else None, after)


def _several(frame: lfr.LexFrame, prompts: list[Any], what: ReadingOptions) -> Groups:
    edited = frame.iter_compare(prompts, edits=what.edits, **what.keywords())
    unedited = frame.iter_compare(prompts, **what.keywords()) if what.edits else iter(())
    for after in edited:
        yield _group(next(unedited, None), after)


def _typed(frame: lfr.LexFrame, what: ReadingOptions, chatting: ChatOptions) -> Groups:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its history and editing)
    typer.echo("Type a prompt and press Enter. Ctrl-D ends.", err=True)
    while True:
        try:
            if text := input("> " if sys.stdout.isatty() else ""):
                yield from _one(frame, chatting.prompt(text), what)
        except EOFError:
            return
        except lfr.InputError as error:
            complain("Error", error)


def _group(before: lfr.Comparison | None, after: lfr.Comparison) -> tuple[list[Any], Any]:
    if before is None:
        return [after], {}
    unedited = before.to_json()
    return [before, after], {"before": {key: unedited[key] for key in ("readings", "output")}}
