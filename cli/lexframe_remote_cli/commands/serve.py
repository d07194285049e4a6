"""lexframe serve"""

from __future__ import annotations

import os
import secrets
import threading
import webbrowser
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from lexframe_remote.context import Context

from ..command import complain
from ..options import ModelOptions

DEFAULT_PORT = 8170


def serve(
    where: ModelOptions,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    opens: Annotated[bool, Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Explore a model on a live page: type, click and intervene."""
    from ..server.listening import PageServer, address_of, listen

    with listen(host, port) as listener:  # before the slow imports, so a busy port is said at once
        from ..server.app import make_app
        from ..server.guard import LOOPBACK_NAMES, Guard
        from ..server.session import Session
        from ..server.worker import Worker

        session, worker = Session(where.open()), Worker()
        guard = Guard(secrets.token_urlsafe(24), host)
        address = f"{address_of(listener)}/?token={guard.token}"

        def on_start() -> None:
            echo(address)
            if host not in LOOPBACK_NAMES:
                complain("Warning", "Others can reach this port, and nothing on it is encrypted.")
            if not where.quiet:
                echo("The page is at the address above. Ctrl-C ends.", err=True)
            # If this fails, so does the first question, which shows why.
            worker.submit(session.load, Context(on_progress=lambda _: None))
            if opens:  # a browser in the terminal would block
                threading.Thread(target=webbrowser.open, args=[address], daemon=True).start()

        PageServer(make_app(session, worker, guard, _opening(where)), worker, on_start).run(
            [listener]
        )


def _opening(where: ModelOptions) -> dict[str, Any]:
    """The arguments of ``LexFrame`` that are not its defaults."""
    usual = ModelOptions(quiet=where.quiet).frame_options()
    changed = {name: each for name, each in where.frame_options().items() if each != usual[name]}
    return {"model": Path(where.model) if os.path.isdir(where.model) else where.model, **changed}
