"""Check and resolve what a caller selects: layers, positions and counts."""

from __future__ import annotations

import itertools
import math
import numbers
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, TypeAlias, TypeVar

from ..errors import InputError

Indices: TypeAlias = int | str | slice | Iterable[int]
Choice = TypeVar("Choice", bound=str)
Item = TypeVar("Item")

MOST_ITEMS = 1_000_000
ROUTES = ("auto", "opened", "general")
DTYPES = ("float32", "bfloat16", "float16")
SOLVERS: tuple[Literal["exact", "lsmr"], ...] = ("exact", "lsmr")
READ_AT = ("last", "target", "newline")
RANKINGS = ("probability", "log_probability")
PLOT_KINDS = ("grid", "tracked", "rank", "kl", "words")
GRAPH_SUFFIXES = (".graphml", ".dot", ".json")
WRITE_PARTS = ("layer", "attention", "mlp")
PATCH_PARTS = ("state", *WRITE_PARTS)


def plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def listed(items: Iterable[Item], what: str, most: int = MOST_ITEMS) -> list[Item]:
    """A huge range or an endless iterator is refused before it fills the memory."""
    found = list(itertools.islice(items, most + 1))
    if len(found) > most:
        raise InputError(f"There are too many {what}: the limit is {most:,}. Give fewer.")
    return found


def list_iterators(record: Any, *names: str) -> None:
    """In these fields of a frozen record, which is read more than once."""
    for name in names:
        if isinstance(value := getattr(record, name), Iterator):
            object.__setattr__(record, name, listed(value, f"values of {name}"))


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def whole_number(value: Any, name: str, least: int = 1, most: int | None = None) -> int:
    value = plain(value)
    if not is_integer(value) or value < least or (most is not None and value > most):
        allowed = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}. Give a whole number {allowed}.")
    return int(value)


def finite_number(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> float:
    value = plain(value)
    number = math.nan
    with suppress(OverflowError):  # a whole number may be too large for a float
        number = float(value) if isinstance(value, numbers.Real) else number
    if not (math.isfinite(number) and least <= number <= most):
        allowed = "" if least == -math.inf else f" of {least:g} or more"
        allowed += f", up to {most:g}" if most < math.inf else ""
        raise InputError(f"{name} is {reprlib.repr(value)}. Give a finite number{allowed}.")
    return number


def one_of(value: str, choices: Iterable[Choice], name: str) -> Choice:
    known = list(choices)
    for choice in known if isinstance(value, str) else ():
        if choice == value:
            return choice
    raise InputError(f"Unknown {name} {value!r}. Choose from {', '.join(known)}.")


def block(index: int) -> int:
    """The layer that the model's own block ``index`` writes: ``block(9)`` is layer 10."""
    if not is_integer(index := plain(index)):
        raise InputError(f"A block is a whole number, not {index!r}.")
    return int(index) + 1 if index >= 0 else int(index)


def parse_index(text: str, name: str) -> int:
    """A layer may be named by its block, as ``b9``."""
    text = text.strip().lower()
    return block(int(text[1:])) if name == "layer" and text.startswith("b") else int(text)


def parse_indices(text: str, name: str) -> list[int | slice]:
    """Read ``0,8,16:24``, ``0:30:5`` or ``all``."""
    if text.strip() == "all":
        return [slice(None)]
    items: list[int | slice] = []
    for item in text.split(","):
        try:
            if ":" in item:
                items.append(
                    slice(
                        *(
                            parse_index(end, name if i < 2 else "step") if end.strip() else None
                            for i, end in enumerate(item.split(":"))
                        )
                    )
                )
            else:
                items.append(parse_index(item, name))
        except (TypeError, ValueError):
            by_block = " b9 is the layer that block 9 writes." if name == "layer" else ""
            raise InputError(
                f"Cannot read {text!r} as {name}s. Write numbers and ranges, such as 0,8,16:24, "
                f"or all.{by_block}"
            ) from None
    return items


def resolve_index(index: Any, count: int, name: str, reach: int | None = None) -> int:
    """Negative indices count back from ``count``; others may go up to ``reach``."""
    index, reach = plain(index), reach or count
    if isinstance(index, str) and re.fullmatch(r"b-?[0-9]{1,6}", index) and name == "layer":
        index = parse_index(index, name)
    if not is_integer(index):
        raise InputError(f"A {name} is a whole number, not {index!r}.")
    if not -count <= index < reach:
        raise InputError(
            f"{name.capitalize()} {index} is out of range. Choose from 0 to {reach - 1}, "
            f"or from -{count} to -1 to count from the end."
        )
    return int(index + count if index < 0 else index)


def resolve_indices(chosen: Any, count: int, name: str, reach: int | None = None) -> list[int]:
    """Non-negative indices, in the order given. A range is never clipped."""
    chosen = plain(chosen)
    if isinstance(chosen, str):
        chosen = parse_indices(chosen, name)
    indices: list[int] = []
    for item in chosen if isinstance(chosen, Iterable) else [chosen]:
        if isinstance(item, slice):
            indices += _resolve_slice(item, count, name, reach or count)
        else:
            indices.append(resolve_index(item, count, name, reach))
    if not indices:
        raise InputError(f"No {name} is selected. Choose some from 0 to {count - 1}.")
    return indices


def _resolve_slice(item: slice, count: int, name: str, reach: int) -> range:
    start = 0 if item.start is None else resolve_index(item.start, count, name, reach)
    if item.stop is None or item.stop == reach:
        stop = count if item.stop is None else reach
    else:
        stop = resolve_index(item.stop, count, name, reach)
    return range(start, stop, 1 if item.step is None else whole_number(item.step, "A range's step"))


def resolve_layers(layers: Indices | None, depth: int) -> list[int]:
    return resolve_indices("all" if layers is None else layers, depth + 1, "layer")


def window_around(layer: int, size: int, first: int, last: int) -> list[int]:
    """As in causal tracing: centred, with one more below where the size is even, and cut short."""
    return list(range(max(first, layer - size // 2), min(last, layer + (size - 1) // 2) + 1))


def parse_rank(rank: int | str) -> int | str:
    """A number, "full" or "auto". What may follow a number, "+heads", is left out."""
    if isinstance(rank, str) and re.fullmatch(r"[0-9]+\+heads", rank):
        rank = rank.removesuffix("+heads")
    if not isinstance(rank, str) or (rank.isascii() and rank.isdigit()):
        return whole_number(int(rank) if isinstance(rank, str) else rank, "The rank")
    if rank not in ("full", "auto"):
        raise InputError(f"Unknown rank {rank!r}. Give a number, 152+heads, full or auto.")
    return rank


def resolve_size(size: int | float | str, name: str) -> int:
    """Bytes, from a number of them or from text such as ``500MB`` or ``2GB``."""
    units = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
    found = re.fullmatch(r"([0-9]+\.?[0-9]*) *([kmg]?)b?", str(size).strip().lower())
    if not found or float(found[1]) * units[found[2]] < 10**4:
        raise InputError(f"{name} is {size!r}. Give a size with its unit, such as 500MB or 2GB.")
    return int(float(found[1]) * units[found[2]])


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.0f} kB"
