"""lexframe doctor"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.models.aliases import DEFAULT_MODEL
from lexframe_remote.models.families import TESTED_TYPES

from ..options import AsJson
from ..output import print_records


def doctor(
    remote: Annotated[
        bool, Option("--remote", help="Check the server; implied by NDIF_HOST.")
    ] = False,
    model: Annotated[
        str | None, Option(help="For the tiny job. Default: one that is running.")
    ] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for the tiny job.")] = 300,
    as_json: AsJson = False,
) -> None:
    """Check versions, the cache, the key and the host, and run a tiny job."""
    from lexframe_remote.backends.faults import own_versions, versions_text

    checks: dict[str, Callable[[], str]] = {
        "versions": lambda: versions_text({"lexframe-remote": lfr.__version__} | own_versions()),
        "cache": _cache,
    }
    if remote or os.environ.get("NDIF_HOST"):
        checks |= _server_checks(model, timeout)
    else:
        checks["server"] = lambda: "not contacted: add --remote to check it"
    records: list[dict[str, Any]] = []
    failure = None
    for name, check in checks.items():
        try:
            records.append({"check": name, "ok": True, "found": check()})
        except lfr.LexFrameError as error:
            records.append({"check": name, "ok": False, "found": str(error)})
            failure = lfr.LexFrameError(str(error))
            if name != "cache":  # each later check would wait for the same server
                break
    if not as_json:
        records = [record | {"ok": "yes" if record["ok"] else "NO"} for record in records]
    print_records("Checks", records, as_json)
    if failure:
        raise failure


def _cache() -> str:
    from lexframe_remote.support.storage import cache_folder, home

    try:
        tempfile.TemporaryFile(dir=cache_folder("calibrations")).close()
    except OSError as error:
        raise lfr.LexFrameError(
            f"Cannot write in {home()}: {error.strerror}. Set LEXFRAME_HOME to another folder."
        ) from None
    return str(home())


def _server_checks(model: str | None, timeout: float) -> dict[str, Callable[[], str]]:
    from lexframe_remote.backends.faults import KEY_PAGE, versions_text
    from lexframe_remote.backends.server import Server

    server = Server(timeout=timeout)

    def tiny_job() -> str:
        running = [
            deployment
            for deployment in server.deployments()
            if deployment.running and deployment.family in TESTED_TYPES
        ]
        name = model or (running[0].name if running else DEFAULT_MODEL)
        frame = lfr.LexFrame(name, remote=True, timeout=timeout)
        reading = frame.read("Hello", method="logit", layers=-1)
        return f"{reading.info.model} runs in {reading.info.dtype}, and the engine matches it"

    return {
        "key": lambda: (
            "set" if server.has_key() else f"none; most servers need one from {KEY_PAGE}"
        ),
        "host": lambda: f"{server.host} lists {len(server.deployments())} models",
        "server versions": lambda: versions_text(server.versions()),
        "tiny job": tiny_job,
    }
