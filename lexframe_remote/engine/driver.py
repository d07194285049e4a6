"""Runs a request's programs, one forward pass at a time."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from .activations import Activations
from .compare import SHARDED, require
from .delivery import delivered
from .finite import not_finite
from .network import Network
from .nnsight_internals import module_of
from .passes.observing import Observer
from .rows import pad_ids
from .torch_internals import is_sharded

if TYPE_CHECKING:
    from .protocols import Pass, Reply, Request, Work
    from .types import Architecture, Envoy


class Driver:
    """Until ``is_done``, the caller opens a trace on ``inputs()`` and calls ``advance``."""

    def __init__(self, model: Envoy, request: Request) -> None:
        self.network = Network(model, request)
        self.reply: Reply[object] = {
            "results": [],
            "dtype": "",
            "is_sandboxed": self.network.is_sandboxed(),
        }
        self._steps = self._run(request)
        self._after_pass = request["after_pass"]
        self.wanted: Pass = next(self._steps)
        self.is_done = False

    def inputs(self) -> dict[str, torch.Tensor]:
        """The model's inputs. Over a cache, nnsight's own mask would cover the new tokens alone."""
        ids, past = pad_ids(self.wanted["sequences"]), self.wanted["past"]
        if resumed := self.wanted["resumed"]:
            return {"input_ids": ids[: resumed["given"]]}
        if past is None:
            return {"input_ids": ids}
        new = slice(past["length"], None)
        if not any(padding := past.get("padding", [])):
            return {"input_ids": ids[:, new], "attention_mask": torch.ones_like(ids)}
        positions = torch.arange(ids.shape[1]) - torch.tensor(padding)[:, None]
        return {
            "input_ids": ids[:, new],
            "attention_mask": (positions >= 0).long(),
            "position_ids": positions[:, new].clamp_min(0),
        }

    def options(self) -> dict[str, object]:
        """The model's other arguments: whether it keeps a cache, and for which logits."""
        network, past = self.network, self.wanted["past"]
        options: dict[str, object] = {"use_cache": past is not None}
        if past is not None:
            options[str(network.cache_name)] = past["cache"]
        if network.architecture["takes_logits_to_keep"]:
            # 0 keeps all. An index gives the head a contiguous input, where a slice may make torch
            # copy its weights.
            options["logits_to_keep"] = 0 if self.wanted["logits"] else [0]
        return options

    def before_functions(self) -> None:
        Observer(self.network, self.wanted).note_outputs()

    def advance(self) -> None:
        wanted, after_pass = self.wanted, None
        if wanted["record"] is not None:
            activations, after_pass = self.network.route.observe(wanted), self._after_pass
        else:
            activations = Activations(wanted["sequences"])
        # A server runs its jobs under autocast, which would round our float32 arithmetic.
        with (
            after_pass or nullcontext(),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                self.wanted = self._steps.send(activations)
            except StopIteration:
                self.is_done = True
            except torch.linalg.LinAlgError:  # how a solver says that it was given NaN
                raise not_finite(self.network.dtype) from None

    def _run(self, request: Request) -> Work[None]:
        network, report, count = self.network, request["on_progress"], len(request["programs"])
        known = _learnt(network.architecture)
        if (check := request["check"]) is not None:
            require(not is_sharded(module_of(network.layer(1))), SHARDED)
            yield from check(network)
        for index, (program, arguments) in enumerate(request["programs"]):

            def on_share(share: float, done: int = index) -> None:
                if report is not None:
                    report((done + share) / count)

            network.on_share = on_share
            result = yield from program(network, **arguments)
            self.reply["results"].append(delivered(result, network.dtype))
        if check or _learnt(network.architecture) > known:
            self.reply["architecture"] = network.architecture
        if request["means"] is not None:
            self.reply["means"] = delivered(network.means, network.dtype)
        if network.noted_states:
            self.reply["lenses"] = delivered(network.noted_states, network.dtype)
        self.reply["dtype"] = str(network.dtype).removeprefix("torch.")


def _learnt(architecture: Architecture) -> int:
    """How many things have been checked at their first use."""
    return len(architecture["derivatives"]) + len(architecture["repeated_layers"])
