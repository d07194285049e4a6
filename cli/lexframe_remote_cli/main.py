"""The commands, put together."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Annotated

import typer

from lexframe_remote.version import VERSION

from .command import command
from .commands import (
    activations,
    attention,
    attribute,
    cache,
    calibrate,
    circuit,
    diff,
    doctor,
    evaluate,
    examples,
    fit,
    generate,
    jobs,
    ledger,
    merge,
    models,
    patch,
    paths,
    read,
    score,
    serve,
    steer,
    sweep,
    vectors,
)
from .interrupts import outlive_readers
from .sections import SectionedCommand

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they can print local variables, and with them a key
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "serve": serve.serve,
    "read": read.read,
    "attribute": attribute.attribute,
    "patch": patch.patch,
    "sweep": sweep.sweep,
    "paths": paths.paths,
    "circuit": circuit.circuit,
    "attention": attention.attention,
    "ledger": ledger.ledger,
    "score": score.score,
    "generate": generate.generate,
    "steer": steer.steer,
    "vectors": vectors.vectors,
    "diff": diff.diff,
    "activations": activations.activations,
    "logits": activations.logits,
    "examples": examples.examples,
    "merge": merge.merge,
    "calibrate": calibrate.calibrate,
    "fit": fit.fit,
    "eval": evaluate.evaluate,
    "models": models.models,
    "doctor": doctor.doctor,
}
for name, function in COMMANDS.items():
    app.command(name, cls=SectionedCommand)(command(function))
app.add_typer(jobs.app, name="jobs")
app.add_typer(cache.app, name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"lexframe-remote {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Read, attribute and steer a language model's hidden states, here or on NDIF."""


def main() -> None:
    outlive_readers()
    # Importing torch makes millions of objects that never die. Searching them costs seconds.
    gc.set_threshold(200_000, 20, 100)
    try:
        app(prog_name="lexframe")
    finally:
        gc.freeze()
