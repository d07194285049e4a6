"""A token's two directions at a state: its readout and its basis vector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np

from ..backends.base import Backend, task
from ..engine.programs.directions import directions
from ..engine.types import Direction, Solver
from ..errors import InputError
from ..fitting.settings import resolve_settings
from ..fitting.supply import Supplier
from ..methods import Anchors, Order, require_transport, resolve_method
from ..resolving.prompts import listed_tokens, resolve
from ..results.vectors import Directions
from ..support.selection import SOLVERS, Indices, one_of, resolve_index, resolve_layers
from ..text.positions import At
from ..text.prompts import PromptLike
from ..text.tokens import Token
from .operation import Checked, Operation
from .plan import Outcome, Plan, as_asked, numbers
from .spelling import spelling_checks

if TYPE_CHECKING:
    from ..engine.programs.directions import Derived, Gram, Vectors

# Past this width, sending the Gram matrix's inverse costs more than the server's making it.
WIDEST_TRAVELLING_GRAM = 1024


@dataclass(frozen=True)
class ReadoutOptions:
    """The gradient of each token's coefficient with respect to the state."""

    tokens: Sequence[Token]
    _: KW_ONLY
    layers: Indices | None = None
    order: Order = None
    method: str | None = None
    position: int | At = -1
    anchors: Anchors = None
    DIRECTION: ClassVar[Direction] = "readout"

    def chosen_solver(self) -> Solver | None:
        return None


@dataclass(frozen=True, kw_only=True)
class BasisOptions(ReadoutOptions):
    """The move that raises a token's coefficient by one, and the others' least."""

    solver: Solver = "exact"
    DIRECTION: ClassVar[Direction] = "basis"

    def chosen_solver(self) -> Solver | None:
        return one_of(self.solver, SOLVERS, "solver")


@dataclass(frozen=True)
class FisherOptions(ReadoutOptions):
    """The first direction of ``steer(direction="fisher")``, for many tokens at once."""

    DIRECTION: ClassVar[Direction] = "fisher"


Chosen = TypeVar("Chosen", bound=ReadoutOptions)


class FindDirections(Operation[Chosen, PromptLike, Checked, "Vectors", Directions]):
    kind = "directions"

    def check_options(self, options: Chosen) -> None:
        self.method = require_transport(resolve_method(options.method, options.order), "directions")
        self.settings = resolve_settings(self.backend, [self.method], anchors=options.anchors)
        self.layers = resolve_layers(options.layers, self.backend.depth)
        self.solver, self.tokens = options.chosen_solver(), listed_tokens(options.tokens)

    def check(self, given: PromptLike) -> Checked:
        resolved = resolve(given, self.backend, positions=self.options.position)
        tokens = list(map(resolved.spell, self.tokens))
        if any(len(token.ids) > 1 for token in tokens):
            raise InputError("A direction is of one token, not of a set. List the set's tokens.")
        if not tokens:
            raise InputError("No token is given. Give at least one.")
        return Checked(resolved, tokens, 0)

    def plan(self, entries: list[Checked]) -> Plan[Vectors]:
        resolved, gram = entries[0].resolved, GramKeeper(self.backend, self.solver)
        ids, here = [token.ids[0] for token in entries[0].tokens], resolved.position
        work = task(
            directions,
            ids=resolved.ids[: here + 1],
            tokens=ids,
            layers=sorted(set(self.layers)),
            method=self.method,
            direction=self.options.DIRECTION,
            solver=self.solver,
            gram=gram.known(),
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
            {"fields": fields, "method": self.method, "defined": defined},
            self.settings,
            self.layers,
            ["derivatives"],
            spelling_checks([(resolved, here, self.tokens)]),
            gram.keep,
        )

    @staticmethod
    def assemble(outcome: Outcome[Vectors]) -> list[Directions]:
        (answer,), fields = outcome.answers, outcome.facts["fields"]
        vectors = numbers(answer["vectors"])[as_asked(fields["layers"])]
        vectors[~np.array(outcome.facts["defined"])] = np.nan
        info = outcome.info(derivatives=answer["derivatives"])
        tokens = outcome.vocabulary.texts(fields["ids"])
        return [Directions(info=info, tokens=tokens, vectors=vectors, **fields)]


class Readout(FindDirections[ReadoutOptions]):
    pass


class Basis(FindDirections[BasisOptions]):
    pass


class Fisher(FindDirections[FisherOptions]):
    pass


class GramKeeper:
    """A basis needs the inverse of the unembedding's Gram matrix, which is made once."""

    def __init__(self, backend: Backend, solver: Solver | None) -> None:
        self.backend, self.key = backend, backend.identity().key() if solver else ""

    def known(self) -> Gram:
        is_wanted = not self.backend.is_remote or self.backend.width <= WIDEST_TRAVELLING_GRAM
        return {"inverse": self.backend.gram_inverse.get(self.key), "is_wanted": is_wanted}

    def keep(self, answers: Sequence[Derived]) -> None:
        if "gram_inverse" in answers[0]:
            self.backend.gram_inverse = {self.key: answers[0].pop("gram_inverse")}


def defined_layer(supplier: Supplier, layer: int, method: str) -> int:
    found = resolve_index(layer, supplier.backend.depth + 1, "layer")
    if not supplier.defined_layers(method, [found])[0]:
        raise InputError(f"The {method} lens has no map for layer {found}. Choose another layer.")
    return found
