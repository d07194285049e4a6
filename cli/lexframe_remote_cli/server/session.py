"""Calls on the one frame, with readers and steering results kept from one to the next."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import lexframe_remote as lfr
from lexframe_remote.context import current
from lexframe_remote.errors import InputError
from lexframe_remote.methods import DEFAULT_METHODS, METHODS, method_named
from lexframe_remote.operations.reader import KEPT_SHARE
from lexframe_remote.resolving.prompts import resolve
from lexframe_remote.support.records import JsonObject
from lexframe_remote.text.prompts import PromptLike
from lexframe_remote.views.text import visible

from .arguments import OPERATIONS, rebuilt, require_arguments

# The page offers these first, and then every other method that reads.
FIRST_METHODS = (*DEFAULT_METHODS, "order2", "native", "quick", "order3")
MOST_READERS, MOST_STEERINGS = 8, 32


class Session:
    """All but ``about`` runs in the worker's thread."""

    def __init__(self, frame: lfr.LexFrame) -> None:
        self.frame, self._backend = frame, frame._backend
        self._readers: dict[str, lfr.Reader] = {}  # the one last used is last
        self._steering = lru_cache(MOST_STEERINGS)(self._steer)

    def about(self) -> JsonObject:
        """What the page needs to know first. It needs no weights."""
        others = (name for name, row in METHODS.items() if not row.only_attributes)
        rows = {name: method_named(name) for name in (*FIRST_METHODS, *others)}
        return {
            "model": self._backend.info("").model,
            "remote": self._backend.is_remote,
            "depth": self.frame.depth,
            "chat": bool(self.frame.tokenizer.chat_template),
            "methods": [
                {"name": name, "title": row.title, "meaning": row.meaning, "fitted": row.fitted}
                for name, row in rows.items()
            ],
        }

    def load(self) -> None:
        current().report("Loading the model", None)
        _ = self.frame.model

    def call(self, operation: str, sent: JsonObject) -> Any:
        require_arguments(operation, OPERATIONS[operation], sent)
        if operation == "steer":
            return self._steering(json.dumps(sent))
        arguments = self._objects(sent)
        if operation == "tokenize":
            return self._tokens(arguments["prompt"])
        if operation == "token":
            return self._token(arguments["prompt"], arguments["text"])
        if operation == "calibration":
            return {"rank": self.frame.calibration.rank}
        if operation == "read":
            return self._read(arguments)
        return getattr(self.frame, operation)(**arguments)

    def _objects(self, sent: JsonObject) -> JsonObject:
        return {name: rebuilt(value, self._make) for name, value in sent.items()}

    def _make(self, kind: str, fields: JsonObject, sent: JsonObject) -> object:
        if kind == "Steer":
            return self._steering(json.dumps(sent)).edit
        if kind == "Continued":
            if not isinstance(fields["ids"], list):
                raise InputError("A prompt is continued by a list of token ids. Give one.")
            return self.frame.tokenize(fields["prompt"]).ids.tolist() + fields["ids"]
        return getattr(lfr, kind)(**fields)

    def _steer(self, sent: str) -> lfr.Steering:
        arguments = self._objects(json.loads(sent))
        return self.frame.steer(arguments.pop("prompt"), **arguments)

    def _tokens(self, prompt: PromptLike) -> JsonObject:
        found = self.frame.tokenize(prompt)
        shown = {"shown": list(map(visible, found.tokens))}
        return found.to_json() | shown | {"ended": int(found.ids[-1]) in self._backend.stop_ids()}

    def _token(self, prompt: PromptLike, text: str) -> JsonObject:
        found = resolve(prompt, self._backend).spell(lfr.Answer(text))
        shown = visible(self._backend.vocabulary.text(found.ids[0]))
        return {"id": found.ids[0], "shown": shown, "firstOf": found.first_of}

    def _read(self, arguments: JsonObject) -> lfr.Reading:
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
