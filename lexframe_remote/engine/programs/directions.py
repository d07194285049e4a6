"""Tokens' directions at a state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ..derivatives.backward import source_names
from ..derivatives.choice import checked_backward
from ..derivatives.differences import TOO_COARSE, require_derivative
from ..derivatives.vocabulary import TokenDirections
from ..network import Network
from ..passes.activations import Activations
from ..passes.observing import wanted_pass
from ..transport.methods import Method, method_named

if TYPE_CHECKING:
    from typing import NotRequired, TypedDict

    from ..types import Direction, Solver, Work

    class Gram(TypedDict):
        """The inverse of the unembedding's Gram matrix, if known, and whether to return it."""

        inverse: torch.Tensor | None
        is_wanted: bool

    class Derived(TypedDict):
        derivatives: list[str]
        gram_inverse: NotRequired[torch.Tensor]

    class Vectors(Derived):
        vectors: torch.Tensor  # [layer, token, d]


def check_derivatives(network: Network) -> Work[None]:
    """Refuse at once what would be refused after a long calibration."""
    yield wanted_pass([[0]], [])  # one token shows the dtype
    backward = yield from checked_backward(network)
    require_derivative(backward is not None or network.dtype.itemsize >= 4, TOO_COARSE)


def directions(
    network: Network,
    ids: list[int],
    tokens: list[int],
    layers: list[int],
    method: str,
    direction: Direction,
    solver: Solver | None,
    gram: Gram,
) -> Work[Vectors]:
    """At the last token. Only a basis has a solver."""
    carrier = method_named(network, method)
    activations = yield wanted_pass([ids], carrier.true_layers(layers))
    found = yield from token_directions(network, tokens, direction, gram)
    vectors = yield from vectors_of(found, activations, layers, carrier, direction, solver)
    return {**how_derived(found, gram), "vectors": vectors}


def token_directions(
    network: Network, tokens: list[int], direction: Direction, gram: Gram
) -> Work[TokenDirections]:
    backward = yield from checked_backward(network)
    return TokenDirections(network, backward, tokens, gram["inverse"], direction == "basis")


def vectors_of(
    found: TokenDirections,
    activations: Activations,
    layers: list[int],
    method: Method,
    direction: Direction,
    solver: Solver | None,
) -> Work[torch.Tensor]:
    where = (activations, layers, len(activations.sequences[0]) - 1, method)
    if solver is not None:
        return found.basis(*where, solver)
    return found.fisher(*where) if direction == "fisher" else found.readouts(*where)


def how_derived(found: TokenDirections, gram: Gram) -> Derived:
    derived: Derived = {"derivatives": source_names(found.backward)}
    if gram["is_wanted"] and gram["inverse"] is None and found.gram_inverse is not None:
        derived["gram_inverse"] = found.gram_inverse
    return derived
