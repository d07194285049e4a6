"""What a caller may set of a method, checked against a model."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypedDict

from ..backends.base import Backend
from ..engine import transport
from ..engine.protocols import MethodSettings
from ..engine.transport.carriers import UNTOUCHED_TOKENS
from ..errors import InputError
from ..methods import Anchors, method_named
from ..resolving.prompts import naming_origin, resolve
from ..support.selection import plain, resolve_layers, whole_number
from ..text.prompts import PromptLike

DEFAULT_ANCHORS, ANCHOR_POWER = 3, 1.5


class MethodNotes(TypedDict, total=False):
    """The fields of a result's ``Info`` that say what served its method."""

    anchors: tuple[int, ...]
    carrier: str
    carrier_scale: float | None
    lens_fingerprint: str
    calibration_rank: int
    calibration_fingerprint: str


@dataclass(frozen=True)
class Settings:
    """A call's methods, by name: as the engine takes them, and as a result names them."""

    methods: dict[str, MethodSettings] = field(default_factory=dict)
    notes: dict[str, MethodNotes] = field(default_factory=dict)


def resolve_settings(
    backend: Backend, names: list[str], carrier: PromptLike | None = None, anchors: Anchors = None
) -> Settings:
    rows = {name: method_named(name) for name in names}
    if anchors is not None and not any(row.takes_anchors for row in rows.values()):
        raise InputError("Anchors serve the quick method. Choose it, or leave them out.")
    if carrier is not None and not any(row.carrier for row in rows.values()):
        raise InputError("A carrier text serves the methods carrier and broadcast. Choose one.")
    settings = Settings()
    for name, row in rows.items():
        carried_by = pkgutil.resolve_name(f"{transport.__name__}.{row.carried_by}")
        method = settings.methods[name] = MethodSettings(carried_by=carried_by)
        notes = settings.notes[name] = MethodNotes()
        if row.order is not None:
            method["order"] = min(row.order, backend.depth)  # past the depth, all are equal
        if row.takes_anchors:
            method["anchors"] = anchor_layers(anchors, backend.depth)
            notes["anchors"] = tuple(method["anchors"])
        if row.carrier:
            text, scale = row.carrier.text if carrier is None else carrier, row.carrier.scale
            notes["carrier"], method["carrier_ids"] = _carrier(backend, text, scale)
            notes["carrier_scale"] = scale
            if scale is not None:
                method["carrier_scale"] = scale
    return settings


def anchor_layers(chosen: Anchors, depth: int) -> list[int]:
    """A number says how many. They lie closer early on, where the prefix changes most."""
    chosen = DEFAULT_ANCHORS if chosen is None else plain(chosen)
    if isinstance(chosen, str) and chosen.strip().isdecimal():
        chosen = int(chosen)
    if isinstance(chosen, str | slice | Iterable):
        return sorted({0, *resolve_layers(chosen, depth)} - {depth})
    count = min(whole_number(chosen, "The number of anchors"), depth)
    return [max(index, round(depth * (index / count) ** ANCHOR_POWER)) for index in range(count)]


def _carrier(backend: Backend, text: PromptLike, scale: float | None) -> tuple[str, list[int]]:
    with naming_origin(None, "The carrier text"):
        resolved = resolve(text, backend, is_text=True)
        least = 2 if scale is None else UNTOUCHED_TOKENS + 1
        if len(resolved.ids) < least:
            raise InputError(f"it needs {least} tokens, and has {len(resolved.ids)}. Lengthen it.")
    return resolved.prompt.text, resolved.ids
