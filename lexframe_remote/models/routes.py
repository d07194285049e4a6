"""The engine's routes, by the name that an architecture has for its own."""

from __future__ import annotations

from ..engine.checks.opened import check_opened
from ..engine.checks.premises import check_premises
from ..engine.routes.general import General
from ..engine.routes.opened import Opened
from ..engine.types import Architecture, RouteName

ROUTES: dict[RouteName, type[Opened | General]] = {"opened": Opened, "general": General}
# Each holds its route to the model's own pass, and notes in the architecture what that shows.
CHECKS = {"opened": check_opened, "general": check_premises}


def route_of(architecture: Architecture) -> type[Opened | General]:
    return ROUTES[architecture["route"]]
