"""Refuse edits whose order would matter, in time that grows only with their number."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ..context import current
from ..engine.passes.steps import EditStep
from ..errors import InputError

# The engine compares each with all before it.
MOST_SOURCE_ABLATIONS = 1000


def refuse_conflicts(steps: list[EditStep]) -> None:
    """A patch sets a value, so another that sets the same place would make order matter."""
    by_part: dict[tuple[int, str], list[EditStep]] = {}
    for step in steps:
        place = step["place"]
        part: str = "attention" if place["part"] in ("scores", "heads") else place["part"]
        if step["kind"] in ("set", "unread", "mask"):
            by_part.setdefault((place["layer"], part), []).append(step)
    for (layer, part), alike in by_part.items():
        kinds = [step["kind"] for step in alike]
        if kinds.count("unread") > MOST_SOURCE_ABLATIONS:
            raise InputError(
                f"Layer {layer} has {kinds.count('unread'):,} ablations of sources, and the limit "
                f"is {MOST_SOURCE_ABLATIONS:,}. Give one edit several sources or heads."
            )
        mixed = InputError(
            "An ablation of sources and another kind of edit both change the attention of "
            f"layer {layer} at one position. Keep one of them."
        )
        if "unread" in kinds and "mask" in kinds:
            raise mixed
        for one, other in _meeting(alike):
            if _mixes_with_unread(one, other):
                raise mixed
            if _overwrites(one, other):
                raise InputError(
                    f"A Patch or mean and another edit both set the {part} of layer {layer} at one "
                    "position. Keep one of them."
                )


def _meeting(steps: list[EditStep]) -> Iterator[tuple[EditStep, EditStep]]:
    """Pairs that act at one position, both ways round."""
    if len(steps) < 2:
        return
    onward = [(start, step) for step in steps if (start := step["onward"]) is not None]
    by_position: dict[int, list[EditStep]] = {start: [] for start, _ in onward}
    for step in steps:
        for position in step["positions"]:
            by_position.setdefault(position, []).append(step)
    for position, here in by_position.items():
        current().check()
        covering = (step for start, step in onward if start <= position)
        yield from itertools.permutations(_merged([*here, *covering]), 2)


def _merged(steps: Iterable[EditStep]) -> list[EditStep]:
    """One step for all that do the same thing, if only to different heads or neurons."""
    found: dict[str, EditStep] = {}
    for step in steps:
        action = [step["kind"], step["place"], step.get("propagate")]
        if step["kind"] == "set" and (source := step["source"]):
            action += [source["key"] or source, step["positions"], step["onward"]]
        known = found.setdefault(repr(action), step.copy())
        if known["kind"] == "set" and step["kind"] == "set" and "units" in step:
            known["units"] = (known["units"].any(0) | step["units"].any(0))[None]
    return list(found.values())


def _mixes_with_unread(one: EditStep, other: EditStep) -> bool:
    if one["kind"] != "unread":
        return False
    return other["kind"] != "unread" or other["propagate"] != one["propagate"]


def _overwrites(one: EditStep, other: EditStep) -> bool:
    if one["kind"] != "set" or other["kind"] != "set" or one["source"] is None:
        return False
    if "units" in one or "units" in other:
        is_alike = one["place"] == other["place"] and other["source"] not in (None, one["source"])
        return is_alike and bool((one["units"].any(0) & other["units"].any(0)).any())
    if one == other:
        return False
    head, other_head = one["place"]["head"], other["place"]["head"]
    hides_head = head is None and other_head is not None
    return hides_head or (other["source"] is not None and head == other_head)
