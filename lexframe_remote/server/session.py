"""Calls on the one frame, with readers and steering results kept from one to the next."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..context import Context, Notice, current, warn
from ..edits.states import Add
from ..errors import InputError
from ..frame import LexFrame
from ..methods import DEFAULT_METHODS, METHODS, method_named
from ..operations.reader import KEPT_SHARE, Reader
from ..results.readings import Reading
from ..results.steering import Steering
from ..support.records import JsonObject
from ..support.storage import digest
from .arguments import (
    CLASSES,
    OPERATIONS,
    TYPICAL_TEXT,
    ChosenMoves,
    Spliced,
    rebuilt,
    require_arguments,
)
from .spelling import Speller, followed_by

# The page offers these first, and then every other method that reads.
FIRST_METHODS = (*DEFAULT_METHODS, "order2", "native", "quick", "order3")
MOST_READERS, MOST_STEERINGS = 8, 32


class Session:
    """``version`` is new whenever the frame was changed between two questions, as by a notebook."""

    def __init__(self, frame: LexFrame) -> None:
        self.frame, self._backend = frame, frame._backend
        self.speller = Speller(self._backend)
        self.version = ""
        self._as_left: list[object] = []
        self._readers: dict[str, Reader] = {}  # the one last used is last
        self._steerings = lru_cache(MOST_STEERINGS)(self._steer)

    def load(self) -> None:
        current().report("Loading the model", None)
        _ = self.frame.model, self.speller.stop_ids

    @contextmanager
    def turn(self) -> Iterator[None]:
        """One question's hold on the frame."""
        with self._backend.turn():
            changes, fitted = self._backend.changes(), self._fitted()
            if self._as_left[:2] != [changes, list(map(id, fitted))]:
                self.version = secrets.token_hex(8)
                self._steerings.cache_clear()
            try:
                yield
            finally:
                fitted = self._fitted()  # held, so that their ids stay theirs
                self._as_left = [changes, list(map(id, fitted)), fitted]

    def about(self) -> JsonObject:
        """What the page needs to know first. ``identity`` is a digest of the weights and dtype."""
        others = (name for name, row in METHODS.items() if not row.only_attributes)
        rows = {name: method_named(name) for name in (*FIRST_METHODS, *others)}
        return {
            "model": self._backend.info("").model,
            "identity": digest([self.frame.fingerprint, getattr(self._backend, "dtype", None)]),
            "remote": self._backend.is_remote,
            "depth": self.frame.depth,
            "chat": bool(self.frame.tokenizer.chat_template),
            "methods": [
                {"name": name, "title": row.title, "meaning": row.meaning, "fitted": row.fitted}
                for name, row in rows.items()
            ],
        }

    def spell(self, operation: str, sent: JsonObject) -> JsonObject:
        """It needs no turn, so no edit that has to be found can stand in its arguments."""
        require_arguments(operation, OPERATIONS[operation], sent)
        arguments = {name: rebuilt(value, self._make_text) for name, value in sent.items()}
        return dict(getattr(self.speller, operation)(**arguments))

    def call(self, operation: str, sent: JsonObject) -> Any:
        require_arguments(operation, OPERATIONS[operation], sent)
        if operation == "steer":
            return self._steering(sent)
        arguments = self._objects(sent)
        if operation == "calibration":
            return {"rank": self.frame.calibration.rank}
        if operation == "read":
            return self._read(arguments)
        return getattr(self.frame, operation)(**arguments)

    def _fitted(self) -> list[object]:
        return [self.frame._supplier.calibration, *self.frame._supplier.lenses.values()]

    def _objects(self, sent: JsonObject) -> JsonObject:
        return {name: rebuilt(value, self._make) for name, value in sent.items()}

    def _make(self, kind: str, fields: JsonObject, sent: JsonObject) -> object:
        if kind == "Steer":
            if not (steering := self._steering(sent)).met:
                warn(steering.verdict)
            return steering.edit
        if kind == "Moves":
            chosen = ChosenMoves(**sent)
            edits = self._steerings(json.dumps(chosen.steering))[0].edits
            return Spliced(_scaled(edit, chosen) for edit in edits[chosen.start : chosen.stop])
        if kind == "Continued":
            return self._make_text(kind, fields, sent)
        if kind == "TypicalText":
            return self.frame.sequences(**TYPICAL_TEXT)
        return CLASSES[kind](**fields)

    def _make_text(self, kind: str, fields: JsonObject, _: JsonObject) -> list[int]:
        if kind != "Continued":
            raise InputError(f"A {kind} is no text. Give a string, token ids or chat messages.")
        return followed_by(self.frame.tokenize(fields["prompt"]).ids.tolist(), fields["ids"])

    def _steering(self, sent: JsonObject) -> Steering:
        """One that is kept gives its warnings again."""
        steering, notices = self._steerings(json.dumps(sent))
        for notice in notices:
            current().tell(notice)
        return steering

    def _steer(self, sent: str) -> tuple[Steering, list[Notice]]:
        outer = current()
        with Context(on_notice=lambda _: None, on_progress=lambda p: outer.report(*p)) as context:
            arguments = self._objects(json.loads(sent))
            return self.frame.steer(arguments.pop("prompt"), **arguments), context.notices

    def _read(self, arguments: JsonObject) -> Reading:
        """A reader keeps one text, so each method has its own, with edits and without."""
        key = repr([arguments.get("method"), arguments.get("order"), bool(arguments.get("edits"))])
        reader = self._readers.pop(key) if key in self._readers else self.frame.reader()
        self._readers[key] = reader
        try:
            return reader(**arguments)
        finally:
            while len(self._readers) > MOST_READERS or self._keeps_too_much():
                del self._readers[next(iter(self._readers))]

    def _keeps_too_much(self) -> bool:
        kept = sum(reader.kept_bytes for reader in self._readers.values())
        return kept > KEPT_SHARE * self._backend.memory_budget


def _scaled(edit: Add, chosen: ChosenMoves) -> Add:
    position = f"{edit.position}:" if chosen.onward else edit.position
    label = edit.label if chosen.strength == 1 else f"{chosen.strength:g} times what {edit.label}"
    return replace(edit, vector=chosen.strength * edit.vector, position=position, label=label)
