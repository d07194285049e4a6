"""The engine's routes, by the name that an architecture has for its own."""

from __future__ import annotations

from ..engine.routes.general import General
from ..engine.routes.opened import Opened
from ..engine.types import Architecture, RouteName

ROUTES: dict[RouteName, type[Opened | General]] = {"opened": Opened, "general": General}


def route_of(architecture: Architecture) -> type[Opened | General]:
    return ROUTES[architecture["route"]]
