"""The edited model that a call studies: its edits also act on whatever is carried through it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..backends.base import Backend
from ..edits.base import Edit
from ..engine.types import Feature
from ..errors import InputError
from ..resolving.contrasts import at_first_difference
from ..resolving.edits import CompiledEdits
from ..resolving.prompts import Resolved, resolve
from ..resolving.sources import SourceFinder
from ..support.metrics import MetricLike, metric_name, require_fitting_target
from ..text.positions import Positions
from ..text.prompts import PromptLike
from ..text.targets import TargetLike
from .batching import prepare
from .operation import Checked, facts_of_edits
from .plan import Facts
from .targets import Pairing, pairing_of

NO_EDITS = CompiledEdits()


@dataclass(frozen=True, kw_only=True)
class FromSource:
    """The options that patching and paths share."""

    source: PromptLike | None = None
    target: TargetLike | None = None
    positions: Positions = "all"
    source_positions: Positions | None = None
    edits: Sequence[Edit] = ()
    metric: MetricLike | None = None


@dataclass(frozen=True)
class Studied(Checked):
    """The call's edits act on the prompt alone. A source has only those that it carries itself."""

    edits: CompiledEdits
    source_edits: CompiledEdits

    def facts(self) -> Facts:
        edits, of_source = self.edits, self.source_edits
        in_source = (each.followed_by(", in the source") for each in of_source.descriptions)
        both = CompiledEdits(
            edits.steps + of_source.steps,
            edits.functions + of_source.functions,
            (*edits.descriptions, *in_source),
        )
        through = {"through_edits": True} if edits.descriptions else {}
        return super().facts() | facts_of_edits(both) | through


def studied_edits(
    prompt: Resolved | None, backend: Backend, sources: SourceFinder, following: int = 0
) -> CompiledEdits:
    """``following`` tokens come after the prompt, as for ``prepare``."""
    if prompt is None or not (prompt.edits or prompt.generation):
        return NO_EDITS
    at_end = replace(prompt, positions=[len(prompt.prompt) - 1])
    edits = prepare(at_end, backend, sources, following).edits
    require_no_edges(edits, "this call")
    return edits


def with_its_source(
    given: PromptLike, options: FromSource, backend: Backend
) -> tuple[Resolved, Pairing]:
    """For patching and paths: the prompt, and its positions' counterparts in the source."""
    resolved = to_patch(given, options, backend)
    return resolved, pairing_of(resolved, backend, options.source_positions)


def to_patch(given: PromptLike, options: FromSource, backend: Backend) -> Resolved:
    """A prompt that has a source, and whose target is read at the last position."""
    resolved = resolve(
        given,
        backend,
        positions=options.positions,
        target=options.target,
        source=options.source,
        edits=options.edits,
    )
    resolved = at_first_difference(resolved, backend, reads_at_end=True)
    require_fitting_target(metric_name(options.metric), len(resolved.target) == 2)
    if resolved.source is None:
        raise InputError(
            "Patching takes from a source prompt. Give --source (source=), or a column of them."
        )
    return resolved


def needs_of_edits(entries: Iterable[Studied]) -> list[Feature]:
    return sorted(
        {need for each in entries for need in each.edits.needs() + each.source_edits.needs()}
    )


def require_no_edges(edits: CompiledEdits, what: str) -> None:
    if edits.has_edges():
        raise InputError(
            f"Under an edit of edges each receiver has an input of its own, and {what} follows one "
            "residual stream. Edit heads or MLPs, or use sweep, generate, read or score."
        )


def require_no_function(edits: CompiledEdits, what: str, fix: str) -> None:
    """For work on streams, which are rows of our own that a user's function cannot see."""
    if edits.functions:
        raise InputError(
            f"A function acts on the model's own pass, and {what} runs the layers on streams that "
            f"it cannot see. Write it with edits such as Ablate, Patch or Add, or {fix}."
        )


def batch_kinds(entries: Sequence[Studied], kinds: Iterable[int] | None = None) -> list[int]:
    """For ``by_length``. A prompt under a function is of a kind of its own, and so goes alone."""
    usual = [0] * len(entries) if kinds is None else list(kinds)
    return [
        -1 - index if entry.edits.functions or entry.source_edits.functions else usual[index]
        for index, entry in enumerate(entries)
    ]
