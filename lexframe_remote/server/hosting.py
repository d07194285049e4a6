"""Run the server: until a signal, or in a thread beside the program that has the frame."""

from __future__ import annotations

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import uvicorn

from ..context import Context, warn
from ..errors import LexFrameError
from ..frame import LexFrame
from ..support.selection import whole_number
from ..views.live_page import LivePage, notebook_shell
from .addresses import (
    LOCAL_NOTEBOOKS,
    LOOPBACK_NAMES,
    address_of,
    framing_site,
    listen,
    public_address,
    require_addresses,
)
from .app import make_app
from .guard import Guard
from .session import Session
from .worker import Worker

SECONDS_TO_END = 5
# A cell is often run again, and each page would keep its port and its readers' memory.
_PAGES: dict[LexFrame, LivePage] = {}


class PageServer(uvicorn.Server):
    """``opening`` has the arguments of the frame, for copied scripts, or is None if they have it.

    ``url`` is the page's address with its token: the first of ``public_urls``, if there are any.
    """

    def __init__(
        self,
        frame: LexFrame,
        listener: socket.socket,
        host: str,
        public_urls: Iterable[str] = (),
        framed_by: Iterable[str] = (),
        opening: Mapping[str, Any] | None = None,
    ) -> None:
        public = tuple(public_address(each, listener.getsockname()[1]) for each in public_urls)
        self.guard = Guard(new_token(), host, public, tuple(map(framing_site, framed_by)))
        root = public[0].origin + public[0].path if public else address_of(listener)
        self.url = f"{root}/?token={self.guard.token}"
        self.listener, self.session, self.worker = listener, Session(frame), Worker()
        self.on_start: Callable[[], None] = lambda: None
        if host not in LOOPBACK_NAMES:
            warn("Others can reach this port, and nothing on it is encrypted.")
        config = uvicorn.Config(
            make_app(self.session, self.worker, self.guard, opening),
            log_config=None,  # that of a notebook stays as it is
            log_level="warning",
            access_log=False,  # it would hold the token
            ws="none",
            timeout_graceful_shutdown=SECONDS_TO_END,
        )
        super().__init__(config)

    def run_until_stopped(self) -> None:
        with self.listener, asyncio.Runner() as runner:
            runner.run(self.serve([self.listener]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # If this fails, so does the first question, which shows why.
        self.worker.submit(self.session.load, Context(on_progress=lambda _: None))
        self.on_start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.close()
        await super().shutdown(sockets)


def new_token() -> str:
    return secrets.token_urlsafe(24)


def serve_in_thread(
    frame: LexFrame,
    port: int,
    host: str,
    public_url: str | Iterable[str] | None,
    framed_by: str | Iterable[str] | None,
) -> LivePage:
    public_urls, sites = _listed(public_url), _listed(framed_by)
    if framed_by is None and not public_urls:
        sites = list(LOCAL_NOTEBOOKS)
    port = whole_number(port, "The port", 0, 65535)
    require_addresses(public_urls, sites)
    if frame in _PAGES:
        _PAGES[frame].stop()
    with ExitStack() as ending:
        listener = ending.enter_context(listen(host, port))
        server = PageServer(frame, listener, host, public_urls, sites)
        _start(server, ending)
        if (shell := notebook_shell()) is not None and not frame._backend.is_remote:
            _take_turns_with_cells(shell, server.worker, ending)
        ending.callback(_PAGES.pop, frame)
        page = _PAGES[frame] = LivePage(server.url, ending.pop_all().close, bool(public_urls))
    page._ipython_display_()
    return page


def _listed(given: str | Iterable[str] | None) -> list[str]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [str(given)]


def _start(server: PageServer, ending: ExitStack) -> None:
    """Returns once it answers."""
    thread = threading.Thread(target=server.run_until_stopped, name="lexframe page", daemon=True)
    thread.start()
    ending.callback(thread.join)
    ending.callback(setattr, server, "should_exit", True)
    while not server.started:
        thread.join(0.01)
        if not thread.is_alive():
            raise LexFrameError("The page's server did not start. The error above says why.")


def _take_turns_with_cells(shell: Any, worker: Worker, ending: ExitStack) -> None:
    """A cell may run the model itself, hook it or train it, and no lock of ours would know."""
    running = ending.enter_context(ExitStack())
    for event, callback in (
        ("pre_run_cell", lambda _: running.enter_context(worker.page_paused())),
        ("post_run_cell", lambda _: running.close()),
    ):
        shell.events.register(event, callback)
        ending.callback(shell.events.unregister, event, callback)
