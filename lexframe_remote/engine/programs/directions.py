"""Tokens' directions at a state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..activations import Record
from ..derivatives.base import Origin
from ..derivatives.choice import checked_derivatives
from ..network import Network
from ..passes.running import run_pass
from ..passes.sources import load_edits
from ..steering.directions import direction_of
from ..transport.methods import method_named

if TYPE_CHECKING:
    from ..protocols import Work
    from ..steering.directions import Derived, DirectionSettings
    from ..types import SentEdits

    class FoundVectors(Derived):
        vectors: torch.Tensor  # [layer, token, d]


def check_derivatives(network: Network) -> Work[None]:
    """Refuse at once what would be refused after a long calibration."""
    yield from run_pass(network, [[0]], Record())  # one token shows the dtype
    (yield from checked_derivatives(network)).require_exact()


def directions(
    network: Network,
    ids: list[int],
    tokens: list[int],
    layers: list[int],
    method: str,
    settings: DirectionSettings,
    edits: SentEdits,
) -> Work[FoundVectors]:
    """At the last token, through the edited layers."""
    carrier = method_named(network, method)
    loaded = yield from load_edits(network, edits)
    activations = yield from run_pass(network, [ids], Record(carrier.true_layers(layers)), loaded)
    direction = yield from direction_of(network, settings)
    vectors = yield from direction.vectors(tokens, Origin(activations, layers, carrier))
    return {**direction.derived(), "vectors": vectors}
