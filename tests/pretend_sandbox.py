"""Run the engine here as it runs in NDIF's sandbox, and count what would cross the socket."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from nnsight.intervention.envoy import Envoy
from nnsight.intervention.interleaver import Event, Mediator

from lexframe_remote.backends import faults, hosted, trace
from lexframe_remote.engine.network import Network

# How a server treats gradients. NDIF 0.1.2 cuts them at the socket. Newer ones refuse
# torch.autograd.grad, and either refuse backward too or carry it across the socket.
SERVERS = ("cuts", "refuses", "carries")
QUOTA_SPENT = (
    "Runtime limit reached: your account gets 10 min of model runtime every 60 min. "
    "Try again in 7 min."
)


@dataclass
class Traffic:
    bytes: int = 0
    calls: int = 0
    places: list = field(default_factory=list)


def make_opaque(model):
    """The engine takes no weight from an unknown class, so it calls these as in the sandbox."""
    for module in model.modules():
        known = type(module)
        if known is torch.nn.Linear or known.__name__.endswith("RMSNorm"):
            module.__class__ = type(known.__name__, (known,), {"__module__": __name__})
    return model


def size_of(value):
    """A tensor travels with its whole storage."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return value.untyped_storage().nbytes() if isinstance(value, torch.Tensor) else 0


def detached(value):
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    return value.detach() if isinstance(value, torch.Tensor) else value


def refuse(*_, **__):
    raise NotImplementedError("This use of torch.autograd is not supported in the sandbox.")


@contextmanager
def sandboxed(gradients="cuts"):
    traffic, usual_call, usual_event = Traffic(), Envoy.__call__, Mediator.event
    usual_backward = torch.autograd.backward
    across = (lambda value: value) if gradients == "carries" else detached

    def call(envoy, *arguments, **named):
        result = usual_call(envoy, *across(arguments), **across(named))
        traffic.bytes += size_of([arguments, named, result])
        traffic.calls += 1
        return across(result)

    def event(kind, place, *given):
        value = usual_event(kind, place, *across(given))
        # What is read is also written back.
        traffic.bytes += 2 * size_of(value) if kind is Event.VALUE else size_of(given)
        traffic.places.append(place)
        return across(value)

    def plain_backward(tensors, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        if gradients == "refuses" or create_graph or inputs or not torch.is_tensor(tensors):
            refuse()
        usual_backward(tensors, gradient, retain_graph)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Network, "is_sandboxed", lambda _: True))
        stack.enter_context(mock.patch.object(Envoy, "__call__", call))
        stack.enter_context(mock.patch.object(Mediator, "event", event))
        if gradients != "cuts":
            stack.enter_context(mock.patch.object(torch.autograd, "grad", refuse))
            stack.enter_context(mock.patch.object(torch.autograd, "backward", plain_backward))
        yield traffic


@contextmanager
def pretend_server(model, gradients="cuts", over_quota=()):
    """Remote frames run on this nnsight model. The requests numbered ``over_quota`` are refused."""
    requests = []

    def execute(backend, request, title=""):
        requests.append(request)
        if len(requests) in over_quota:
            raise faults.failure(backend.server, QUOTA_SPENT, backend.name, [])
        try:
            with sandboxed(gradients):
                return trace.run_here(model, request)
        except (RuntimeError, NotImplementedError) as error:
            text = f"{type(error).__name__}: {error}"
            raise faults.failure(backend.server, text, backend.name, []) from error

    with (
        mock.patch.object(hosted.RemoteBackend, "execute", execute),
        mock.patch.object(hosted.RemoteBackend, "time_limit", lambda _: 60),
    ):
        yield requests
