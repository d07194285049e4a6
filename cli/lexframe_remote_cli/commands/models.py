"""lexframe models"""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

import typer

from lexframe_remote.models.aliases import ALIASES
from lexframe_remote.models.families import TESTED_TYPES

from ..options import AsJson, Timeout
from ..output import print_records


def models(
    remote: Annotated[bool, typer.Option("--remote", help="List what the server hosts.")] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """List the aliases and the supported families, or a server's models."""
    if not remote:
        print_records("Aliases", [{"alias": a, "model": m} for a, m in ALIASES.items()], as_json)
        if not as_json:
            typer.echo(
                f"\nHub ids and folders work too. Tested types: {', '.join(TESTED_TYPES)}. "
                "Any other decoder is checked at first use."
            )
        return
    from lexframe_remote.backends.server import Server
    from lexframe_remote.models.hub import cached_family

    server, records = Server(timeout=timeout), []
    for listed in server.deployments():
        hosted = replace(listed, family=listed.family or cached_family(listed.name))
        facts = {
            "running": hosted.running,
            "pinned": hosted.pinned,
            "supported": hosted.is_readable(),
        }
        about = {"family": hosted.family, "dtype": hosted.dtype}
        if as_json:
            more = {"revision": hosted.revision, "task": hosted.task}
            records.append({"model": hosted.name, **facts, **about, **more})
        else:
            words = {
                name: {True: "yes", False: "no", None: "unknown"}[fact]
                for name, fact in facts.items()
            }
            records.append(
                {
                    "model": "@".join(filter(None, [hosted.name, hosted.revision])),
                    **words,
                    **about,
                }
            )
    print_records(
        f"Models on {server.host}" if records else f"{server.host} lists no models",
        records,
        as_json,
    )
