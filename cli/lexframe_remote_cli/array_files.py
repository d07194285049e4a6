"""Activations of any number of prompts as one safetensors file, written as they come.

Every array has a row for each prompt and position, or for each prompt if they are pooled. Beside
the float32 ones stand "prompt_number", which counts the prompts that ran from 0, and unless
pooled "position" and "token_id".
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lexframe_remote.operations.operation import AnyOperation
from lexframe_remote.operations.recording import LOGITS, RecordsTaps, ToRecord
from lexframe_remote.operations.streams import Prompts
from lexframe_remote.resolving.taps import shape_of
from lexframe_remote.results.base import Row, with_columns
from lexframe_remote.support.files import whole_file
from lexframe_remote.support.storage import FORMAT_PREFIX, format_version
from lexframe_remote.views.spreadsheet import Spreadsheet

KIND = "arrays"
DTYPES: dict[str, np.dtype[Any]] = {"I64": np.dtype("<i8"), "F32": np.dtype("<f4")}


class ArrayFile:
    """The safetensors package writes only whole arrays, so its layout is written here.

    That is the header's length in 8 bytes, the header as JSON, and each array's bytes in turn.
    """

    def __init__(
        self, file: BinaryIO, arrays: dict[str, tuple[str, tuple[int, ...]]], about: Any
    ) -> None:
        """``arrays`` has each one's dtype and shape."""
        metadata = {"format": FORMAT_PREFIX + KIND, "format_version": str(format_version(KIND))}
        header: dict[str, Any] = {"__metadata__": metadata | {"header": json.dumps(about)}}
        end = 0
        for name, (dtype, shape) in arrays.items():
            start, end = end, end + DTYPES[dtype].itemsize * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # so that the arrays can be mapped into memory
        file.write(len(text).to_bytes(8, "little") + text)
        self.file, self.arrays = file, arrays
        self.places = {name: file.tell() + header[name]["data_offsets"][0] for name in arrays}

    def append(self, rows: dict[str, Any]) -> None:
        for name, (dtype, _) in self.arrays.items():
            self.file.seek(self.places[name])
            self.places[name] += self.file.write(np.asarray(rows[name], DTYPES[dtype]).tobytes())


def write_arrays(
    operation: AnyOperation, given: list[Any], skips: bool, path: Path, csv: Path | None
) -> dict[str, tuple[int, ...]]:
    """Gives the shapes. Neither file takes an old one's place before both are whole."""
    assert isinstance(operation, RecordsTaps)
    prompts = Prompts(operation, Prompts(operation, given, skips).usable() if skips else given)
    entries = (entry for _, entry in prompts.checked())
    count = sum(1 if operation.pools else len(entry.item.positions) for entry in entries)
    taps, backend = operation.taps, operation.backend
    shapes = {name: (count, *shape_of(tap, backend)) for name, tap in taps.items()}
    labels = ["prompt_number"] if operation.pools else ["prompt_number", "position", "token_id"]
    arrays: dict[str, tuple[str, tuple[int, ...]]] = dict.fromkeys(labels, ("I64", (count,)))
    arrays |= {name: ("F32", shape) for name, shape in shapes.items()}
    with (
        whole_file(csv) if csv else nullcontext() as table,
        closing(Spreadsheet(table)) if table else nullcontext() as sheet,
        whole_file(path) as unfinished,
        unfinished.open("wb") as file,
    ):
        writer = None
        results = zip(prompts.checked(), prompts.stream(0), strict=True)
        for number, ((_, entry), result) in enumerate(results):
            values = result if isinstance(result, dict) else {LOGITS: result}
            if writer is None:  # only now is a server's dtype known
                about = next(iter(values.values())).info.to_json()
                writer = ArrayFile(file, arrays, about | {"pooled": operation.pools})
            rows = list(_rows(number, entry, operation.pools))
            writer.append(values | {name: [row[name] for row in rows] for name in labels})
            if sheet:
                sheet.write(with_columns(row, entry.resolved.prompt) for row in rows)
    return shapes


def _rows(number: int, entry: ToRecord, is_pooled: bool) -> Iterator[Row]:
    prompt = entry.resolved.prompt
    row = {"prompt_number": number, "prompt": prompt.text}
    if is_pooled:
        yield row
    for position in () if is_pooled else entry.item.positions:
        token = {"token_id": int(prompt.ids[position]), "token": prompt.tokens[position]}
        yield row | {"position": position} | token
