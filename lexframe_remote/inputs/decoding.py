"""Bytes to text, for files as people really save them."""

from __future__ import annotations

import codecs
import os
import re
import sys
from pathlib import Path

from ..errors import InputError, warn
from ..selection import size_text

LARGEST_FILE = 256 * 10**6
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
BINARY_STARTS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"\x1f\x8b": "gzip",
    b"%PDF-": "a PDF",
}
UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")


def name_of(path: str | os.PathLike[str]) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def read_text(path: str | os.PathLike[str]) -> str:
    """The file, or standard input for ``-``, with every line ending as a newline."""
    name = name_of(path)
    try:
        if os.fspath(path) == "-":
            data = sys.stdin.buffer.read(LARGEST_FILE + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_FILE:
        raise InputError(f"{name} is larger than {size_text(LARGEST_FILE)}. Split it.")
    return decode(data, name)


def decode(data: bytes, name: str) -> str:
    for start, kind in BINARY_STARTS.items():
        if data.startswith(start):
            raise InputError(f"{name} is {kind}, not text. Save it as text or CSV.")
    encoding = next((own for mark, own in MARKS if data.startswith(mark)), None) or _guess(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: the bytes are not valid {encoding}; the file may be cut "
            "short or mix encodings. Save it as UTF-8."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{name}, line {line}: a zero byte, so this is not text. Save it as UTF-8."
        )
    if encoding == "cp1252":
        warn(f"{name} is not UTF-8, so it is read as Windows-1252.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _guess(data: bytes) -> str:
    """Without a mark, UTF-16 shows by the zero bytes of its Latin letters and line ends."""
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data[:4096]) // 8):
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        data.decode("utf-8")
    except UnicodeDecodeError:
        # Whole UTF-8 characters hardly ever arise by chance, so such a file is damaged UTF-8.
        return "utf-8" if UTF8_CHARACTER.search(data) else "cp1252"
    return "utf-8"
