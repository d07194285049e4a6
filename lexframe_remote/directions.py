"""The table of directions. A new one is a class in ``engine/steering``, and a row here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

DirectionName: TypeAlias = Literal["basis", "readout", "fisher"]


@dataclass(frozen=True)
class DirectionRow:
    """No row imports torch, so help is quick."""

    found_by: str  # its class in the engine
    margin: float = 0.0  # by default, how many nats past the flip a move ends
    has_solver: bool = False
    spares_others: bool = False  # the old top token too; such a direction reaches far words


DIRECTIONS: dict[DirectionName, DirectionRow] = {
    "basis": DirectionRow("BasisDirection", has_solver=True),
    "readout": DirectionRow("ReadoutDirection"),
    "fisher": DirectionRow("FisherDirection", margin=0.1, spares_others=True),
}
