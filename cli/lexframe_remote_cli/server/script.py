"""The page's calls as a Python script. Users' text enters it as literals alone."""

from __future__ import annotations

import json
import os
import textwrap
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lexframe_remote.errors import InputError
from lexframe_remote.methods import method_named
from lexframe_remote.support.records import JsonObject
from lexframe_remote.support.selection import one_of

from .arguments import OPERATIONS, rebuilt, require_arguments

WIDTH = 100
# What the page calls a result, and how its numbers are printed beyond its tables.
PRINTED = {
    "read": """for k, token in enumerate({name}.tokens[{layer}, {column}]):  # layer {layer}
    print(repr(token), {name}.probs[{layer}, {column}, k])""",
    "ledger": "print(np.nansum({name}.sources, axis=0))  # by source, over all layers",
    "attention": "print({name}[{name}.shown[0]][{position}])  # what position {position} reads",
}


class Code(str):
    """Python, which stands in the script as it is."""

    def __repr__(self) -> str:
        return str(self)


def script_of(opening: Mapping[str, Any], sent: JsonObject) -> str:
    """``opening`` has the frame's arguments, and ``sent`` the page's calls and its chosen cell."""
    try:
        calls = [(call["name"], call["operation"], {**call["arguments"]}) for call in sent["calls"]]
        layer, position = int(sent["layer"]), int(sent["position"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            'A script is of "calls", each with a name, an operation and arguments, and of a '
            '"layer" and a "position". Give those.'
        ) from None
    script = Script()
    script.assign("frame", "lfr.LexFrame", {name: _plain(each) for name, each in opening.items()})
    for name, operation, arguments in calls:
        name = script.call(name, one_of(operation, OPERATIONS, "operation"), arguments)
        script.lines.append(f"rich.print({name})")
        # A second prompt has other positions, and a carrier's probabilities are not shown.
        is_carried = operation == "read" and method_named(arguments.get("method", "logit")).carrier
        if operation in PRINTED and name != "second" and not is_carried:
            column = f"list({name}.positions).index({position})"
            cell = {"layer": layer, "position": position, "column": "column"}
            script.lines += [f"column = {column}"] if operation == "read" else []
            script.lines.append(PRINTED[operation].format(name=name, **cell))
    body = "\n".join(script.lines)
    imports = ["import numpy as np"] if "ledger" in (each[1] for each in calls) else []
    return "\n".join([*imports, "import rich", "", "import lexframe_remote as lfr", "", body, ""])


class Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, Code] = {}  # by the value, so that each is written once
        self._counts: Counter[str] = Counter()  # of each name, to number the next
        self._taken: set[str] = set()

    def call(self, name: object, operation: str, sent: JsonObject) -> Code:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise InputError(f"{name!r} cannot name a result. Use letters, digits and _.")
        require_arguments(operation, OPERATIONS[operation], sent)
        key = json.dumps([operation, sent], sort_keys=True)
        if key not in self._names:
            self.lines += [] if self.lines[-1] == "" else [""]
            arguments = {option: rebuilt(value, self._make) for option, value in sent.items()}
            for option in ("prompt", "edits"):
                if arguments.get(option):
                    arguments[option] = self._variable(option, arguments[option])
            self._names[key] = self.assign(self._unused(name), f"frame.{operation}", arguments)
        return self._names[key]

    def assign(self, name: str, function: str, arguments: JsonObject) -> Code:
        self._write(f"{name} = {function}(", _listed(arguments), ")")
        return Code(name)

    def _make(self, kind: str, fields: JsonObject, sent: JsonObject) -> Code:
        if kind == "Steer":
            return Code(f"{self.call('steering', 'steer', sent)}.edit")
        if kind == "Continued":
            prompt = self._variable("prompt", fields["prompt"])
            written = self._variable("written", fields["ids"])
            return Code(f"frame.tokenize({prompt}).ids.tolist() + {written}")
        return Code(f"lfr.{kind}({', '.join(_listed(fields))})")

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
