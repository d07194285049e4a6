"""A run over one prompt or a file of them, which can be resumed and summarised."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from .input_options import InputOptions
from .journal import Journal
from .options import ChatOptions, ModelOptions
from .output import Group, Output

if TYPE_CHECKING:
    from lexframe_remote.edits.base import Edit
    from lexframe_remote.results.base import Result
    from lexframe_remote.results.summarising import Summariser


@dataclass
class ExperimentOptions:
    HEADING: ClassVar = "Summaries of a file"

    summary: Annotated[
        bool, Option("--summary", help="Means and 95% intervals over the prompts.")
    ] = False
    group_by: Annotated[str | None, Option(help="Also summarise each value of this column.")] = None
    only_correct: Annotated[
        bool, Option("--only-correct", help="Only those that the unedited model gets right.")
    ] = False
    summary_csv: Annotated[Path | None, Option(help="Write the summary as a tidy table.")] = None
    resume: Annotated[bool, Option("--resume", help="Go on from where this run was stopped.")] = (
        False
    )

    def __post_init__(self) -> None:
        self.summary = bool(self.summary or self.group_by or self.only_correct or self.summary_csv)


@dataclass
class Experiment:
    """``settings`` is whatever else decides the results."""

    options: ExperimentOptions
    source: InputOptions
    chatting: ChatOptions
    where: ModelOptions
    output: Output
    operation: str
    settings: Any

    def run(
        self,
        prompts: list[Any],
        groups_from: Callable[[lfr.LexFrame, int], Iterator[Group]],
        top_k: int = 1,
        groups_each: int = 1,
    ) -> None:
        """``groups_from(frame, start)`` gives the prompts' groups of results, from that one on."""
        from lexframe_remote.datasets.fields import cell_of
        from lexframe_remote.results.summarising import Summariser

        options, summariser = self.options, None
        if self.source.input is None and (options.summary or options.resume):
            raise InputError("--summary and --resume are for many prompts. Give --input FILE.")
        for prompt in prompts if options.group_by is not None else ():
            cell_of(prompt.columns, str(options.group_by), f"--group-by: {prompt.origin}")
        if options.summary and getattr(self.output, "plot_kind", None):
            raise InputError("A summary has one picture. Leave --plot-kind out.")
        if options.summary:
            summariser = Summariser(options.group_by, options.only_correct)
        frame = self.where.open()
        self.source.warn_of_numbers(prompts, frame)
        checked = groups_from(frame, 0)  # every row, before the weights are loaded
        if len(prompts) == 1 and not (groups_each > 1 and self.source.input):
            self._write(checked, groups_each > 1, top_k, summariser)
        else:
            settings = self._settings(frame, prompts)
            with Journal(self._name(), settings, options.resume, self.where.quiet) as journal:
                groups = journal.continued(lambda start: groups_from(frame, start))
                self._write(groups, True, top_k, summariser)
        self.chatting.tell_of_template(frame, prompts, self.where.quiet)

    def _write(
        self, groups: Iterator[Group], several: bool, top_k: int, summariser: Summariser | None
    ) -> None:
        self.output.stream(groups, several, top_k, summariser)
        if summariser:
            self.output.show_summary(summariser.summary(), self.options.summary_csv)

    def _name(self) -> list[str]:
        """A run is known by its operation and the files that it writes, or else reads."""
        paths = [*self.output.files(), *filter(None, [self.options.summary_csv])]
        known = paths or [self.source.input or Path()]
        return [self.operation, *sorted(str(path.expanduser().resolve()) for path in known)]

    def _settings(self, frame: lfr.LexFrame, prompts: list[Any]) -> list[Any]:
        from lexframe_remote.support.records import spelt_out

        where = replace(self.where, quiet=False, timeout=None, force=False)
        fitted = [where.calibration and frame.calibration.fingerprint, frame.fingerprint]
        fitted += [frame.lens(kind).fingerprint for kind in sorted(frame._supplier.lenses)]
        return [
            spelt_out((self.settings, self.chatting, replace(self.source, input=Path()), where)),
            fitted,
            lfr.__version__,
            *map(spelt_out, prompts),
        ]


def each_alone(
    operation: str, source: InputOptions, prompts: list[Any], /, **options: Any
) -> Callable[[lfr.LexFrame, int], Iterator[Group]]:
    """For an operation with one result a prompt."""

    def groups_from(frame: lfr.LexFrame, start: int) -> Iterator[Group]:
        if source.input is None:
            return iter([Group([getattr(frame, operation)(prompts[0], **options)])])
        results = frame.stream(
            operation, prompts, start=start, skip_bad=source.skip_bad_rows, **options
        )
        return (Group([result]) for result in results)

    return groups_from


def with_its_before(before: Result, after: Result) -> Group:
    """Of two comparisons, without the edits and with them."""
    whole = before.to_json()
    unedited = {key: whole[key] for key in ("readings", "output")}
    return Group([before, after], {"before": unedited}, before)


def before_and_after(
    operation: str,
    source: InputOptions,
    prompts: list[Any],
    edits: list[Edit],
    options: dict[str, Any],
    shows_before: bool,
) -> Callable[[lfr.LexFrame, int], Iterator[Group]]:
    """Each prompt without the edits and with them. A bad row is skipped for both."""

    def paired(plain: Group, edited: Group) -> Group:
        (before,), (after,) = plain.results, edited.results
        return with_its_before(before, after) if shows_before else Group([after], before=before)

    def groups_from(frame: lfr.LexFrame, start: int) -> Iterator[Group]:
        usable = prompts
        if source.skip_bad_rows:
            from lexframe_remote.operations.streams import Prompts

            edited = frame._operation(operation, {**options, "edits": edits})
            usable = Prompts(edited, prompts, skips=True).usable()
        after = each_alone(operation, source, usable, edits=edits, **options)(frame, start)
        return map(paired, each_alone(operation, source, usable, **options)(frame, start), after)

    return groups_from
