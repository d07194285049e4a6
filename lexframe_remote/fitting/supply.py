"""The calibration and the lenses that serve one frame."""

from __future__ import annotations

import copy
import warnings
from contextvars import ContextVar

import torch

from ..backends.base import Backend, no_supplies
from ..context import warn
from ..engine.protocols import Supplies
from ..engine.types import Affine
from ..errors import WITHIN_A_CALL, InputError
from ..methods import LENS_METHODS, needs_calibration
from ..models import limits
from ..models.identity import Identity, warn_of_other_model
from ..resolving.corpus import (
    CALIBRATION_SEQUENCES,
    SEQUENCE_LENGTH,
    Texts,
    require_sequences,
    sequences_of,
)
from .calibration import WITH_HEADS, Calibration, Maps
from .calibration_fit import calibrate, require_heads, resolve_form
from .lens import Lens, cached_lens
from .settings import MethodNotes, Settings

# What the engine reads of a map. The rest stays on this machine.
SENT_FIELDS = ("bias", "matrix", "down", "up", "scale", "head_shares", "y_mean")
_IS_CALIBRATING = ContextVar("is_calibrating", default=False)


class Supplier:
    def __init__(self, backend: Backend, rank: int | str, upload_budget: int) -> None:
        self.backend = backend
        self.upload_budget = upload_budget
        self.form = resolve_form(rank, backend, upload_budget)
        self.calibration: Calibration | None = None
        self.lenses: dict[str, Lens] = {}
        self._default_for: Identity | None = None
        self._accepted: dict[str, tuple[Calibration | Lens, Identity, dict[int, Affine]]] = {}

    def twin(self) -> Supplier:
        twin = copy.copy(self)
        twin.lenses, twin._accepted = dict(self.lenses), dict(self._accepted)
        return twin

    def for_model(self, backend: Backend) -> Supplier:
        """With these settings, and nothing that was fitted, for another model of this shape."""
        fresh = Supplier(backend, "auto", self.upload_budget)
        fresh.form = self.form
        return fresh

    def calibrate(
        self, texts: Texts, rank: int | str, sequences: int | None, cache: bool
    ) -> Calibration:
        chosen = (
            self.form if rank == "auto" else resolve_form(rank, self.backend, self.upload_budget)
        )
        most = sequences if sequences is not None or texts is not None else CALIBRATION_SEQUENCES
        ids = sequences_of(texts, self.backend, most=most, most_tokens=self._most_tokens())
        require_sequences(ids, max(2, sequences or 0), "A calibration", SEQUENCE_LENGTH)
        if _IS_CALIBRATING.get():  # it would wait for its own lock
            raise InputError(WITHIN_A_CALL)
        before = _IS_CALIBRATING.set(True)
        try:
            with self.backend.turn():
                calibration = self.backend.within_memory(
                    lambda: calibrate(self.backend, ids, chosen, cache)
                )
        finally:
            _IS_CALIBRATING.reset(before)
        self.use_calibration(calibration)
        return calibration

    def use_calibration(self, calibration: Calibration) -> None:
        self._require_configuration(calibration.model, "calibration")
        if sorted(calibration.maps) != list(range(1, self.backend.depth + 1)):
            raise InputError("The calibration is unfinished. Run `lexframe calibrate` again.")
        if calibration.variant == WITH_HEADS:
            require_heads(self.backend)
        self.calibration, self._default_for = calibration, None

    def use_lens(self, lens: Lens) -> None:
        lens.require_shape(self.backend.width, self.backend.depth)
        if lens.model is None:
            warn(f"This {lens.kind} lens names no model's weights, so only its shape is checked.")
            warn_of_other_model(lens.settings.get("for"), self.backend.name, "This lens is")
        else:
            self._require_configuration(lens.model, f"{lens.kind} lens")
        self.lenses[lens.kind] = lens

    def current_calibration(self) -> Calibration:
        """The default one follows the weights; one that the user gave is never replaced."""
        is_stale = self._default_for is not None and self._default_for != self.backend.identity()
        if self.calibration is None or is_stale:
            self.calibrate(None, "auto", None, cache=True)
            self._default_for = self.backend.identity()
        assert self.calibration
        return self.calibration

    def lens(self, kind: str) -> Lens:
        if kind not in self.lenses:
            self.use_lens(cached_lens(kind, self.backend.identity(), self.backend.reporter))
        return self.lenses[kind]

    def defined_layers(self, method: str, layers: list[int]) -> list[bool]:
        if method not in LENS_METHODS:
            return [True] * len(layers)
        return [k in self.lens(method).maps or k == self.backend.depth for k in layers]

    def supply(
        self, settings: Settings, layers: list[int]
    ) -> tuple[Supplies, dict[str, MethodNotes]]:
        """The maps that these methods need from these layers, and the fields of their ``Info``."""
        supplies = no_supplies()
        methods = supplies["methods"] = {
            name: each.copy() for name, each in settings.methods.items()
        }
        notes = {name: each.copy() for name, each in settings.notes.items()}
        for kind in (name for name in methods if name in LENS_METHODS):
            lens = self.lens(kind)
            tensors = self._tensors(lens, f"{kind} lens")
            methods[kind]["maps"] = {k: tensors[k] for k in layers if k in tensors}
            notes[kind]["lens_fingerprint"] = lens.fingerprint
        if calibrated := [method for method in methods if needs_calibration(method)]:
            calibration = self.current_calibration()
            anchors = [k for each in methods.values() for k in each.get("anchors", [])]
            tensors = self._tensors(calibration, "calibration")
            lowest = max([k for k in anchors if k <= min(layers)], default=min(layers))
            supplies["typical"] = {k: tensor for k, tensor in tensors.items() if k > lowest}
            for method in calibrated:
                notes[method] |= {
                    "calibration_rank": calibration.rank,
                    "calibration_fingerprint": calibration.fingerprint,
                }
            if 0 < calibration.rank < limits.lowest_measured_rank(self.backend.width):
                warn(
                    f"Rank {calibration.rank} is below d/64 ({self.backend.width // 64}), where "
                    "faithfulness is unmeasured. Check it with `lexframe eval readings`."
                )
        return supplies, notes

    def _most_tokens(self) -> int:
        """A calibration holds one layer's states of its whole text."""
        fitting = self.backend.memory_budget // (4 * self.backend.width)
        return max(CALIBRATION_SEQUENCES * SEQUENCE_LENGTH, fitting)

    def _require_configuration(self, made_for: Identity, what: str) -> None:
        """At once, before any weights are loaded. They are compared at first use."""
        identity = Backend.identity(self.backend)
        if identity.configuration != made_for.configuration:
            identity.require_same(made_for, what)

    def _tensors(self, fitted: Calibration | Lens, what: str) -> dict[int, Affine]:
        """Kept between calls, since the engine moves them to their layers' devices."""
        identity = self.backend.identity()
        if self._accepted.get(what, (None, None))[:2] != (fitted, identity):
            if fitted.model is not None:
                self.backend.require_made_for_it(fitted.model, what)
            self._accepted[what] = (fitted, identity, _as_tensors(fitted.maps))
        return self._accepted[what][2]


def _as_tensors(maps: Maps) -> dict[int, Affine]:
    with warnings.catch_warnings():  # that they are read-only: the engine never writes to them
        warnings.simplefilter("ignore", UserWarning)
        return {
            layer: {name: torch.from_numpy(affine[name]) for name in SENT_FIELDS if name in affine}
            for layer, affine in maps.items()
        }
