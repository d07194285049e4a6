"""A token's two directions at a state: its readout and its basis vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from ..backends.base import Backend, task
from ..directions import DIRECTIONS, DirectionName
from ..edits.base import Edit
from ..engine.programs.directions import directions
from ..engine.steering import directions as engine_directions
from ..engine.types import Solver
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..fitting.supply import Supplier
from ..methods import Anchors, Order, method_named, require_transport, resolve_method
from ..resolving.prompts import listed_tokens, resolve
from ..results.vectors import Directions
from ..support.selection import SOLVERS, Indices, one_of, resolve_index, resolve_layers
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.tokens import Token
from .operation import Operation
from .plan import Outcome, Plan, as_asked, numbers
from .spelling import spelling_checks
from .studied import NO_EDITS, Studied, needs_of_edits, require_no_function, studied_edits

if TYPE_CHECKING:
    from ..engine.programs.directions import FoundVectors
    from ..engine.steering.directions import Derived, DirectionSettings

# Past this width, sending the Gram matrix's inverse costs more than the server's making it.
WIDEST_TRAVELLING_GRAM = 1024


@dataclass(frozen=True)
class ReadoutOptions:
    """The gradient of each token's coefficient with respect to the state. Gives ``Directions``.

    The prefix is held fixed.

    Args:
        tokens: Single tokens, as ids or strings. A set of tokens is refused.
    """

    tokens: Sequence[Token]
    _: KW_ONLY
    layers: Indices | None = None
    order: Order = None
    method: str | None = None
    position: int | At = -1
    anchors: Anchors = None
    edits: Sequence[Edit] = ()
    DIRECTION: ClassVar[DirectionName] = "readout"

    def chosen_solver(self) -> Solver | None:
        return None


@dataclass(frozen=True, kw_only=True)
class BasisOptions(ReadoutOptions):
    """The move that raises a token's coefficient by one and the others least. Gives ``Directions``.

    Args:
        tokens: Single tokens, as ids or strings. A set of tokens is refused.
        solver: "exact", or "lsmr", which takes 30 steps in float32 as the authors' package does,
            and gives a different vector.
    """

    solver: Solver = "exact"
    DIRECTION: ClassVar[DirectionName] = "basis"

    def chosen_solver(self) -> Solver | None:
        return one_of(self.solver, SOLVERS, "solver")


@dataclass(frozen=True)
class FisherOptions(ReadoutOptions):
    """The first direction of ``steer(direction="fisher")``, for many tokens at once."""

    DIRECTION: ClassVar[DirectionName] = "fisher"


Chosen = TypeVar("Chosen", bound=ReadoutOptions)


class FindDirections(Operation[Chosen, PromptLike, Studied, "FoundVectors", Directions]):
    kind = "directions"

    def check_options(self, options: Chosen) -> None:
        self.method = require_transport(resolve_method(options.method, options.order), "directions")
        self.settings = resolve_settings(self.backend, [self.method], anchors=options.anchors)
        self.layers = resolve_layers(options.layers, self.backend.depth)
        self.solver, self.tokens = options.chosen_solver(), listed_tokens(options.tokens)

    def check(self, given: PromptLike) -> Studied:
        resolved = resolve(
            given, self.backend, positions=self.options.position, edits=self.options.edits
        )
        tokens = list(map(resolved.spell, self.tokens))
        if any(len(token.ids) > 1 for token in tokens):
            raise InputError("A direction is of one token, not of a set. List the set's tokens.")
        if not tokens:
            raise InputError("No token is given. Give at least one.")
        edits = studied_edits(resolved, self.backend, self.sources)
        if method_named(self.method).responds:
            require_no_function(edits, "a derivative", "choose a lens as the method")
        return Studied(resolved, tokens, 0, edits, NO_EDITS)

    def plan(self, entries: list[Studied]) -> Plan[FoundVectors]:
        resolved = entries[0].resolved
        direction = ChosenDirection(self.backend, self.options.DIRECTION, self.solver)
        ids, here = [token.ids[0] for token in entries[0].tokens], resolved.position
        work = task(
            directions,
            ids=resolved.ids[: here + 1],
            tokens=ids,
            layers=sorted(set(self.layers)),
            method=self.method,
            settings=direction.settings(),
            edits=entries[0].edits.sent(),
        )
        fields = {
            "prompt": resolved.prompt,
            "position": here,
            "kind": self.options.DIRECTION,
            "solver": self.solver,
            "layers": self.layers,
            "ids": ids,
        }
        defined = self.supplier.defined_layers(self.method, self.layers)
        return Plan(
            [work.sized(here + 1)],
            {
                "fields": fields,
                "method": self.method,
                "defined": defined,
                "prompt": entries[0].facts(),
            },
            self.settings,
            self.layers,
            ["derivatives", *needs_of_edits(entries)],
            spelling_checks([(resolved, here, self.tokens)]),
            direction.keep,
        )

    @staticmethod
    def assemble(outcome: Outcome[FoundVectors]) -> list[Directions]:
        (answer,), fields = outcome.answers, outcome.facts["fields"]
        vectors = numbers(answer["vectors"])[as_asked(fields["layers"])]
        vectors[~np.array(outcome.facts["defined"])] = np.nan
        info = outcome.info(outcome.facts.get("prompt"), derivatives=answer["derivatives"])
        tokens = outcome.vocabulary.texts(fields["ids"])
        return [Directions(info=info, tokens=tokens, vectors=vectors, **fields)]


class Readout(FindDirections[ReadoutOptions]):
    pass


class Basis(FindDirections[BasisOptions]):
    pass


class Fisher(FindDirections[FisherOptions]):
    pass


class ChosenDirection:
    """A basis needs the inverse of the unembedding's Gram matrix, which is made once and kept."""

    def __init__(self, backend: Backend, name: DirectionName, solver: Solver | None) -> None:
        self.backend = backend
        self.row = DIRECTIONS[name]
        self.solver = solver
        self.key = backend.identity().key() if self.row.has_solver else ""

    def settings(self) -> DirectionSettings:
        return {
            "found_by": getattr(engine_directions, self.row.found_by),
            "solver": self.solver,
            "gram_inverse": self.backend.gram_inverse.get(self.key),
            "wants_gram": not self.backend.is_remote
            or self.backend.width <= WIDEST_TRAVELLING_GRAM,
        }

    def keep(self, answers: Sequence[Derived]) -> None:
        if "gram_inverse" in answers[0]:
            self.backend.gram_inverse = {self.key: answers[0].pop("gram_inverse")}


def defined_layer(supplier: Supplier, layer: int, method: str) -> int:
    found = resolve_index(layer, supplier.backend.depth + 1, "layer")
    if not supplier.defined_layers(method, [found])[0]:
        raise InputError(f"The {method} lens has no map for layer {found}. Choose another layer.")
    return found
