"""The names of what is to be recorded, checked against a model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..backends.base import Backend
from ..edits.model import components_of, count_of
from ..engine.edits.steps import WRITES
from ..engine.types import Feature
from ..errors import InputError
from ..support.components import Kind, listed_names
from ..support.graph import EMBEDDING
from .edits import needs_for

if TYPE_CHECKING:
    from typing import Literal

    from ..engine.programs.recording import Tap

TAPPED_PARTS: dict[Kind, Literal["state", "attention", "mlp", "neurons"]] = {
    "head": "attention",
    "attention": "attention",
    "mlp": "mlp",
    "neuron": "neurons",
    "neurons": "neurons",
    "state": "state",
}


def taps_of(names: object, backend: Backend) -> dict[str, Tap]:
    taps: dict[str, Tap] = {}
    for name in listed_names(names):
        if isinstance(name, str) and name == EMBEDDING:
            taps[EMBEDDING] = {"layer": 0, "part": "state", "unit": None}
            continue
        (named,) = components_of([name], backend, *TAPPED_PARTS, besides=f'"{EMBEDDING}"')
        if (
            named.kind == "attention"
            and not backend.architecture["layers"][named.layer - 1]["mixer"]
        ):
            raise InputError(f"This model has no {named.name}: that block has an MLP alone.")
        part = TAPPED_PARTS[named.kind]
        taps[named.name] = {"layer": named.layer, "part": part, "unit": named.number}
    if not taps:
        raise InputError('No component is named. Give some, such as "9.mlp" or "9.mlp.1234".')
    return taps


def needs_of_taps(taps: dict[str, Tap]) -> list[Feature]:
    needs: set[Feature] = set()
    for tap in taps.values():
        if tap["part"] == "neurons":
            needs.add("neurons")
        elif tap["part"] in WRITES:
            needs.update(needs_for(writes=True, heads=tap["unit"] is not None))
    return sorted(needs)


def shape_of(tap: Tap, backend: Backend) -> tuple[int, ...]:
    """Of what it gives for one position."""
    if "vectors" in tap:
        return (len(tap["vectors"]),)
    if tap["part"] == "neurons":
        return (count_of(backend, tap["layer"], "neuron"),) if tap["unit"] is None else ()
    if tap["part"] == "logits":
        return (backend.vocabulary.size,)
    return () if tap.get("gives_norm") else (backend.width,)
