"""The routes: the page's files, and ``/api`` for those who have the token."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import PurePath
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lexframe_remote.context import Context
from lexframe_remote.errors import InputError, LexFrameError, RemoteError, Stopped, first_line
from lexframe_remote.support.selection import one_of

from .arguments import OPERATIONS, parse
from .forms import FORMS, as_json, response_of
from .guard import HEADERS, Guard
from .script import script_of
from .session import Session
from .worker import Worker

MOST_BYTES = 1_000_000
MOST_NOTICES, NOTICE_LENGTH = 8, 500
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}
# The first that fits. Any other expected failure is of this machine, such as too little memory.
STATUSES = {InputError: 400, Stopped: 409, RemoteError: 502, LexFrameError: 503}


def make_app(session: Session, worker: Worker, guard: Guard, opening: Mapping[str, Any]) -> FastAPI:
    """``opening`` has the arguments that the frame was made with, for copied scripts."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard.require_own_page)])
    api = APIRouter(prefix="/api", dependencies=[Depends(guard.require_token)])
    folder = resources.files("lexframe_remote.views") / "web"
    files = {
        each.name: each for each in folder.iterdir() if PurePath(each.name).suffix in MEDIA_TYPES
    }

    @api.get("/model")
    async def model() -> Response:
        return as_json(session.about())

    @api.get("/status")
    async def status() -> Response:
        return as_json(worker.status())

    @api.post("/python")
    async def python(request: Request) -> Response:
        return as_json({"script": script_of(opening, parse(await _body_of(request)))})

    @api.post("/{operation}")
    async def call(operation: str, request: Request) -> Response:
        if operation not in OPERATIONS:
            known = ", ".join(OPERATIONS)
            raise HTTPException(404, f"Unknown operation {operation!r}. Choose from {known}.")
        form = one_of(request.query_params.get("as", "json"), FORMS, "form")
        sent = parse(await _body_of(request))
        return await _in_turn(
            worker, request, lambda: response_of(session.call(operation, sent), form)
        )

    app.include_router(api)

    @app.get("/")
    @app.get("/static/{name}")
    async def static(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise HTTPException(404, "There is no such file. The page is at /.")
        return Response(files[name].read_bytes(), 200, HEADERS, MEDIA_TYPES[PurePath(name).suffix])

    # A plain function would be run by anyio, which cannot be imported once nnsight has given every
    # object a ``save``.
    async def refuse(_: Request, error: Exception) -> Response:
        return _refusal(error)

    for kind in (HTTPException, LexFrameError, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    return app


async def _body_of(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over {MOST_BYTES:,} bytes. Send a shorter one.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


async def _in_turn(worker: Worker, request: Request, work: Callable[[], Response]) -> Response:
    """A question ends when the one who asked it leaves: by a newer one, Stop, or a closed tab."""
    context = Context(on_notice=lambda _: None, on_progress=lambda _: None)
    answer = asyncio.wrap_future(worker.submit(lambda: _answered(work), context))
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answer, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        response = answer.result()
    finally:
        context.stop()
        answer.cancel()
        leaving.cancel()
    warnings = [each.text[:NOTICE_LENGTH] for each in context.notices if each.kind == "warning"]
    response.headers["LexFrame-Warnings"] = json.dumps(warnings[:MOST_NOTICES])
    return response


def _answered(work: Callable[[], Response]) -> Response:
    """An error becomes a response here, so that its traceback holds no tensors for long."""
    try:
        return work()
    except LexFrameError as error:
        return _refusal(error)
    except Exception as error:
        logging.getLogger("lexframe").exception("A question failed.")
        cause = f"{type(error).__name__}: {first_line(error)}"
        return as_json({"error": f"The call failed with {cause}. The terminal says where."}, 500)


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = as_json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 400)
    return as_json({"error": str(error)}, status)
