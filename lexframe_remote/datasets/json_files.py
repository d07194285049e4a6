"""Prompts from JSON and JSON Lines."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..errors import InputError
from ..support.records import JsonObject
from ..text.prompts import Prompt
from .fields import Row, cells_named, matching_fields, named_field, names_in

DEEPEST_NESTING = 64
LIST_NAMES = ("prompts", "data")
KEY_COLUMN = "key"
SPACE = re.compile(r"\s*")


def starts_as_json(text: str) -> bool:
    start = "".join(text[:4096].split())
    return start.startswith(('{"', '["', '[{"', "[[{", *(f"[[{digit}" for digit in range(10))))


def is_keyed(text: str) -> bool:
    """Whether the file's records have no subject but their keys."""
    first = None
    with suppress(InputError):  # the real reading says what is wrong, with the file's name
        first = next(read_json(text, "", KEY_COLUMN, by_line=False), None)
    return isinstance(first, Prompt) and not cells_named(first.columns, "subject")


def read_json(text: str, name: str, column: str | None, by_line: bool) -> Iterator[Row]:
    """One document holds a list of prompts, or a single prompt. Several hold one each."""
    documents = _documents(text, name, by_line)
    ahead = list(itertools.islice(documents, 2))
    for line, document in itertools.chain(ahead, documents):
        origin = f"{name}, line {line}"
        if isinstance(document, InputError):
            yield document
            continue
        if len(ahead) == 1 and isinstance(document, dict):
            document, column = _inner_list(document, column, origin)
        if len(ahead) == 1 and _is_collection(document):
            for index, item in enumerate(document):
                yield _record(item, column, f"{name}, item {index + 1}")
        else:
            yield _record(document, column, origin)


def _inner_list(document: dict[str, Any], column: str | None, origin: str) -> tuple[Any, Any]:
    """The list of prompts in an object, and their field. ``column`` may be ``list.field``."""
    lists = {key: each for key, each in document.items() if each and _is_collection(each)}
    outer, _, inner = (column or "").partition(".")
    if named := matching_fields(lists, outer):
        return lists[named[0]], inner or None
    records = [key for key, each in lists.items() if all(isinstance(item, dict) for item in each)]
    found = [key for key in lists if key.strip().casefold() in LIST_NAMES] or records or list(lists)
    if matching_fields(document, column):
        return document, column
    if not found:
        return _keyed_records(document, column), column
    if len(found) > 1:
        raise InputError(
            f"{origin}: {', '.join(map(repr, found))} are all lists. Name one with "
            f"--column {found[0]}, or its field too with --column {found[0]}.FIELD."
        )
    return lists[found[0]], column


def _keyed_records(document: dict[str, Any], column: str | None) -> Any:
    """An object of records becomes their list, with each one's key as a column."""
    is_one_record = column is not None and cells_named(document, column)
    if (
        is_one_record
        or not document
        or not all(isinstance(each, dict) for each in document.values())
    ):
        return document
    return [{KEY_COLUMN: key} | record for key, record in document.items()]


def _documents(text: str, name: str, by_line: bool) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    at, counted, line = 0, 0, 1
    while (at := SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        too_deep = f"{name}, line {line}: nested deeper than {DEEPEST_NESTING} levels. Flatten it."
        try:
            document, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            fault = InputError(
                f"{name}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')}). "
                "Mend that line."
            )
            if not by_line:
                raise fault from None
            yield line, fault
            at = text.find("\n", at) % (len(text) + 1)
            continue
        except RecursionError:
            raise InputError(too_deep) from None
        except ValueError as error:
            raise InputError(f"{name}, from line {line}: {str(error)[:80]}. Mend it.") from None
        if _is_deeper(document, DEEPEST_NESTING):
            raise InputError(too_deep)
        yield line, document


def _record(item: Any, column: str | None, origin: str) -> Row:
    columns: dict[str, Any] = {}
    if isinstance(item, dict):
        columns = dict(item)
        inside = cells_named(item, column) if column and not matching_fields(item, column) else []
        try:
            if len(inside) == 1:
                item = inside[0]
            else:
                names = item if matching_fields(item, column) else names_in(item)
                item = columns.pop(named_field(names, column, origin))
        except InputError as fault:
            return fault
    if _is_chat(item):
        item = [{key.strip().casefold(): value for key, value in each.items()} for each in item]
    elif not (isinstance(item, str) or _is_ids(item)):
        return InputError(
            f"{origin}: {json.dumps(item)[:40]} is no prompt. Give text, ids or chat messages."
        )
    return Prompt(item, columns=columns, origin=origin)


def _is_collection(item: Any) -> bool:
    return isinstance(item, list) and not _is_chat(item) and not _is_ids(item)


def _is_chat(item: Any) -> bool:
    def is_message(message: Any) -> bool:
        keys = {key.strip().casefold() for key in message} if isinstance(message, dict) else set()
        return "role" in keys and bool(keys & {"content", "tool_calls"})

    return isinstance(item, list) and bool(item) and all(map(is_message, item))


def _is_ids(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and all(type(each) is int for each in item)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _without_repeats(pairs: list[tuple[str, Any]]) -> JsonObject:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key!r} twice")
        found[key] = value
    return found
