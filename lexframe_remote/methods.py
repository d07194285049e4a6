"""The table of methods. A new one is a class in ``engine/transport``, and a row here."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from .errors import InputError
from .support.selection import is_integer

Order: TypeAlias = int | float | str | None
Anchors: TypeAlias = int | Sequence[int] | str | None


class CarrierText(NamedTuple):
    """A state is broadcast over the text at a scale, or without one replaces its last token's."""

    text: str
    scale: float | None = None


# Model-written, and chosen by their recall on SmolLM2-135M. Pairs make a model repeat what it has.
CARRIER = CarrierText("lamp lamp\nOslo Oslo\n63 63\nsadness sadness\nsailing sailing\nit")
BROADCAST = CarrierText("oak oak\nthe the\nthing thing\nof of\nRelated words: item, and", 0.1)


@dataclass(frozen=True)
class MethodRow:
    """What a method is called, and what it needs. No row imports torch, so help is quick."""

    title: str
    carried_by: str = "methods:LogitLens"  # its module and class in ``engine/transport``
    responds: bool = False  # whether the later layers run, in the state's own text
    order: int | None = None
    fitted: Literal["calibration", "lens"] | None = None
    carrier: CarrierText | None = None
    takes_anchors: bool = False
    only_attributes: bool = False
    meaning: str = ""  # one line, for the page


METHODS = {
    "logit": MethodRow(
        "logit lens", meaning="The state goes straight to the output: no layer runs."
    ),
    "jacobian": MethodRow(
        "Jacobian lens",
        "methods:FittedLens",
        fitted="lens",
        meaning="One fitted linear map stands for the later layers: their mean Jacobian.",
    ),
    "tuned": MethodRow(
        "tuned lens",
        "methods:FittedLens",
        fitted="lens",
        meaning="One map stands for the later layers, trained to predict the model's output.",
    ),
    "native": MethodRow(
        "native",
        "methods:Orders",
        responds=True,
        meaning="The later layers run in full, over the true prefix: the model's own output.",
    ),
    "quick": MethodRow(
        "quick",
        "quick:Quick",
        responds=True,
        fitted="calibration",
        takes_anchors=True,
        meaning="Near order 1, in less time: between anchors, it sees a little of a later prefix.",
    ),
    "carrier": MethodRow(
        "carrier",
        "carriers:Carrier",
        carrier=CARRIER,
        meaning="What the state is about: it is put in a text that repeats words. Ranks only.",
    ),
    "broadcast": MethodRow(
        "broadcast",
        "carriers:Broadcast",
        carrier=BROADCAST,
        meaning="What the state is about: it is added all over a neutral text. Ranks only.",
    ),
    "direct": MethodRow("direct", only_attributes=True),
}
ORDER_MEANINGS = {
    0: "What the state holds by itself: the later layers run, but attend to no other position.",
    1: "What the state can draw from its prefix: it attends, and earlier positions do not.",
}
LENS_METHODS = tuple(name for name, method in METHODS.items() if method.fitted == "lens")
DEFAULT_METHODS = ("logit", "order0", "order1")
# It shows a fine-tune's topic best, by `make bench-diff`.
DIFF_METHOD = "order0"


def method_named(name: object, attributes: bool = True) -> MethodRow:
    """A row of the table, or one of the orders."""
    if isinstance(name, str) and (found := re.fullmatch(r"order(0|[1-9][0-9]{0,5})", name)):
        order = int(found[1])
        nested = f"The later layers run, with up to {order} nested exchanges between positions."
        meaning = ORDER_MEANINGS.get(order, nested)
        return MethodRow(
            f"order {order}", "methods:Orders", True, order, "calibration", meaning=meaning
        )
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


def resolve_method(
    method: str | None, order: Order, attributes: bool = False, default: str = "order1"
) -> str:
    if method is not None and order is not None:
        raise InputError("Both an order and a method are given. Give one: order 1 is order1.")
    if method is not None:
        method_named(method, attributes)
        return method
    if order in ("inf", math.inf):
        return "native"
    if order is not None and not (is_integer(order) and int(order) >= 0):
        raise InputError(f"Unknown order {order!r}. Give 0, 1, 2, .. or inf.")
    return default if order is None else f"order{order}"


def resolve_methods(methods: str | Iterable[str]) -> list[str]:
    names = [name.strip() for name in methods.split(",")] if isinstance(methods, str) else methods
    names = list(names) if isinstance(names, Iterable) else [names]
    for name in names or [""]:
        method_named(name, attributes=False)
    return list(dict.fromkeys(names))
