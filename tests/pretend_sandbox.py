"""Run the engine here as it runs in NDIF's sandbox, and count what would cross the socket."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from nnsight.intervention.envoy import Envoy
from nnsight.intervention.interleaver import Event, Mediator

from lexframe_remote.engine.network import Network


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


@contextmanager
def sandboxed():
    traffic, usual_call, usual_event = Traffic(), Envoy.__call__, Mediator.event

    def call(envoy, *arguments, **named):
        result = usual_call(envoy, *arguments, **named)
        traffic.bytes += size_of([arguments, named, result])
        traffic.calls += 1
        return result

    def event(kind, place, *given):
        value = usual_event(kind, place, *given)
        # What is read is also written back.
        traffic.bytes += 2 * size_of(value) if kind is Event.VALUE else size_of(given)
        traffic.places.append(place)
        return value

    with (
        mock.patch.object(Network, "is_sandboxed", lambda _: True),
        mock.patch.object(Envoy, "__call__", call),
        mock.patch.object(Mediator, "event", event),
    ):
        yield traffic
