"""What a caller may set of a method, checked against a model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..backends.base import Subject
from ..engine.carriers import UNTOUCHED_TOKENS
from ..engine.types import Carrier
from ..errors import InputError
from ..support.methods import method_named
from ..text.resolving import naming_origin, resolve


@dataclass(frozen=True)
class Settings:
    """``notes`` has the fields of each method's ``Info``."""

    carriers: dict[str, list[Carrier]] = field(default_factory=dict)
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)


def resolve_settings(subject: Subject, methods: list[str], carrier: Any = None) -> Settings:
    settings = Settings()
    for name in methods:
        if usual := method_named(name).carriers:
            if carrier is not None and len(usual) > 1:
                raise InputError(
                    f"The {name} method has several texts of its own. Give your text to the "
                    "carrier or the broadcast method."
                )
            found = [
                _carrier(subject, each.text if carrier is None else carrier, each.scale)
                for each in usual
            ]
            settings.carriers[name] = [each for _, each in found]
            settings.notes[name] = {
                "carriers": tuple((text, each["scale"]) for text, each in found)
            }
    if carrier is not None and not settings.carriers:
        raise InputError("A carrier text serves the methods carrier and broadcast. Choose one.")
    return settings


def _carrier(subject: Subject, text: Any, scale: float | None) -> tuple[str, Carrier]:
    with naming_origin(None, "The carrier text"):
        resolved = resolve(text, subject, is_text=True)
        least = 2 if scale is None else UNTOUCHED_TOKENS + 1
        if len(resolved.ids) < least:
            raise InputError(f"it needs {least} tokens, and has {len(resolved.ids)}. Lengthen it.")
    return resolved.prompt.text, {"ids": resolved.ids, "scale": scale}
