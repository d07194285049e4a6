"""Bytes to text, for files as people really save them."""

from __future__ import annotations

import os
import re
import sys
from contextlib import nullcontext
from functools import partial

import chardet

from ..context import warn
from ..errors import InputError, first_line
from ..support.files import PathLike
from ..support.hub_files import fetched
from ..support.selection import size_text

LARGEST_FILE = 256 * 10**6
# Other single-byte encodings cannot be told from Windows-1252 in a short file.
DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
detect = partial(
    chardet.detect,
    include_encodings=DETECTED,
    no_match_encoding="utf-8",
    compat_names=False,
    max_bytes=LARGEST_FILE,
)
BINARY_STARTS = {
    b"PK\x03\x04": "a zip archive or an .xlsx spreadsheet",
    b"\xd0\xcf\x11\xe0": "an .xls spreadsheet or another old Office file",
    b"PAR1\x15": "Parquet",
    b"ARROW1": "Arrow",
    b"\x1f\x8b": "gzip",
    b"%PDF-": "a PDF",
}


def name_of(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: PathLike, encoding: str | None) -> str:
    """The file, or standard input for ``-``, with every line ending as a newline."""
    name, is_piped = name_of(path), os.fspath(path) == "-"
    try:
        with nullcontext(sys.stdin.buffer) if is_piped else fetched(path).open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {first_line(error)}. Check the path.") from None
    if len(data) > LARGEST_FILE:
        raise InputError(f"{name} is larger than {size_text(LARGEST_FILE)}. Split it.")
    for start, kind in BINARY_STARTS.items():
        if data.startswith(start):
            raise InputError(f"{name} is {kind}, not text. Export it as CSV or JSON Lines.")
    chosen = encoding or detect(data)["encoding"] or "utf-8"
    if not encoding and chosen == "cp1252" and any(map(_is_utf8_line, data.splitlines())):
        chosen = "utf-8"  # a mix of both, which Windows-1252 would garble without an error
    fix = "Name its encoding with --encoding, such as cp1251, gbk or utf-16-le."
    try:
        text = data.decode(chosen)
    except LookupError:
        raise InputError(f"Unknown encoding {chosen!r}. Give one such as cp1251 or gbk.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(chosen, "replace").count("\n") + 1
        cause = f"the bytes are not valid {chosen}; the file may be cut short or mix encodings"
        raise InputError(f"{name}, line {line}: {cause}. {fix}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a zero byte, so this is not {chosen} text. {fix}")
    if encoding is None and chosen == "cp1252" and not text.isascii():
        warn(f"{name} is not UTF-8, so it is read as Windows-1252. --encoding names another.")
    # Files that were joined have a byte-order mark at the start of each.
    return re.sub("\r\n?\ufeff*|\n\ufeff+", "\n", text.lstrip("\ufeff"))


def _is_utf8_line(line: bytes) -> bool:
    return not line.isascii() and line.decode("utf-8", "ignore").encode() == line
