"""The routes: the page's files, and ``/api`` for those who have the token."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ..context import Context
from ..errors import InputError, LexFrameError, RemoteError, Stopped, first_line
from ..support.selection import one_of
from ..views.page import WEB_FOLDER
from ..views.templates import template
from .arguments import OPERATIONS, SPELLING, parse
from .exports import shown_readings
from .forms import FORMS, as_file, as_json, response_of
from .guard import HEADERS, Guard
from .script import script_of
from .session import Session
from .worker import Worker

MOST_BYTES = 1_000_000
MOST_NOTICES, NOTICE_LENGTH = 8, 500
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".html": "text/html"}
# The first that fits. Any other expected failure is of this machine, such as too little memory.
STATUSES = {InputError: 400, Stopped: 409, RemoteError: 502, LexFrameError: 503}


def make_app(
    session: Session, worker: Worker, guard: Guard, opening: Mapping[str, Any] | None
) -> FastAPI:
    """``opening`` is as for ``script_of``."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(guard.require_own_page)])
    if guard.public:
        app.add_middleware(_under_path, path=unquote(guard.public[0].path))
    app.include_router(_api(session, worker, opening), dependencies=[Depends(guard.require_token)])
    files = {
        each.relative_to(WEB_FOLDER).as_posix(): each
        for each in WEB_FOLDER.rglob("*")
        if each.suffix in MEDIA_TYPES
    }

    @app.get("/")
    @app.get("/static/{name:path}")
    async def static(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise HTTPException(404, "There is no such file. The page is at /.")
        media_type = MEDIA_TYPES[PurePath(name).suffix]
        return Response(files[name].read_bytes(), 200, guard.headers_for(request), media_type)

    # A plain function would be run by anyio, which cannot be imported once nnsight has given every
    # object a ``save``.
    async def refuse(request: Request, error: Exception) -> Response:
        is_browsing = "text/html" in request.headers.get("accept", "")
        if isinstance(error, HTTPException) and error.status_code == 403 and is_browsing:
            page = template("refusal.html").render(cause=error.detail)
            policy = {"Content-Security-Policy": "default-src 'none'"}
            return Response(page, 403, HEADERS | policy, "text/html")
        return _refusal(error)

    for kind in (HTTPException, LexFrameError, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    return app


def _under_path(app: ASGIApp, path: str) -> ASGIApp:
    """Some proxies take their path off a request, and some leave it on. Both then arrive."""
    return lambda scope, receive, send: app({**scope, "root_path": path}, receive, send)


def _api(session: Session, worker: Worker, opening: Mapping[str, Any] | None) -> APIRouter:
    api = APIRouter(prefix="/api")

    async def in_turn(request: Request, work: Callable[[], Response]) -> Response:
        def holding_the_frame() -> Response:
            with session.turn():
                response = work()
            response.headers["LexFrame-Version"] = session.version
            return response

        return await _in_turn(worker, request, holding_the_frame)

    @api.get("/model")
    async def model(request: Request) -> Response:
        await _body_of(request)
        return await in_turn(request, lambda: as_json(session.about()))

    @api.get("/status")
    async def status() -> Response:
        return as_json(worker.status())

    @api.post("/withdraw")
    async def withdraw(request: Request) -> Response:
        worker.withdraw(str(parse(await _body_of(request)).get("question")))
        return as_json({})

    @api.post("/python")
    async def python(request: Request) -> Response:
        return as_json({"script": script_of(opening, parse(await _body_of(request)))})

    @api.post("/grid")
    async def grid(request: Request) -> Response:
        form = one_of(request.query_params.get("as", "csv"), ("csv", "html"), "form")
        sent = parse(await _body_of(request))
        return await in_turn(request, lambda: as_file(shown_readings(session, sent), form))

    @api.post("/{operation}")
    async def call(operation: str, request: Request) -> Response:
        if operation not in OPERATIONS:
            known = ", ".join(OPERATIONS)
            raise HTTPException(404, f"Unknown operation {operation!r}. Choose from {known}.")
        form = one_of(request.query_params.get("as", "json"), FORMS, "form")
        sent = parse(await _body_of(request))
        if operation in SPELLING:
            return await _at_once(lambda: as_json(session.spell(operation, sent)))
        top = request.query_params.get("top", "")  # how many edges a circuit's figure has
        return await in_turn(request, lambda: response_of(session.call(operation, sent), form, top))

    return api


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
    context, name = _silent_context(), request.headers.get("lexframe-question")
    answer = asyncio.wrap_future(worker.submit(lambda: _answered(work), context, name))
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
    return _with_warnings(response, context)


async def _at_once(work: Callable[[], Response]) -> Response:
    with _silent_context() as context:
        return _with_warnings(await asyncio.to_thread(_answered, work), context)


def _silent_context() -> Context:
    return Context(on_notice=lambda _: None, on_progress=lambda _: None)


def _with_warnings(response: Response, context: Context) -> Response:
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
        return as_json(
            {"error": f"The call failed with {cause}. The server's log says where."}, 500
        )


def _refusal(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = as_json({"error": error.detail}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    status = next((code for kind, code in STATUSES.items() if isinstance(error, kind)), 400)
    return as_json({"error": str(error)}, status)
