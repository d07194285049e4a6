"""Take a port, say the address once it answers, and run until a signal."""

from __future__ import annotations

import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from lexframe_remote.errors import InputError, first_line

from .worker import Worker

EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {first_line(error)}. Check --host, or give "
            "another --port; 0 takes a free one."
        ) from None
    # A reply's head and body are sent apart, and the body would wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = EVERY_ADDRESS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class PageServer(uvicorn.Server):
    def __init__(self, app: FastAPI, worker: Worker, on_start: Callable[[], None]) -> None:
        # At this level there is no access log, which would hold the token.
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5)
        super().__init__(config)
        self.worker, self.on_start = worker, on_start

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.on_start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.worker.close()
        await super().shutdown(sockets)
