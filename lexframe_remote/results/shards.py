"""One process's part of a data set's results, and how the parts come together again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from ..support.records import storable

MOST_NAMED = 12


@storable
@dataclass(frozen=True, eq=False)
class Shard:
    """What a command saves under ``--shard``: part ``number`` of ``total``, counted from 0.

    Iterate over it for its results. ``made_with`` has a digest of each thing that all shards of one
    run share, and ``groups`` has the results by prompt, with what the command prints beside them.
    """

    number: int
    total: int
    made_with: Mapping[str, str]
    top_k: int
    groups: list[Any] = field(repr=False)

    def __iter__(self) -> Iterator[Any]:
        return (result for results, *_ in self.groups for result in results)

    def __len__(self) -> int:
        return sum(len(results) for results, *_ in self.groups)


def in_order(files: list[tuple[str, Any]]) -> list[Shard]:
    """All shards of one run, from each file's name and content. Any other set is refused."""
    for name, shard in files:
        if not isinstance(shard, Shard):
            raise InputError(f"{name} is no shard. Give files that were saved with --shard.")
    # The run that most files belong to is taken to be the one that was meant.
    runs = [(shard.total, shard.made_with) for _, shard in files]
    usual_name, usual = files[runs.index(max(runs, key=runs.count))]
    names: dict[int, str] = {}
    for name, shard in files:
        if difference := _difference(shard, usual):
            raise InputError(
                f"{name} is from another run than {usual_name}: it differs in its {difference}. "
                "Leave it out, or make it again as the others were made."
            )
        if shard.number in names:
            raise InputError(
                f"Shard {shard.number}/{shard.total} is given twice, as {names[shard.number]} and "
                f"as {name}. Leave one out."
            )
        names[shard.number] = name
    if missing := [f"{each}/{usual.total}" for each in range(usual.total) if each not in names]:
        more = f" and {len(missing) - MOST_NAMED:,} more" if len(missing) > MOST_NAMED else ""
        which = ", ".join(missing[:MOST_NAMED]) + more
        counted = f"Shard {which} is" if len(missing) == 1 else f"Shards {which} are"
        raise InputError(f"{counted} missing. Run --shard {missing[0]}, and give its file too.")
    return sorted((shard for _, shard in files), key=lambda shard: shard.number)


def _difference(shard: Shard, usual: Shard) -> str:
    aspects = [name for name, each in usual.made_with.items() if shard.made_with.get(name) != each]
    return " and ".join(aspects + ["number of shards"] * (shard.total != usual.total))
