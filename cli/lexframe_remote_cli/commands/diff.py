"""lexframe diff"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError
from lexframe_remote.methods import DIFF_METHOD, resolve_method
from lexframe_remote.support.selection import RANKINGS, one_of

from ..command import without
from ..experiment import Experiment, ExperimentOptions, Portion, each_alone, made_by
from ..input_options import ABOUT_ANSWERS, InputOptions
from ..options import (
    Anchors,
    ChatOptions,
    Layers,
    ModelOptions,
    OnePrompt,
    check_indices,
    parse_order,
    require_file,
)
from ..output import Group, Output
from ..reading_options import AblationOptions, WordOptions


@dataclass
class OtherOptions:
    HEADING: ClassVar = "The other model"

    other: Annotated[
        str | None, Option(help="An alias, a Hub id or a folder. The default is --model.")
    ] = None
    adapter: Annotated[
        str | None, Option(help="In place of that, --model with this PEFT adapter.")
    ] = None
    other_revision: Annotated[str | None, Option(help="Its branch, tag or commit.")] = None
    other_remote: Annotated[
        bool | None,
        Option("--other-remote/--other-local", help="Where it runs. The default is as --model."),
    ] = None
    other_device: Annotated[str | None, Option(help="Such as cuda:1. The default is --device.")] = (
        None
    )
    other_calibration: Annotated[Path | None, Option(help="Its own calibration.")] = None
    other_lens: Annotated[list[Path] | None, Option(help="Its own lens. Repeatable.")] = None

    def __post_init__(self) -> None:
        of_its_own = (self.other, self.other_revision, self.other_remote)
        if self.adapter is None and all(each is None for each in of_its_own):
            raise InputError(
                "A diff needs a second model. Give --other, --other-revision or --adapter."
            )
        if self.adapter is not None and any(each is not None for each in of_its_own):
            raise InputError("An adapter is added to --model. Leave the other model's options out.")
        for path in filter(None, [self.other_calibration, *(self.other_lens or [])]):
            require_file(path)

    def open(self, where: ModelOptions) -> tuple[lfr.LexFrame, lfr.LexFrame]:
        """Both frames. The other has the first one's options, but for what is its own."""
        is_remote = where.remote if self.other_remote is None else self.other_remote
        own = replace(
            where,
            model=self.other or where.model,
            revision=self.other_revision or (None if self.other else where.revision),
            remote=is_remote,
            device=self.other_device or (None if is_remote else where.device),
            calibration=self.other_calibration,
            lens=self.other_lens,
        )
        if self.adapter is None:
            return where.open(), own.open()
        if where.remote:
            raise InputError("An adapter runs on this machine alone. Leave --remote out.")
        from lexframe_remote.backends.unadapted import add_adapter

        adapted = own.open()
        add_adapter(adapted._backend, self.adapter)
        frame = adapted.without_adapter()
        if where.calibration:
            frame.use_calibration(where.calibration)
        for lens in where.lens or []:
            frame.use_lens(lens)
        return frame, adapted


@without("source_column", "only_correct", *ABOUT_ANSWERS)
def diff(
    second: OtherOptions,
    words: WordOptions,
    ablating: AblationOptions,
    given: InputOptions,
    chatting: ChatOptions,
    many: ExperimentOptions,
    output: Output,
    where: ModelOptions,
    prompt: OnePrompt = None,
    method: Annotated[
        str | None, Option(help=f"How each model reads. The default is {DIFF_METHOD}.")
    ] = None,
    order: Annotated[str | None, Option(help="In place of a method: 0, 1, 2, .. or inf.")] = None,
    anchors: Anchors = None,
    layers: Layers = None,
    positions: Annotated[str | None, Option(help="Such as -1 (the default), 2:5 or all.")] = None,
    top_k: Annotated[int, Option(min=1, help="Rising and falling tokens for each state.")] = 5,
    rank_by: Annotated[
        str | None, Option(help="The change in probability, or (with --input) log_probability.")
    ] = None,
    recovered: Annotated[bool, Option(help="Patch in the other's states, layer by layer.")] = True,
) -> None:
    """Show where two models differ, such as a model and its fine-tune, and in which tokens."""
    check_indices(layers, "layer")
    check_indices(positions, "position")
    if many.only_correct:
        raise InputError("A diff has no answer that could be right. Leave --only-correct out.")
    # Over many prompts, probability lists the commonest words, whatever the model was tuned on.
    rank_by = rank_by or ("probability" if given.input is None else "log_probability")
    options = words.chosen_words() | {
        "method": resolve_method(method, parse_order(order), default=DIFF_METHOD),
        "anchors": anchors,
        "layers": layers,
        "positions": given.positions(positions, -1),
        "top_k": top_k,
        "rank_by": one_of(rank_by, RANKINGS, "ranking"),
        "recovered": recovered,
        "edits": ablating.edits(-1),
    }
    prompts = given.prompts(prompt, chatting, [])
    settings = (options, second.other, second.other_revision, second.other_remote, second.adapter)
    experiment = DiffExperiment(many, given, chatting, where, output, "diff", settings, second)

    def groups_from(frame: lfr.LexFrame, portion: Portion) -> Iterator[Group]:
        if given.input is None:
            return iter([Group([frame.diff(experiment.other, prompts[0], **options)])])
        return each_alone("diff", given, prompts, other=experiment.other, **options)(frame, portion)

    experiment.run(prompts, groups_from)


@dataclass
class DiffExperiment(Experiment):
    """A run that also depends on the other model, which is opened with the first."""

    second: OtherOptions

    def _open(self) -> lfr.LexFrame:
        frame, self.other = self.second.open(self.where)
        return frame

    def _made_with(self, frame: lfr.LexFrame, prompts: list[Any]) -> dict[str, str]:
        of_other = made_by(self.other, self.where.dtype, self.second.other_calibration)
        return super()._made_with(frame, prompts) | {
            f"other {name}": value for name, value in of_other.items()
        }
