"""The page's calls as a Python script. Users' text enters it as literals alone."""

from __future__ import annotations

import json
import keyword
import os
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..methods import method_named
from ..support.records import JsonObject
from ..support.selection import one_of
from .arguments import OPERATIONS, TYPICAL_TEXT, ChosenMoves, rebuilt, require_arguments

WIDTH = 100
# What the page calls a result, and how its numbers are printed beyond its tables.
PRINTED = {
    "read": """column = list({name}.positions).index({position})
for k, token in enumerate({name}.tokens[{layer}, column]):  # layer {layer}
    print(repr(token), {name}.probs[{layer}, column, k])""",
    "ledger": "print(np.nansum({name}.sources, axis=0))  # by source, over all layers",
    "attention": "print({name}.weights[0, :, {position}])  # what each head reads from there",
}
# A script uses these itself.
RESERVED = ("frame", "lfr", "np", "rich", "print", "list", "enumerate", "repr", "column", "token")


class Code(str):
    """Python, which stands in the script as it is."""

    def __repr__(self) -> str:
        return str(self)


def script_of(opening: Mapping[str, Any] | None, sent: JsonObject) -> str:
    """``sent`` has the page's calls, each with whether it ``holds_cell``, and its chosen cell.

    ``opening`` has the frame's arguments. It is None where the user has the frame already.
    """
    try:
        calls = [(call["name"], call["operation"], {**call["arguments"]}) for call in sent["calls"]]
        hold_cell = [call.get("holds_cell", True) for call in sent["calls"]]
        layer, position = int(sent["layer"]), int(sent["position"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            'A script is of "calls", each with a name, an operation and arguments, and of a '
            '"layer" and a "position". Give those.'
        ) from None
    script = Script()
    if opening is None:
        script.lines.append("# `frame` is the one that serves the page.")
    else:
        script.assign("frame", "lfr.LexFrame", {key: _plain(each) for key, each in opening.items()})
    for (name, operation, arguments), holds_cell in zip(calls, hold_cell, strict=True):
        name = script.call(name, one_of(operation, OPERATIONS, "operation"), arguments)
        script.lines.append(f"rich.print({name})")
        # A carrier's probabilities are not shown.
        is_carried = operation == "read" and method_named(arguments.get("method", "logit")).carrier
        if operation in PRINTED and holds_cell and not is_carried:
            printed = PRINTED[operation].format(name=name, layer=layer, position=position)
            script.lines.append(printed)
    body = "\n".join(script.lines)
    imports = ["import numpy as np"] if "ledger" in (each[1] for each in calls) else []
    return "\n".join([*imports, "import rich", "", "import lexframe_remote as lfr", "", body, ""])


class Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, Code] = {}  # by the value, so that each is written once
        self._counts: Counter[str] = Counter()  # of each name, to number the next
        self._taken = set(RESERVED)

    def call(self, name: object, operation: str, sent: JsonObject) -> Code:
        is_a_name = isinstance(name, str) and name.isascii() and name.isidentifier()
        if not is_a_name or keyword.iskeyword(name := str(name)) or name.startswith("__"):
            raise InputError(
                f"{name!r} cannot name a result. Use letters, digits and _, and no word of Python."
            )
        require_arguments(operation, OPERATIONS[operation], sent)
        key = json.dumps([operation, sent], sort_keys=True)
        if key not in self._names:
            self.lines += [] if self.lines[-1] == "" else [""]
            arguments = {option: rebuilt(value, self._make) for option, value in sent.items()}
            for option in ("prompt", "edits"):
                if arguments.get(option):
                    arguments[option] = self._variable(option, arguments[option])
            self._names[key] = self.assign(self._unused(str(name)), f"frame.{operation}", arguments)
        return self._names[key]

    def assign(self, name: str, function: str, arguments: JsonObject) -> Code:
        self._write(f"{name} = {function}(", _listed(arguments), ")")
        return Code(name)

    def _make(self, kind: str, fields: JsonObject, sent: JsonObject) -> Code:
        if kind == "Steer":
            return Code(f"{self.call('steering', 'steer', sent)}.edit")
        if kind == "Moves":
            return self._moves(ChosenMoves(**sent))
        if kind == "TypicalText":
            call = Code(f"frame.sequences({', '.join(_listed(TYPICAL_TEXT))})")
            return self._variable("typical_text", call)
        if kind == "Continued":
            prompt = self._variable("prompt", fields["prompt"])
            written = self._variable("written", fields["ids"])
            return Code(f"frame.tokenize({prompt}).ids.tolist() + {written}")
        return Code(f"lfr.{kind}({', '.join(_listed(fields))})")

    def _moves(self, chosen: ChosenMoves) -> Code:
        edits = f"{self.call('steering', 'steer', chosen.steering)}.edits"
        if chosen.start or chosen.stop is not None:
            edits += f"[{chosen.start or ''}:{'' if chosen.stop is None else chosen.stop}]"
        if chosen.strength == 1 and not chosen.onward:
            return Code(f"*{edits}")
        position = 'f"{e.position}:"' if chosen.onward else "e.position"
        scaled = f"lfr.Add(e.layer, {chosen.strength!r} * e.vector, position={position})"
        return Code(f"*({scaled} for e in {edits})")

    def _variable(self, name: str, value: object) -> Code:
        key = repr(value)
        if key not in self._names:
            self._names[key] = name = Code(self._unused(name))
            if isinstance(value, list):
                self._write(f"{name} = [", list(map(repr, value)), "]")
            else:
                self.lines.append(f"{name} = {value!r}")
        return self._names[key]

    def _unused(self, name: str) -> str:
        while True:
            self._counts[name] += 1
            numbered = name if self._counts[name] == 1 else f"{name}_{self._counts[name]}"
            if numbered not in self._taken:
                self._taken.add(numbered)
                return numbered

    def _write(self, start: str, items: list[str], end: str) -> None:
        line = f"{start}{', '.join(items)}{end}"
        if len(line) <= WIDTH:
            self.lines.append(line)
        elif all(map(str.isdecimal, items)):
            numbers = textwrap.fill(", ".join(items), WIDTH - 4)
            self.lines += [start, textwrap.indent(numbers, "    "), end]
        else:
            self.lines += [start, *(f"    {item}," for item in items), end]


def _listed(arguments: JsonObject) -> list[str]:
    return [f"{name}={value!r}" for name, value in arguments.items()]


def _plain(value: Any) -> Any:
    """A path is made absolute, since the script may be run from another folder."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.path.abspath(value) if os.path.exists(value) else os.fspath(value)
    return Code(f"lfr.{value!r}") if type(value).__name__ == "Structure" else value
