"""Prompts and corpora from files of any supported format."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..context import warn
from ..errors import InputError
from ..support.files import PathLike
from ..support.selection import one_of
from ..text.prompts import Prompt
from .decoding import name_of, read_text
from .fields import Row, matching_fields
from .json_files import KEY_COLUMN, is_keyed, read_json, starts_as_json
from .tables import DELIMITERS, find_header, read_table
from .templates import USUAL_FIELD, Template, fill_own_template, looks_unfilled

FORMATS = ("text", "csv", "tsv", "json", "jsonl")
SUFFIXES = {".txt": "text", ".tab": "tsv", ".ndjson": "jsonl"} | {
    f".{name}": name for name in FORMATS
}
MOST_PROMPTS = 1_000_000


def read_prompts(
    path: PathLike,
    *,
    column: str | None = None,
    format: str | None = None,
    encoding: str | None = None,
    template: str | None = None,
    template_column: str | None = None,
    skip_bad_rows: bool = False,
) -> list[Prompt]:
    """Prompts from text (one a line), CSV, TSV, JSON or JSON Lines; ``-`` is standard input.

    The format follows the file's extension, or without a known one its first line. Other columns
    become each prompt's ``columns``. A ``template`` such as "The capital of {subject} is" makes the
    prompts from columns, and ``template_column`` holds such a template for each row. A name may
    have dots, as in "fact.subject". With ``skip_bad_rows``, a bad row gives a warning and no error.
    """
    if template is not None and template_column is not None:
        raise InputError("Both a template and a column of templates are given. Give one.")
    bare, column = column, template_column or column
    pattern = None if template is None else Template(template)
    column = pattern.first_column(column) if pattern else column
    text, name = read_text(path, encoding), name_of(path)
    chosen = one_of(format, FORMATS, "format") if format else _format_of(path, text, column, 1)
    if not format and chosen == "text" and _has_even_columns(text):
        warn(
            f"{name} looks like a table, but each line is a prompt. Settle it with --input-format."
        )
    if pattern and chosen != "text":
        column = column or (KEY_COLUMN if chosen == "json" and is_keyed(text) else USUAL_FIELD)
    rows = itertools.islice(_records(text, name, chosen, column), MOST_PROMPTS + 1)
    filled = (_completed(row, pattern, column) for row in rows)
    if template_column is not None:
        filled = (
            fill_own_template(row, template_column, bare) if isinstance(row, Prompt) else row
            for row in filled
        )
    prompts = list(_good(filled, skip_bad_rows))
    if unfilled := next((each for each in prompts if looks_unfilled(each, column)), None):
        named = "COLUMN" if pattern else column or "prompt"
        warn(
            f"{unfilled.origin}: the prompt {unfilled.text[:40]!r} looks like a template, and is "
            f"run as typed. To fill it, give --template-column {named} (template_column=)."
        )
    if not prompts:
        raise InputError(f"{name} holds no prompts. Give a file with at least one.")
    if len(prompts) > MOST_PROMPTS:
        raise InputError(f"{name} holds more than {MOST_PROMPTS:,} prompts. Split it.")
    return prompts


def read_corpus(
    path: PathLike, column: str | None = None, encoding: str | None = None
) -> str | list[Any]:
    """Plain text, whatever its extension, is one stream. A table or JSON gives documents.

    An empty one is kept, so that each has the number of its row.
    """
    text, name = read_text(path, encoding), name_of(path)
    chosen = _format_of(path, text, column, 2)
    is_json = chosen in ("json", "jsonl") and text[:4096].lstrip()[:1] in ("{", "[", '"')
    is_table = chosen in ("csv", "tsv")
    if is_json or (is_table and (column or matching_fields(find_header(text, None)[2], None))):
        return [each.text or "" for each in _good(_records(text, name, chosen, column))]
    if is_table or _has_even_columns(text):
        warn(f"{name} looks like a table, but is read as prose. Name its text with --column.")
    elif chosen in ("json", "jsonl") and text.strip():
        warn(f"{name} does not start as JSON, so it is read as prose. If it is JSON, mend line 1.")
    return text


def _completed(row: Row, template: Template | None, column: str | None) -> Row:
    if isinstance(row, InputError):
        return row
    if row.text == "":
        return InputError(f"{row.origin}: the prompt is empty. Fill it in, or remove it.")
    return template.fill(row, column) if template else row


def _good(rows: Iterator[Row], skips: bool = False) -> Iterator[Prompt]:
    for row in rows:
        if isinstance(row, Prompt):
            yield row
        elif skips:
            warn(f"Skipped {row}")
        else:
            raise row


def _format_of(path: PathLike, text: str, column: str | None, fewest_columns: int) -> str:
    known = SUFFIXES.get(Path(path).suffix.lower())
    if known and not (known == "text" and column):
        return known
    if starts_as_json(text):
        return "json"
    header = find_header(text[:4096].lstrip().partition("\n")[0], None)[2]
    is_header = matching_fields(header, None) and len(header) >= fewest_columns
    return "csv" if column or is_header else "text"


def _has_even_columns(text: str) -> bool:
    """Prose has a space after its commas."""
    lines = [line for line in text[:4096].split("\n")[:3] if line]
    counts = [{line.count(mark) - line.count(f"{mark} ") for line in lines} for mark in DELIMITERS]
    return len(lines) > 1 and any(len(each) == 1 and each != {0} for each in counts)


def _records(text: str, name: str, chosen: str, column: str | None) -> Iterator[Row]:
    if chosen in ("csv", "tsv"):
        return read_table(text, name, column, is_tsv=chosen == "tsv")
    if chosen in ("json", "jsonl"):
        return read_json(text, name, column, by_line=chosen == "jsonl")
    if column:
        raise InputError("Plain text has no columns. Leave --column out.")
    lines = enumerate(text.split("\n"), start=1)
    return (
        Prompt(line, columns={}, origin=f"{name}, line {n}") for n, line in lines if line.strip()
    )
