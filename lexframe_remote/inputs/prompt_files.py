"""Prompts and corpora from files of any supported format."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..prompts import Prompt
from ..selection import one_of
from .decoding import name_of, read_text
from .json_files import read_json
from .records import Record
from .tables import read_table

FORMATS = ("text", "csv", "tsv", "json", "jsonl")
SUFFIXES = {".txt": "text", ".tab": "tsv", ".ndjson": "jsonl"} | {f".{own}": own for own in FORMATS}
MOST_PROMPTS = 1_000_000
LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"[^\n]*"\s*:|\[\s*(\{\s*"|"|\[\s*[{\d]))')
LOOKS_LIKE_HEADER = re.compile(r'(?i)\s*([\w "]*[,;\t] ?)*"?(prompt|text)"?([,;\t][\w "]*)*\n')


def read_prompts(
    path: str | os.PathLike[str], *, column: str | None = None, format: str | None = None
) -> list[Prompt]:
    """Prompts from text (one a line), CSV, TSV, JSON or JSON Lines; ``-`` is standard input.

    The format follows the file's extension, or without a known one its content. Other columns
    become each prompt's ``columns``.
    """
    text, name = read_text(path), name_of(path)
    chosen = one_of(format, FORMATS, "format") if format else _format_of(path, text, column)
    prompts = []
    for record in itertools.islice(_records(text, name, chosen, column), MOST_PROMPTS + 1):
        if record.prompt == "":
            raise InputError(f"{record.origin}: the prompt is empty. Fill it in, or remove it.")
        prompts.append(Prompt(record.prompt, columns=record.columns, origin=record.origin))
    if not prompts:
        raise InputError(f"{name} holds no prompts. Give a file with at least one.")
    if len(prompts) > MOST_PROMPTS:
        raise InputError(f"{name} holds more than {MOST_PROMPTS:,} prompts. Split it.")
    return prompts


def read_corpus(path: str | os.PathLike[str], column: str | None = None) -> str | list[Any]:
    """Plain text, whatever its extension, is one stream. A table or JSON gives documents."""
    text, name = read_text(path), name_of(path)
    chosen = _format_of(path, text, column)
    is_json = chosen in ("json", "jsonl") and text.lstrip()[:1] in ("{", "[", '"')
    is_table = chosen in ("csv", "tsv") and (column or _has_header(text))
    if not (is_json or is_table):
        return text
    return [record.prompt for record in _records(text, name, chosen, column) if record.prompt]


def _format_of(path: str | os.PathLike[str], text: str, column: str | None) -> str:
    known = SUFFIXES.get(Path(path).suffix.lower())
    if known and not (known == "text" and column):
        return known
    if LOOKS_LIKE_JSON.match(text[:4096]):
        return "json"
    return "csv" if column or LOOKS_LIKE_HEADER.match(text[:512]) else "text"


def _has_header(text: str) -> bool:
    lines = text[:4096].split("\n")[:20]
    return any(LOOKS_LIKE_HEADER.match(f"{line[:500]}\n") for line in lines)


def _records(text: str, name: str, chosen: str, column: str | None) -> Iterator[Record]:
    if chosen in ("csv", "tsv"):
        return read_table(text, name, column, is_tsv=chosen == "tsv")
    if chosen in ("json", "jsonl"):
        return read_json(text, name, column)
    if column:
        raise InputError("Plain text has no columns. Leave --column out.")
    lines = enumerate(text.split("\n"), start=1)
    return (Record(f"{name}, line {number}", line, {}) for number, line in lines if line.strip())
