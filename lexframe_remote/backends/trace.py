"""The one place that opens a trace. The same block runs here, or travels to a server."""

from __future__ import annotations

import inspect
import pkgutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import metadata
from typing import Any

import nnsight

from .. import engine
from ..context import wait_for
from ..engine.cpu import Paused, QuickProducts, gains_from_our_product
from ..engine.driver import Driver
from ..engine.nnsight_internals import is_wrapped, module_of, stored_edits
from ..engine.protocols import Reply, Request
from ..errors import WITHIN_A_CALL, InputError, LexFrameError, first_line
from ..models.loading import eager_attention
from ..models.watch import evaluating
from ..version import RUN_WITH

# nnsight keeps a trace's state on the modules, so threads take turns.
TURN = threading.RLock()
# Held during a trace. Since that is within a turn, only the same thread can find it taken.
_TRACING = threading.Lock()


@contextmanager
def turn() -> Iterator[None]:
    wait_for(lambda seconds: TURN.acquire(timeout=seconds))
    try:
        yield
    finally:
        TURN.release()


@contextmanager
def _one_trace() -> Iterator[None]:
    with turn():
        if _TRACING.locked():
            raise InputError(WITHIN_A_CALL)
        with _TRACING:
            yield


def run_here(model: Any, request: Request) -> Reply[Any]:
    module = module_of(model)
    gains = gains_from_our_product(module.device, module.dtype)
    attention = eager_attention(module) if request["wants_eager"] else nullcontext()
    with (
        _one_trace(),
        evaluating(module),
        attention,
        QuickProducts() if gains else nullcontext() as mode,
    ):
        return _trace(model, {**request, "after_pass": Paused(mode) if mode else None}, None)


def pack(model: Any, request: Request, has_functions: bool) -> bytes:
    """The block, the engine's source and the request, as NDIF takes them."""
    require_known_wrapper(model)
    backend, serialize = (
        _internal("tracing.backend:Backend"),
        _internal("schema.request:RequestModel.serialize"),
    )
    payloads = []

    class Packer(backend):  # type: ignore[valid-type, misc]
        def __call__(self, tracer: Any) -> None:
            with _leaning_on("RequestModel.serialize"):
                inspect.signature(serialize).bind(tracer, compress=True)
            payloads.append(serialize(tracer, compress=True))

    nnsight.register(engine)
    if has_functions:
        _internal("ndif:pull_env")()  # a user's function may call on modules of their own
    with _one_trace():
        _trace(model, request, Packer())
    return bytes(payloads[0])


def envelope(model_key: str, attention: str) -> str:
    """What goes with a payload. A shared model keeps the last job's attention unless told."""
    env = {"attn_implementation": attention}
    with _leaning_on("RequestModel.metadata"):
        request = _internal("schema.request:RequestModel")(
            model_key=model_key, compress=True, env=env
        )
        return str(request.metadata())


def require_known_wrapper(model: Any) -> None:
    with _leaning_on("a wrapper's module and edits"):
        stored_edits(model)
        if not is_wrapped(model):
            raise AttributeError("it shows no module")


def _internal(name: str) -> Any:
    """nnsight has no public call that packs a job unsent. Local runs need none of these."""
    with _leaning_on(name):
        return pkgutil.resolve_name(f"nnsight.{name}")


@contextmanager
def _leaning_on(part: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise LexFrameError(
            f"nnsight {metadata.version('nnsight')} has changed a part that lexframe-remote uses "
            f"({part}: {first_line(error)}). Upgrade lexframe-remote, or install "
            f"nnsight=={RUN_WITH['nnsight']}."
        ) from None


def _trace(model: Any, request: Request, backend: Any) -> Any:
    reply = None
    with model.session(backend=backend):
        driver = Driver(model, request)
        while not driver.is_done:
            with model.trace(**driver.options()) as tracer:
                with tracer.invoke(**driver.inputs()):
                    pass
                if driver.wanted["edits"].functions:
                    with tracer.invoke():
                        driver.before_functions()
                for function in driver.wanted["edits"].functions:
                    with tracer.invoke():
                        function(model)
                with tracer.invoke():
                    driver.advance()
        reply = nnsight.save(driver.reply)
    return reply
