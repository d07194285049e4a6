"""Where a patch or a mean takes its values from."""

from __future__ import annotations

from ..backends.base import Backend
from ..context import warn
from ..edits import Ablate, Patch
from ..engine.passes.steps import Source
from ..errors import InputError
from ..support.selection import resolve_indices
from ..text import positions as places
from ..text.positions import Positions
from ..text.prompts import PromptLike
from .prompts import resolve_source
from .spans import Extent, Span, runs_past_prompt, within_prompt

FEW_FOR_A_MEAN = 5


def patch_source(edit: Patch, span: Span, extent: Extent, backend: Backend) -> tuple[Span, Source]:
    appended = extent.prompt.appended_ids()
    source, chosen = resolve_source(edit.source, backend, edit.source_position, appended)
    if chosen is not None:
        chosen = places.locate(chosen, source.prompt, backend.vocabulary)
    length, source_length = len(extent.prompt), len(source.prompt)

    def taken_at(positions: list[int]) -> Source:
        return {"ids": [source.ids], "positions": [positions], "pooled": False, "key": None}

    selection, is_open = edit.position, runs_past_prompt(edit.position, extent)
    if span.onward is not None or is_open:
        selection = -1 if isinstance(selection, str) and selection == "generated" else selection
        if chosen is not None or (not is_open and selection == -1):
            wanted = selection if chosen is None else chosen
            single = resolve_indices(wanted, source_length, "source position")
            if len(single) == 1:  # one value serves every position, the new ones too
                return span, taken_at(single)
        goes_on = extent.length > length
        span = (
            within_prompt(edit, extent, backend)
            if is_open and goes_on
            else Span([t for t in span.listed(length) if t < length])
        )
    if chosen is None and places.has_names(selection):
        chosen = places.pair(extent.prompt, selection, source.prompt, None, backend.vocabulary)[0]
        if places.UNPAIRED in chosen:
            raise places.unpaired(length, source_length)
    if chosen is None and length != source_length and places.depends_on_length(selection):
        raise places.unpaired(length, source_length)
    wanted = selection if chosen is None else chosen
    return span, taken_at(places.in_source(wanted, len(span.positions), source_length))


def mean_source(
    edit: Ablate, span: Span, extent: Extent, backend: Backend, can_pool: bool = True
) -> tuple[Span, Source]:
    given, appended = tuple(edit.mean or ()), extent.prompt.appended_ids()
    word = edit.position if isinstance(edit.position, str) else None
    selection: Positions
    if edit.pool:
        selection, is_pooled = "all", True
    elif word == "all" and edit.pool is None:
        warn(
            'A mean at position="all" pools all tokens, so it also removes what marks each '
            "position. Say pool=False for each position's own mean, or pool=True."
        )
        selection, is_pooled = "all", True
    elif word == "all":
        given, count = _lined_up(given, extent, can_pool)
        selection, is_pooled, span = slice(0, count), False, Span(list(range(count)))
    elif word == "generated":
        selection, is_pooled = -1, True
    else:
        if runs_past_prompt(edit.position, extent):
            span = within_prompt(edit, extent, backend)
        selection, is_pooled = edit.position, False
    found = extent.means.at(given, selection, appended)
    if not is_pooled and any(len(each) != len(span.positions) for each in found.positions):
        cause = "The mean's prompts do not each have the edit's number of positions"
        if edit.pool is not None:
            raise InputError(f"{cause}. Give prompts of one length, or pool=True.")
        warn(f"{cause}, so one mean is pooled over them. Give prompts of one length, or pool=True.")
        is_pooled = True
    key = f"{found.key} {is_pooled}"
    return span, {"ids": found.ids, "positions": found.positions, "pooled": is_pooled, "key": key}


def _lined_up(
    given: tuple[PromptLike, ...], extent: Extent, can_pool: bool
) -> tuple[tuple[PromptLike, ...], int]:
    """The prompts that give each position its own mean, and how many positions they serve."""
    lengths = list(map(len, extent.means.at(given, "all", extent.prompt.appended_ids()).ids))
    own = len(extent.prompt)
    fewest = FEW_FOR_A_MEAN if can_pool else 1  # a pooled mean would serve better than a poor one
    if len(set(lengths)) > 1 and lengths.count(own) >= fewest and extent.needed <= own:
        given = tuple(each for each, length in zip(given, lengths, strict=True) if length == own)
        lengths = [own]
        extent.means.backend.reporter.say_once(
            "The mean's prompts differ in length, so a prompt's means are over those of its own."
        )
        if len(given) < FEW_FOR_A_MEAN:
            warn(
                f"Fewer than {FEW_FOR_A_MEAN} of the mean's prompts are as long as an edited one, "
                "so its means say little. Give more of each length."
            )
    if min(lengths) < extent.needed:
        raise InputError(
            f"Position {min(lengths)} has no mean of its own, since a prompt of the mean ends "
            f"before it. Give prompts of {extent.needed} "
            f"tokens{', or pool=True' if can_pool else ''}."
        )
    count = min(*lengths, extent.length)
    warn_if_unedited(count, extent)
    if extent.generated_on is None and set(lengths) not in ({extent.length}, {own}):
        warn("A mean's prompts are longer than the edited one, and are lined up from their start.")
    return given, count


def warn_if_unedited(count: int, extent: Extent) -> None:
    if count < extent.length:
        warn(
            f"An edit of this generation has no values from position {count} on, which it never "
            'ran on, so that stays unedited. Read positions="generated".'
        )
