"""Bring the edits of a result of format version 4 or earlier up to date.

Those files hold each edit's text alone. It is read here, once, for what newer files store.
"""

from __future__ import annotations

import re

from ..edits.description import OWN, Description
from ..edits.writes import LIKE_A_HOOK, UNLIKE_A_HOOK
from ..support.components import head_name, neuron_name

BY_PROMPT = (
    r"(, source=).*(?=, part=)",
    r"(, sources=).*(?=, position=)",
    r"(, position=).*?(?=, (source_position|head|seed)=)",
    r"(, source_position=).*(?=, head=)",
    r"^(Noise\(.*, seed=)\d+",
    r"^(Keep\(heads=).*(?=\))",
    r"^((?:Add|Remove|Swap)\(.*>, position=).*(?=\)$)",
    r"( of what it read at ).*",
)


def upgraded(text: str) -> Description:
    if isinstance(text, Description):
        return text
    general = text
    for pattern in () if text.startswith("function ") else BY_PROMPT:
        general = re.sub(pattern, rf"\1{OWN}", general, count=1, flags=re.S)
    notes = _notes(text)
    return Description(text, f"{text}: {', '.join(notes)}" if notes else text, general)


def _notes(text: str) -> list[str]:
    notes = []
    if found := re.match(r"[A-Z][a-z]+\(layer=([1-9]\d*),", text):
        layer = int(found[1])
        if head := re.search(r"head=(\d+)(, propagate=\w+\)|\)$)", text):
            notes.append(f"head {head_name(layer, int(head[1]))}")
        elif neuron := re.search(r", of the neurons (\d+)$", text):
            notes.append(f"neuron {neuron_name(layer, int(neuron[1]))}")
        else:
            notes.append(f"block {layer - 1}")
    if found := re.match(r"Ablate\(.*part='attention'.*propagate=(True|False)\)", text):
        notes.append(LIKE_A_HOOK if found[1] == "True" else UNLIKE_A_HOOK)
    return notes
