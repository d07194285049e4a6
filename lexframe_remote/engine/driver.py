"""Runs a request's programs, one forward pass at a time."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from .checks.compare import SHARDED, require
from .finite import not_finite, require_finite
from .forward import observe
from .network import Network
from .nnsight_internals import module_of
from .rows import pad_ids
from .torch_internals import is_sharded

if TYPE_CHECKING:
    from .types import Reply, Request, Work


class Driver:
    """While ``wanted`` is set, the caller opens a trace on ``inputs()`` and calls ``advance``."""

    def __init__(self, model: Any, request: Request) -> None:
        self.network = Network(model, request)
        self.reply: Reply = {
            "results": [],
            "dtype": "",
            "is_sandboxed": self.network.is_sandboxed(),
        }
        self._steps, self._after_pass = self._run(request), request["after_pass"]
        self.wanted: Any = next(self._steps)

    def inputs(self) -> dict[str, torch.Tensor]:
        """Over a cache, nnsight's own mask would cover the new tokens alone."""
        ids, past = pad_ids(self.wanted["sequences"]), self.wanted["past"]
        if past is None:
            return {"input_ids": ids}
        return {"input_ids": ids[:, past["length"] :], "attention_mask": torch.ones_like(ids)}

    def options(self) -> dict[str, Any]:
        """To keep 0 logits is to keep all.

        An index gives the head a contiguous input. On a slice, torch may copy its weights.
        """
        architecture, past = self.network.architecture, self.wanted["past"]
        options: dict[Any, Any] = {"use_cache": past is not None}
        if past is not None:
            options[self.network.cache_name] = past["cache"]
        if architecture["takes_logits_to_keep"]:
            options["logits_to_keep"] = 0 if self.wanted["logits"] else [0]
        return options

    def advance(self) -> None:
        truth = observe(self.network, self.wanted) if self.wanted["observed"] else None
        # A server runs its jobs under autocast, which would round our float32 arithmetic.
        with (
            self._after_pass() if truth and self._after_pass else nullcontext(),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                self.wanted = self._steps.send(truth)
            except StopIteration:
                self.wanted = None
            except torch.linalg.LinAlgError:  # how a solver says that it was given NaN
                raise not_finite(self.network.dtype) from None

    def _run(self, request: Request) -> Work[None]:
        network, report, count = self.network, request["on_progress"], len(request["programs"])
        if request["check"] is not None:
            require(not is_sharded(module_of(network.layer(1))), SHARDED)
            yield from request["check"](network)
            self.reply["architecture"] = network.architecture
        for index, (program, arguments) in enumerate(request["programs"]):
            if report is not None:
                network.on_share = lambda share, done=index: report((done + share) / count)
            result = yield from program(network, **arguments)
            self.reply["results"].append(_delivered(result, network.dtype))
        if any("asked" in lens for layers in network.lenses.values() for lens in layers.values()):
            self.reply["lenses"] = _delivered(network.lenses, network.dtype)
        self.reply["dtype"] = str(network.dtype).removeprefix("torch.")


def _delivered(value: Any, model_dtype: torch.dtype) -> Any:
    """Finite, and copied to the CPU, since a view would travel with its whole storage."""
    if isinstance(value, torch.Tensor):
        require_finite(value, model_dtype)
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _delivered(item, model_dtype) for key, item in value.items()}
    return value
