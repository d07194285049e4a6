"""Run the engine here as it runs in NDIF's sandbox, and count what would cross the socket."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
from nnsight.intervention.envoy import Envoy
from nnsight.intervention.interleaver import Event, Mediator

from lexframe_remote.backends import faults, hosted, trace
from lexframe_remote.engine.driver import Driver
from lexframe_remote.engine.network import Network
from lexframe_remote.engine.nnsight_internals import module_of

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
    # The most bytes of graphs that the model's process, and the sandbox's, have kept in a trace.
    kept_by_model: int = 0
    kept_by_sandbox: int = 0


class Graphs:
    """A server that carries gradients keeps, until the trace ends, all that may still need one.

    The model's end has each call's inputs, outputs and what its backward needs. The sandbox has
    what it sent, and what it got back twice: as a leaf, and as the copy that it may write in.
    """

    def __init__(self, traffic):
        self.traffic, self.model, self.sandbox = traffic, 0, 0

    def end_trace(self):
        self.model = self.sandbox = 0

    def call(self, module, arguments, named, weights):
        if not (sent := with_graphs([arguments, named])):
            return module(*arguments, **named)
        weights = {each.untyped_storage().data_ptr() for each in weights}
        saved = {}

        def save(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
            result = module(*arguments, **named)
        for tensor in (*sent, *with_graphs(result)):
            save(tensor)
        self.model += size_of([each for place, each in saved.items() if place not in weights])
        self.sandbox += size_of(sent) + 2 * size_of(with_graphs(result))
        self.traffic.kept_by_model = max(self.traffic.kept_by_model, self.model)
        self.traffic.kept_by_sandbox = max(self.traffic.kept_by_sandbox, self.sandbox)
        return result


def with_graphs(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in with_graphs(item)]
    return [value] if isinstance(value, torch.Tensor) and value.requires_grad else []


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
    usual_backward, usual_inputs, graphs = torch.autograd.backward, Driver.inputs, Graphs(traffic)
    across = (lambda value: value) if gradients == "carries" else detached

    def call(envoy, *arguments, **named):
        module, weights = partial(usual_call, envoy), module_of(envoy).parameters()
        result = graphs.call(module, across(arguments), across(named), weights)
        traffic.bytes += size_of([arguments, named, result])
        traffic.calls += 1
        return across(result)

    def inputs(driver):
        graphs.end_trace()
        return usual_inputs(driver)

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
        stack.enter_context(mock.patch.object(Driver, "inputs", inputs))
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
