"""What a caller may set of a method, checked against a model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..backends.base import Subject
from ..engine.carriers import UNTOUCHED_TOKENS
from ..engine.types import Carrier
from ..errors import InputError
from ..support.methods import method_named
from ..support.selection import plain, resolve_layers, whole_number
from ..text.resolving import naming_origin, resolve

DEFAULT_ANCHORS, ANCHOR_POWER = 3, 1.5


@dataclass(frozen=True)
class Settings:
    """``notes`` has the fields of each method's ``Info``."""

    carriers: dict[str, Carrier] = field(default_factory=dict)
    anchors: list[int] = field(default_factory=list)
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)


def resolve_settings(
    subject: Subject, methods: list[str], carrier: Any = None, anchors: Any = None
) -> Settings:
    settings = Settings()
    if "quick" in methods:
        settings.anchors.extend(_anchors(anchors, subject.depth))
        settings.notes["quick"] = {"anchors": tuple(settings.anchors)}
    elif anchors is not None:
        raise InputError("Anchors serve the quick method. Choose it, or leave them out.")
    for name in methods:
        if usual := method_named(name).carrier:
            text, ids = _carrier(subject, usual.text if carrier is None else carrier, usual.scale)
            settings.carriers[name] = {"ids": ids, "scale": usual.scale}
            settings.notes[name] = {"carrier": text, "carrier_scale": usual.scale}
    if carrier is not None and not settings.carriers:
        raise InputError("A carrier text serves the methods carrier and broadcast. Choose one.")
    return settings


def _anchors(chosen: Any, depth: int) -> list[int]:
    """A number says how many. They lie closer early on, where the prefix changes most."""
    chosen = DEFAULT_ANCHORS if chosen is None else plain(chosen)
    if isinstance(chosen, str) and chosen.strip().isdecimal():
        chosen = int(chosen)
    if isinstance(chosen, str | slice | Iterable):
        return sorted({0, *resolve_layers(chosen, depth)} - {depth})
    count = min(whole_number(chosen, "The number of anchors"), depth)
    return [max(index, round(depth * (index / count) ** ANCHOR_POWER)) for index in range(count)]


def _carrier(subject: Subject, text: Any, scale: float | None) -> tuple[str, list[int]]:
    with naming_origin(None, "The carrier text"):
        resolved = resolve(text, subject, is_text=True)
        least = 2 if scale is None else UNTOUCHED_TOKENS + 1
        if len(resolved.ids) < least:
            raise InputError(f"it needs {least} tokens, and has {len(resolved.ids)}. Lengthen it.")
    return resolved.prompt.text, resolved.ids
