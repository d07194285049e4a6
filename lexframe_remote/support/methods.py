"""The table of methods. A new lens or transport is one row here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import InputError
from .selection import is_integer

NATIVE_ORDER, QUICK_ORDER = -1, -2


class Carrier(NamedTuple):
    """A state is broadcast over the text at a scale, or without one replaces its last token's."""

    text: str
    scale: float | None = None


# Model-written, and chosen by their recall on SmolLM2-135M. Pairs make a model repeat what it has.
CARRIER = Carrier("lamp lamp\nOslo Oslo\n63 63\nsadness sadness\nsailing sailing\nit")
BROADCAST = Carrier("oak oak\nthe the\nthing thing\nof of\nRelated words: item, and", 0.1)


@dataclass(frozen=True)
class Method:
    """``order`` is None where no layer is run. ``fitted`` is what must be fitted to the model.

    ``carrier`` is the text into which it moves a state.
    """

    title: str
    order: int | None = None
    fitted: Literal["calibration", "lens"] | None = None
    only_attributes: bool = False
    carrier: Carrier | None = None


METHODS = {
    "logit": Method("logit lens"),
    "jacobian": Method("Jacobian lens", fitted="lens"),
    "tuned": Method("tuned lens", fitted="lens"),
    "native": Method("native", NATIVE_ORDER),
    "quick": Method("quick", QUICK_ORDER, "calibration"),
    "carrier": Method("carrier", carrier=CARRIER),
    "broadcast": Method("broadcast", carrier=BROADCAST),
    "direct": Method("direct", only_attributes=True),
}
LENS_METHODS = tuple(name for name, method in METHODS.items() if method.fitted == "lens")
DEFAULT_METHODS = ("logit", "order0", "order1")


def method_named(name: object, attributes: bool = True) -> Method:
    """A row of the table, or one of the orders."""
    if isinstance(name, str) and (found := re.fullmatch(r"order(0|[1-9][0-9]{0,5})", name)):
        return Method(f"order {found[1]}", int(found[1]), "calibration")
    usable = {key: row for key, row in METHODS.items() if attributes or not row.only_attributes}
    if not isinstance(name, str) or name not in usable:
        raise InputError(
            f"Unknown method {name!r}. Choose from {', '.join(usable)}, order0, order1, .."
        )
    return usable[name]


def needs_calibration(name: str) -> bool:
    return method_named(name).fitted == "calibration"


def require_transport(name: str, use: str) -> str:
    if method_named(name).carrier:
        raise InputError(
            f"The {name} method reads a state in another text, so it has no {use} in this one. "
            "Choose an order or a lens."
        )
    return name


def resolve_method(method: str | None, order: int | str | None, attributes: bool = False) -> str:
    if method is not None and order is not None:
        raise InputError("Both an order and a method are given. Give one: order 1 is order1.")
    if method is not None:
        method_named(method, attributes)
        return method
    if order in ("inf", math.inf):
        return "native"
    if order is not None and not (is_integer(order) and int(order) >= 0):
        raise InputError(f"Unknown order {order!r}. Give 0, 1, 2, .. or inf.")
    return f"order{1 if order is None else order}"


def resolve_methods(methods: str | Iterable[str]) -> list[str]:
    names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
    names = list(names) if isinstance(names, Iterable) else [names]
    for name in names or [""]:
        method_named(name, attributes=False)
    return list(dict.fromkeys(names))
