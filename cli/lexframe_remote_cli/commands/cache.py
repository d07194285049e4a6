"""lexframe cache"""

from __future__ import annotations

from typing import Annotated

import typer

from lexframe_remote.support.selection import one_of, size_text

from ..command import command
from ..options import AsJson
from ..output import print_json, print_records

app = typer.Typer(help="List or clear what is cached. LEXFRAME_HOME moves the cache.")


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_entries(as_json=as_json)


@app.command("list")
@command
def list_entries(as_json: AsJson = False) -> None:
    """List the calibrations, lenses, unfinished studies and runs, and jobs."""
    from lexframe_remote.support import cache, storage

    records = [
        {"kind": each.kind, "model": each.model, "about": each.about}
        | (
            {"bytes": each.size, "path": str(each.path)}
            if as_json
            else {"size": size_text(each.size)}
        )
        for each in cache.entries(cache.KINDS)
    ]
    print_records(f"{storage.home()}{'' if records else ' is empty'}", records, as_json)


@app.command()
@command
def clear(
    kinds: Annotated[
        list[str] | None,
        typer.Argument(help="calibrations, lenses, studies, runs or jobs (only if named)."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Delete what can be made again. Work in progress is left alone."""
    from lexframe_remote.support import cache

    chosen = [one_of(kind, cache.KINDS, "kind") for kind in kinds or cache.REMAKEABLE]
    removed = cache.clear(chosen)
    size = sum(each.size for each in removed)
    if as_json:
        print_json({"removed": len(removed), "bytes": size})
    else:
        typer.echo(f"Removed {len(removed)} entries, {size_text(size)}.")
