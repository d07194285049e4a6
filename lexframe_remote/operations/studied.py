"""The edited model that attribution, patching, paths, the ledger and attention study."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..backends.base import Backend
from ..edits import Edit, TargetLike
from ..engine.passes.steps import EditStep
from ..engine.types import Feature
from ..errors import InputError
from ..models.routes import route_of
from ..resolving.contrasts import at_first_difference
from ..resolving.edits import CompiledEdits
from ..resolving.means import Means
from ..resolving.prompts import Resolved, resolve
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .batching import prepare
from .operation import Checked, facts_of_edits
from .plan import Facts
from .targets import Pairing, pairing_of

NO_EDITS = CompiledEdits([], [], ())


@dataclass(frozen=True, kw_only=True)
class FromSource:
    """The options that patching and paths share."""

    source: PromptLike | None = None
    target: TargetLike | None = None
    positions: Positions = "all"
    source_positions: Positions | None = None
    edits: Sequence[Edit] = ()


@dataclass(frozen=True)
class Studied(Checked):
    """The call's edits act on the prompt alone. A source has only those that it carries itself."""

    edits: CompiledEdits
    source_edits: CompiledEdits

    def facts(self) -> Facts:
        of_source = tuple(f"{each}, in the source" for each in self.source_edits.descriptions)
        both = replace(self.edits, steps=self.edits.steps + self.source_edits.steps)
        edits = {"edits": self.edits.descriptions + of_source}
        return super().facts() | facts_of_edits(both) | edits


def studied_edits(prompt: Resolved | None, backend: Backend, means: Means) -> CompiledEdits:
    if prompt is None or not (prompt.edits or prompt.generation):
        return NO_EDITS
    edits = prepare(replace(prompt, positions=[len(prompt.prompt) - 1]), backend, means).edits
    if edits.functions or any(step["kind"] == "unread" for step in edits.steps):
        raise InputError(
            "This call applies its edits to many changed passes, which a function or an ablation "
            "of sources cannot follow. Use the other edits, such as Mask, or use sweep."
        )
    return edits


def with_its_source(
    given: PromptLike, options: FromSource, backend: Backend
) -> tuple[Resolved, Pairing]:
    """For patching and paths, whose target is read at the last position."""
    resolved = resolve(
        given,
        backend,
        positions=options.positions,
        target=options.target,
        source=options.source,
        edits=options.edits,
    )
    resolved = at_first_difference(resolved, backend, reads_at_end=True)
    if resolved.source is None:
        raise InputError(
            "Patching takes from a source prompt. Give --source (source=), or a column of them."
        )
    return resolved, pairing_of(resolved, backend, options.source_positions)


def steps_of_batch(edits: Iterable[CompiledEdits]) -> list[EditStep]:
    return [step for index, each in enumerate(edits) for step in each.for_sequence(index)]


def needs_of_edits(entries: Iterable[Studied]) -> list[Feature]:
    return sorted(
        {need for each in entries for need in each.edits.needs() + each.source_edits.needs()}
    )


def require_carried(edits: CompiledEdits, backend: Backend, what: str, fix: str) -> None:
    """For work that carries streams through the edited layers."""
    is_above_embedding = any(step["place"]["layer"] > 0 for step in edits.steps)
    if is_above_embedding and not route_of(backend.architecture).carries_edits:
        raise InputError(
            f"On the general route, {what} can follow only edits of the embedding, since a "
            f"stream there cannot reach into the model's layers. {fix}"
        )
