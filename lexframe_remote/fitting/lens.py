"""A fitted lens, and where it is kept."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import InputError
from ..models.identity import Identity
from ..support.cache import place
from ..support.files import PathLike
from ..support.hub_files import fetched
from ..support.progress import Reporter
from ..support.records import JsonObject
from ..support.storage import read_header, write_file
from .calibration import Maps, flatten_maps, freeze_maps, header_of, read_maps


@dataclass(frozen=True, eq=False)
class Lens:
    """A "jacobian" or "tuned" lens, as ``kind`` says. It reads a state x as ``matrix @ x + bias``.

    ``model`` is None for a file of another package. ``settings`` says how it was fitted, and for
    a tuned lens holds the "losses" [step, layer] in nats.
    """

    kind: str
    model: Identity | None
    settings: JsonObject = field(repr=False)
    maps: Maps = field(repr=False)

    def __post_init__(self) -> None:
        freeze_maps(self.maps)

    @property
    def layers(self) -> list[int]:
        """The layers that have a map. The last layer needs none."""
        return sorted(self.maps)

    @cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256()
        for name, array in sorted(flatten_maps(self.maps).items()):
            content.update(name.encode() + array.tobytes())
        return content.hexdigest()[:16]

    def require_shape(self, width: int, depth: int) -> None:
        found = len(self.maps[self.layers[0]]["bias"])
        own_depth = self.settings.get("depth")
        if found != width or self.layers[-1] > depth or own_depth not in (None, depth):
            raise InputError(
                f"The {self.kind} lens has width {found} and {own_depth or self.layers[-1]} "
                f"layers; the model has width {width} and {depth}. Give a lens for this model."
            )

    def save(self, path: PathLike) -> None:
        write_file(path, "lens", header_of(self), flatten_maps(self.maps))

    @classmethod
    def load(cls, path: PathLike) -> Lens:
        """Open our own file, a jacobian-lens ``.pt`` file, or a tuned-lens folder."""
        from .foreign_lenses import is_foreign, read_foreign

        path = fetched(path, in_folder=("config.json", "params.pt"))
        return cls(**(read_foreign(path) if is_foreign(path) else read_maps(path, "lens")))


def cached_lens(kind: str, model: Identity, reporter: Reporter) -> Lens:
    """The one lens of this kind that was fitted for the model. Several are never chosen among."""
    paths = []
    for path in sorted(place("lenses", "").glob(f"{kind}-*.safetensors")):
        with suppress(InputError):
            other = Identity(**read_header(path, "lens")["model"])
            names = ["weights" if model.weights and other.weights else "files", "configuration"]
            if all(getattr(model, n) and getattr(model, n) == getattr(other, n) for n in names):
                paths.append(path)
    if not paths:
        raise InputError(
            f"There is no {kind} lens for this model. Run `lexframe fit {kind}`, "
            "or give a file with --lens (lenses=)."
        )
    if len(paths) > 1:
        raise InputError(
            f"Several {kind} lenses were fitted for this model. Choose one with --lens (lenses=): "
            + ", ".join(map(str, paths))
        )
    reporter.say(f"Using the {kind} lens {paths[0]}")
    try:
        return Lens.load(paths[0])
    except InputError:
        raise InputError(f"{paths[0]} is damaged. `lexframe fit {kind}` makes it again.") from None
