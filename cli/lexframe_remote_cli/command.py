"""What makes a function a command: shared groups of options, and one way to fail."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import signal
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

import typer

from lexframe_remote.context import Context, Notice
from lexframe_remote.errors import InputError, LexFrameError, first_line

from .interrupts import stoppable
from .paths import protect_inputs

BAD_INPUT, FAILURE, BY_SIGNAL = 2, 1, 128


def without(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Marks the options of a shared group that a command has no use for, and so does not list."""

    def mark(function: Callable[..., None]) -> Callable[..., None]:
        vars(function)["unlisted"] = names
        return function

    return mark


def command(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass stands for that class's fields, as options."""
    hints = get_type_hints(function, include_extras=True)
    groups: dict[str, Any] = {
        n: kind for n, kind in hints.items() if dataclasses.is_dataclass(kind)
    }
    parameters = [each for each in _parameters(function) if each.name not in groups]
    unlisted = getattr(function, "unlisted", ())
    parameters += [
        _under(kind.HEADING, each, each.name in unlisted)
        for kind in groups.values()
        for each in _parameters(kind)
    ]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        try:
            with stoppable(Context(on_notice=_print_notice)):
                protect_inputs(values)
                for name, kind in groups.items():
                    values[name] = kind(
                        **{f.name: values.pop(f.name) for f in dataclasses.fields(kind)}
                    )
                function(**values)
        except LexFrameError as error:
            complain("Error", error)
            raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILURE) from None
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            complain("Error", f"{where}{first_line(error)}. Check the path, and the free space.")
            raise typer.Exit(FAILURE) from None
        except KeyboardInterrupt as stop:
            typer.echo("Interrupted.", err=True)
            raise typer.Exit(BY_SIGNAL + getattr(stop, "number", signal.SIGINT)) from None

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def complain(kind: str, message: object) -> None:
    """Messages quote paths and a server's words, which must not steer the terminal."""
    shown = (each if each.isprintable() else ascii(each)[1:-1] for each in str(message))
    typer.echo(f"{kind}: {''.join(shown)}", err=True)


def _parameters(owner: Any) -> list[inspect.Parameter]:
    hints = get_type_hints(owner, include_extras=True)
    return [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name])
        for name, parameter in inspect.signature(owner).parameters.items()
    ]


def _under(heading: str, parameter: inspect.Parameter, is_hidden: bool) -> inspect.Parameter:
    kind, shared = get_args(parameter.annotation)
    option = copy.copy(shared)
    option.rich_help_panel, option.hidden = heading, is_hidden
    return parameter.replace(annotation=Annotated[kind, option])


def _print_notice(notice: Notice) -> None:
    if notice.kind == "warning":
        complain("Warning", notice.text)
    else:
        from lexframe_remote.support.progress import Reporter

        Reporter().show(notice.text)
