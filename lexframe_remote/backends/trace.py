"""The one place that opens a trace. The same block runs here, or travels to a server."""

from __future__ import annotations

import threading
from typing import Any

import nnsight
from nnsight.ndif import pull_env
from nnsight.schema.request import RequestModel
from nnsight.tracing.backend import Backend

from .. import engine
from ..engine.driver import Driver
from ..engine.nnsight_internals import module_of
from ..engine.types import Reply, Request
from ..models.watch import evaluating

# nnsight keeps a trace's state on the modules, so threads take turns.
TURN = threading.RLock()


def run_here(model: Any, request: Request) -> Reply:
    with TURN, evaluating(module_of(model)):
        return _trace(model, request, None)


def pack(model: Any, request: Request, has_functions: bool) -> bytes:
    """The block, the engine's source and the request, as NDIF takes them."""
    nnsight.register(engine)
    if has_functions:
        pull_env()  # a user's function may call on modules of their own
    packer = _Packer()
    with TURN:
        _trace(model, request, packer)
    return packer.payload


class _Packer(Backend):
    payload = b""

    def __call__(self, tracer: Any) -> None:
        self.payload = RequestModel.serialize(tracer, compress=True)


def _trace(model: Any, request: Request, backend: Backend | None) -> Any:
    reply = None
    with model.session(backend=backend):
        driver = Driver(model, request)
        while driver.wanted is not None:
            with model.trace(**driver.options()) as tracer:
                with tracer.invoke(input_ids=driver.ids()):
                    pass
                for function in driver.wanted["functions"]:
                    with tracer.invoke():
                        function(model)
                with tracer.invoke():
                    driver.advance()
        reply = nnsight.save(driver.reply)
    return reply
