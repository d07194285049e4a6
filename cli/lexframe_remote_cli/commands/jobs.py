"""lexframe jobs"""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

import lexframe_remote as lfr

from ..command import command, without
from ..input_options import InputOptions
from ..options import AsJson, ChatOptions, ModelOptions, Timeout
from ..output import Group, ReadingOutput, print_json, print_records
from ..reading_options import AblationOptions, ReadingOptions
from ..sections import SectionedCommand

app = typer.Typer(help="Submit to a server without waiting, and fetch the result later.")
JobId = Annotated[str, typer.Argument(help="As `submit` printed it.", show_default=False)]


@app.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is None:
        list_jobs(as_json=as_json)


@app.command(cls=SectionedCommand)
@command
@without("source_column", "skip_bad_rows")
def submit(
    what: ReadingOptions,
    ablating: AblationOptions,
    source: InputOptions,
    chatting: ChatOptions,
    where: ModelOptions,
    prompt: Annotated[str | None, typer.Argument(help="The prompt, in quotes.")] = None,
    as_json: AsJson = False,
) -> None:
    """Send a reading, with the options of `read`, and print the job's id."""
    if source.skip_bad_rows:
        raise lfr.InputError("A job takes every row. Mend the file, and leave --skip-bad-rows out.")
    options = what.keywords(source)
    prompts = source.prompts(prompt, chatting, options["track"])
    frame = replace(where, remote=True).open()
    source.warn_of_numbers(prompts, frame)
    call = ("compare_many", prompts) if source.input else ("compare", prompts[0])
    job = frame.submit(*call, edits=ablating.edits(-1), **options)
    if as_json:
        print_json(vars(job))
    else:
        typer.echo(job.id)


@app.command("list")
@command
def list_jobs(as_json: AsJson = False) -> None:
    """List the jobs submitted from this machine. No server is asked."""
    records = [vars(job) | {"fetched": job.is_fetched()} for job in lfr.Job.all()]
    if as_json or not records:
        print_records("No jobs", records, as_json)
        return
    for record in records:  # not a table, which would fold the ids
        fetched = ", fetched" if record["fetched"] else ""
        typer.echo(
            f"{record['id']}  {record['submitted']}  {record['kind']} of {record['model']}{fetched}"
        )


@app.command()
@command
def status(job_id: JobId, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Ask the server: queued, running, completed or failed."""
    job = lfr.Job.load(job_id)
    state = job.status(timeout=timeout)
    if as_json:
        print_json(vars(job) | {"status": state})
    else:
        typer.echo(state)


@app.command()
@command
def fetch(job_id: JobId, output: ReadingOutput, timeout: Timeout = None) -> None:
    """Wait for a job, and show its result."""
    result = lfr.Job.load(job_id).result(timeout=timeout)
    results = result if isinstance(result, list) else [result]
    if not hasattr(results[0], "rows"):
        raise lfr.InputError("This job gave an array. Fetch it with lfr.Job.load(id).result().")
    output.stream((Group([each]) for each in results), several=len(results) > 1)
