"""lexframe models"""

from __future__ import annotations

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
    for deployment in sorted(server.deployments(), key=lambda each: (not each.running, each.name)):
        family = deployment.family or cached_family(deployment.name)
        supported = True if family in TESTED_TYPES else None
        record = {"model": deployment.name, "running": deployment.running, "supported": supported}
        if not as_json:
            words = {True: "yes", False: "no", None: "unknown"}
            record |= {"running": words[deployment.running], "supported": words[supported]}
            record["model"] = deployment.name + f"@{deployment.revision}" * bool(
                deployment.revision
            )
        extra = {"revision": deployment.revision} if as_json else {}
        records.append(record | {"family": family, "dtype": deployment.dtype} | extra)
    print_records(
        f"Models on {server.host}" if records else f"{server.host} lists no models",
        records,
        as_json,
    )
