"""lexframe serve"""

from __future__ import annotations

import os
import threading
import webbrowser
from pathlib import Path
from typing import Annotated, Any

from typer import Option, echo

from lexframe_remote.server.addresses import listen, require_addresses

from ..options import ModelOptions

DEFAULT_PORT = 8170


def serve(
    where: ModelOptions,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = DEFAULT_PORT,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    public_url: Annotated[
        list[str] | None,
        Option(help="The page's address behind a proxy, as your browser shows it. Repeatable."),
    ] = None,
    framed_by: Annotated[
        list[str] | None, Option(help="Another site that may show it in a frame. Repeatable.")
    ] = None,
    opens: Annotated[bool, Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Explore a model on a live page: type, click and intervene."""
    addresses, sites = public_url or [], framed_by or []
    require_addresses(addresses, sites)
    with listen(host, port) as listener:  # before the slow imports, so a busy port is said at once
        from lexframe_remote.server.hosting import PageServer

        server = PageServer(where.open(), listener, host, addresses, sites, _opening(where))

        def on_start() -> None:
            echo(server.url)
            if not where.quiet:
                echo("The page is at the address above. Ctrl-C ends.", err=True)
            if opens:  # a browser in the terminal would block
                threading.Thread(target=webbrowser.open, args=[server.url], daemon=True).start()

        server.on_start = on_start
        server.run_until_stopped()


def _opening(where: ModelOptions) -> dict[str, Any]:
    """The arguments of ``LexFrame`` that are not its defaults."""
    usual = ModelOptions(quiet=where.quiet).frame_options()
    changed = {name: each for name, each in where.frame_options().items() if each != usual[name]}
    return {"model": Path(where.model) if os.path.isdir(where.model) else where.model, **changed}
