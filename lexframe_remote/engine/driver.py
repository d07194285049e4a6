"""Runs a request's programs, one forward pass at a time."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import torch

from .check import check
from .finite import not_finite, require_finite
from .forward import Truth, observe
from .network import Network
from .programs.attribution import attribute
from .programs.calibration import calibrate
from .programs.directions import directions, steer
from .programs.generation import generate
from .programs.lenses import mean_jacobians, tuned_gradients
from .programs.patching import patch
from .programs.reading import read
from .programs.spelling import spelling_odds
from .programs.vectors import read_vectors, states
from .rows import pad_ids


class Driver:
    """While ``wanted`` is set, the caller opens a trace on ``ids()`` and calls ``advance``."""

    def __init__(self, model: Any, request: dict[str, Any]) -> None:
        self.network = Network(model, request)
        self.reply: dict[str, Any] = {"results": []}
        self._steps = self._run(request)
        self.wanted: Any = next(self._steps)

    def ids(self) -> torch.Tensor:
        return pad_ids(self.wanted["sequences"])

    def logits_to_keep(self) -> int:
        """For transformers, where 0 means all."""
        return 0 if self.wanted["logits"] else 1

    def advance(self) -> None:
        truth = observe(self.network, self.wanted)
        # A server runs its jobs under autocast, which would round our float32 arithmetic.
        device = self.network.devices[self.network.depth]
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            try:
                self.wanted = self._steps.send(truth)
            except torch.linalg.LinAlgError:  # how a solver says that it was given NaN
                raise not_finite(self.network.dtype) from None

    def _run(self, request: dict[str, Any]) -> Generator[Any, Truth, None]:
        programs: dict[str, Any] = {
            "attribute": attribute,
            "calibrate": calibrate,
            "directions": directions,
            "generate": generate,
            "mean_jacobians": mean_jacobians,
            "patch": patch,
            "read": read,
            "read_vectors": read_vectors,
            "spelling_odds": spelling_odds,
            "states": states,
            "steer": steer,
            "tuned_gradients": tuned_gradients,
        }
        if request["check"]:
            yield from check(self.network)
        for name, arguments in request["programs"]:
            result = yield from programs[name](self.network, **arguments)
            self.reply["results"].append(_delivered(result, self.network.dtype))
        self.reply["dtype"] = str(self.network.dtype).removeprefix("torch.")
        self.reply["score_cap"] = self.network.architecture["score_cap"]
        yield None


def _delivered(value: Any, model_dtype: torch.dtype) -> Any:
    """Finite, and copied to the CPU, since a view would travel with its whole storage."""
    if isinstance(value, torch.Tensor):
        require_finite(value, model_dtype)
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _delivered(item, model_dtype) for key, item in value.items()}
    return value
