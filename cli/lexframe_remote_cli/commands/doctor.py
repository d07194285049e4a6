"""lexframe doctor"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.models.aliases import DEFAULT_MODEL
from lexframe_remote.version import RUN_WITH

from ..options import AsJson
from ..output import print_records


def doctor(
    remote: Annotated[
        bool, Option("--remote", help="Check the server; implied by NDIF_HOST.")
    ] = False,
    model: Annotated[str | None, Option(help="For the tiny job. Default: a pinned one.")] = None,
    timeout: Annotated[float, Option(help="Seconds to wait for the tiny job.")] = 300,
    as_json: AsJson = False,
) -> None:
    """Check versions, the cache, the key and the host, and run a tiny job and a derivative."""
    from lexframe_remote.backends.faults import own_versions, versions_text

    checks: dict[str, Callable[[], str]] = {
        "versions": lambda: versions_text({"lexframe-remote": lfr.__version__} | own_versions()),
        "run with": lambda: _run_with(own_versions()["nnsight"]),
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
            if name != "cache" and "may still run" not in str(error):  # or the rest would wait too
                break
    if not as_json:
        records = [record | {"ok": "yes" if record["ok"] else "NO"} for record in records]
    print_records("Checks", records, as_json)
    if failure:
        raise failure


def _run_with(installed: str) -> str:
    tested = f"nnsight {RUN_WITH['nnsight']}, and servers of NDIF {RUN_WITH['ndif']}"
    if installed == RUN_WITH["nnsight"]:
        return tested
    return f"{tested}; your nnsight {installed} is untried"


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

    listed: list[Any] = []
    frames: list[lfr.LexFrame] = []

    def host() -> str:
        listed.extend(server.deployments())
        pinned = sum(each.pinned for each in listed)
        return f"{server.host} lists {len(listed)} models, {pinned} pinned"

    def tiny_job() -> str:
        running = [each for each in listed if each.running and each.is_readable()]
        chosen = running[0] if running else None
        name = model or (chosen.name if chosen else DEFAULT_MODEL)
        frames.append(lfr.LexFrame(name, remote=True, timeout=timeout))
        reading = frames[0].read("Hello", method="logit", layers=-1)
        return f"{reading.info.model} runs in {reading.info.dtype}, and the engine matches it"

    def derivative() -> str:
        found = frames[0].readout("Hello there", [0], layers=-2, order="inf")
        return f"by {found.info.derivatives}"

    return {
        "key": lambda: (
            "set" if server.has_key() else f"none; most servers need one from {KEY_PAGE}"
        ),
        "host": host,
        "server versions": lambda: versions_text(server.versions()),
        "tiny job": tiny_job,
        "derivative": derivative,
    }
