"""Where a patch or a mean takes its values from."""

from __future__ import annotations

from collections.abc import Sequence

from ..backends.base import Backend
from ..context import warn
from ..edits.extent import Extent, Span
from ..engine.edits.steps import Step
from ..engine.types import ValueSource
from ..errors import InputError
from ..support.selection import resolve_indices
from ..support.storage import digest
from ..text import positions as places
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .means import Means, source_of
from .others import OtherModel
from .prompts import resolve_source

FEW_FOR_A_MEAN = 5


class SourceFinder:
    """The ``Sources`` of one call. A mean's prompts are checked once, however many it serves."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.means = Means(backend)
        self._others: dict[object, OtherModel] = {}

    def of_patch(
        self,
        extent: Extent,
        source: PromptLike | None,
        position: Positions,
        source_position: Positions | None,
    ) -> tuple[Span, ValueSource]:
        span, vocabulary = extent.span(position), self.backend.vocabulary
        other, chosen = resolve_source(
            source, self.backend, source_position, extent.prompt.appended_ids()
        )
        if chosen is not None:
            chosen = places.locate(chosen, other.prompt, vocabulary)
        length, source_length = len(extent.prompt), len(other.prompt)

        selection, is_open = position, extent.runs_past_prompt(position)
        if span.onward is not None or is_open:
            selection = -1 if isinstance(selection, str) and selection == "generated" else selection
            if chosen is not None or (not is_open and selection == -1):
                wanted = selection if chosen is None else chosen
                single = resolve_indices(wanted, source_length, "source position")
                if len(single) == 1:  # one value serves every position, the new ones too
                    return span, source_of([other.ids], [single])
            if is_open and extent.length > length:
                span = extent.within_prompt(position, "Patch")
            else:
                span = Span([t for t in span.listed(length) if t < length])
        if chosen is None and places.has_names(selection):
            chosen = places.pair(extent.prompt, selection, other.prompt, None, vocabulary)[0]
            if places.UNPAIRED in chosen:
                raise places.unpaired(length, source_length)
        if chosen is None and length != source_length and places.depends_on_length(selection):
            raise places.unpaired(length, source_length)
        wanted = selection if chosen is None else chosen
        return span, source_of(
            [other.ids], [places.in_source(wanted, len(span.positions), source_length)]
        )

    def from_other_model(self, frame: object, step: Step) -> Step:
        if frame not in self._others:
            self._others[frame] = OtherModel(self.backend, frame)
        other, source, at = self._others[frame], step.source, step.at
        assert source is not None
        other.require_readable(source["ids"][0])
        if at["head"] is not None or at["part"] == "neurons":
            other.require_same_units(at["layer"], "neuron" if at["head"] is None else "head")
        names = [digest([other.identity, name]) for name in source["names"]]
        lent = {"origin": other.identity, "lender": other.backend}
        return step.replaced(source={**source, "names": names, "key": digest(names), **lent})

    def of_mean(
        self,
        extent: Extent,
        mean: Sequence[PromptLike],
        position: Positions,
        pool: bool | str | None,
        can_pool: bool = True,
    ) -> tuple[Span, ValueSource]:
        span, given = extent.span(position), tuple(mean)
        word = position if isinstance(position, str) else None
        selection: Positions
        if word == "all" and pool is None:
            warn(
                'A mean at position="all" pools all tokens, so it also removes what marks each '
                "position. Say pool=False for each position's own mean, or pool=True."
            )
        if isinstance(pool, str):
            selection, is_pooled = pool, True
        elif pool or (word == "all" and pool is None):
            selection, is_pooled = "all", True
        elif word == "all":
            given, count = self._lined_up(given, extent, can_pool)
            selection, is_pooled, span = slice(0, count), False, Span(list(range(count)))
        elif word == "generated":
            selection, is_pooled = -1, True
        else:
            if extent.runs_past_prompt(position):
                span = extent.within_prompt(position, "Ablate")
            selection, is_pooled = position, False
        found = self.means.at(given, selection, extent.prompt.appended_ids())
        if not is_pooled and any(len(each) != len(span.positions) for each in found.positions):
            cause = "The mean's prompts do not each have the edit's number of positions"
            if pool is not None:
                raise InputError(f"{cause}. Give prompts of one length, or pool=True.")
            warn(
                f"{cause}, so one mean is pooled over them. Give prompts of one length, or "
                "pool=True."
            )
            is_pooled = True
        return span, found.pooled if is_pooled else found.by_position

    def _lined_up(
        self, given: tuple[PromptLike, ...], extent: Extent, can_pool: bool
    ) -> tuple[tuple[PromptLike, ...], int]:
        """The prompts that give each position its own mean, and how many positions they serve."""
        lengths = list(map(len, self.means.at(given, "all", extent.prompt.appended_ids()).ids))
        own = len(extent.prompt)
        # A pooled mean would serve better than a poor one.
        fewest = FEW_FOR_A_MEAN if can_pool else 1
        if len(set(lengths)) > 1 and lengths.count(own) >= fewest and extent.needed <= own:
            given = tuple(
                each for each, length in zip(given, lengths, strict=True) if length == own
            )
            lengths = [own]
            self.backend.reporter.say_once(
                "The mean's prompts differ in length, so a prompt's means are over those of its "
                "own."
            )
            if len(given) < FEW_FOR_A_MEAN:
                warn(
                    f"Fewer than {FEW_FOR_A_MEAN} of the mean's prompts are as long as an edited "
                    "one, so its means say little. Give more of each length."
                )
        if min(lengths) < extent.needed:
            raise InputError(
                f"Position {min(lengths)} has no mean of its own, since a prompt of the mean ends "
                f"before it. Give prompts of {extent.needed} "
                f"tokens{', or pool=True' if can_pool else ''}."
            )
        count = min(*lengths, extent.length)
        extent.warn_if_unedited(count)
        if extent.generated_on is None and set(lengths) not in ({extent.length}, {own}):
            warn(
                "A mean's prompts are longer than the edited one, and are lined up from their "
                "start."
            )
        return given, count
