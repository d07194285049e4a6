"""A run over one prompt or a file of them, which can be resumed and summarised."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError

from .input_options import InputOptions
from .interrupts import uninterrupted
from .options import ModelOptions
from .output import Group, Output

SECONDS_BETWEEN_SAVES = 2.0


@dataclass
class ExperimentOptions:
    summary: Annotated[
        bool, Option("--summary", help="Means and 95% intervals over the prompts.")
    ] = False
    group_by: Annotated[str | None, Option(help="Also summarise each value of this column.")] = None
    only_correct: Annotated[
        bool, Option("--only-correct", help="Summarise the prompts that the model gets right.")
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
    where: ModelOptions
    output: Output
    settings: Any

    def run(
        self,
        prompts: list[Any],
        groups_from: Callable[[lfr.LexFrame, int], Iterator[Group]],
        top_k: int = 1,
    ) -> None:
        """``groups_from(frame, start)`` gives each prompt's results, from that one on."""
        from lexframe_remote.results.summary import Summariser

        options, summariser = self.options, None
        if self.source.input is None and (options.summary or options.resume):
            raise InputError("--summary and --resume are for many prompts. Give --input FILE.")
        if options.group_by is not None and options.group_by not in prompts[0].columns:
            raise InputError(f"There is no column {options.group_by!r}. Check --group-by.")
        if options.summary and getattr(self.output, "plot_kind", None):
            raise InputError("A summary has one picture. Leave --plot-kind out.")
        if options.summary:
            summariser = Summariser(options.group_by, options.only_correct)
        frame = self.where.open()
        self.source.warn_of_numbers(prompts, frame)
        checked = groups_from(frame, 0)  # every row, before the weights are loaded
        if len(prompts) == 1:
            self._write(checked, False, top_k, summariser)
            return
        with Journal(
            self._name(), self._settings(frame, prompts), options.resume, self.where.quiet
        ) as journal:
            groups = journal.continued(lambda start: groups_from(frame, start))
            self._write(groups, True, top_k, summariser)

    def _write(self, groups: Iterator[Group], several: bool, top_k: int, summariser: Any) -> None:
        self.output.stream(groups, several, top_k, summariser)
        if summariser:
            self.output.show_summary(summariser.summary(), self.options.summary_csv)

    def _name(self) -> Any:
        """A run is known by the files that it writes, or without any by what it reads."""
        paths = [*self.output.files(), *filter(None, [self.options.summary_csv])]
        known = paths or [self.source.input or Path()]
        return sorted(str(path.expanduser().resolve()) for path in known)

    def _settings(self, frame: lfr.LexFrame, prompts: list[Any]) -> Any:
        where = replace(self.where, quiet=False, timeout=None, force=False)
        fitted = [where.calibration and frame.calibration.fingerprint, frame.fingerprint]
        return [
            repr((self.settings, replace(self.source, input=Path()), where)),
            fitted,
            lfr.__version__,
            *map(repr, prompts),
        ]


class Journal:
    """The finished results of a run, in the cache until it ends."""

    def __init__(self, name: Any, settings: Any, resumes: bool, quiet: bool) -> None:
        from lexframe_remote.support import cache, progress, storage

        self.folder = cache.place("runs", storage.digest(name))
        self.prefix, self.resumes = storage.digest(settings), resumes
        self.reporter = progress.Reporter(not quiet)
        self.lock = cache.locked(self.folder, self.reporter)
        self.count = 0
        self.unsaved: list[Any] = []

    def __enter__(self) -> Journal:
        self.lock.__enter__()
        return self

    def __exit__(self, failure: Any, *others: Any) -> None:
        if failure is None:
            shutil.rmtree(self.folder, ignore_errors=True)
        else:
            self._save()
        self.lock.__exit__(None, None, None)

    def continued(self, groups_from: Callable[[int], Iterator[Group]]) -> Iterator[Group]:
        from lexframe_remote.support.cache import recall

        stored = sorted(self.folder.glob("*.result"))
        if self.resumes and any(not path.name.startswith(self.prefix) for path in stored):
            raise InputError(
                "The stopped run had other settings, prompts or weights. Give the same, or leave "
                "--resume out to start anew."
            )
        if not self.resumes:
            shutil.rmtree(self.folder, ignore_errors=True)
        while self.resumes and (groups := recall(self._path(), lfr.load)):
            self.count += len(groups)
            yield from groups
        if self.resumes:
            self.reporter.say(f"Resuming: {self.count:,} prompts are done.")
        saved = -SECONDS_BETWEEN_SAVES
        for group in groups_from(self.count):
            self.unsaved.append(group)
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                self._save()
                saved = time.monotonic()
            yield group

    def _path(self) -> Path:
        return self.folder / f"{self.prefix}-{self.count}.result"

    def _save(self) -> None:
        from lexframe_remote.results import save_result
        from lexframe_remote.support.cache import if_writable

        with uninterrupted():
            if self.unsaved:
                with if_writable():
                    self.folder.mkdir(parents=True, exist_ok=True)
                    save_result(self.unsaved, self._path())
            self.count, self.unsaved = self.count + len(self.unsaved), []


def each_alone(
    operation: str, source: InputOptions, prompts: list[Any], /, **options: Any
) -> Callable[[lfr.LexFrame, int], Iterator[Group]]:
    """For an operation with one result a prompt."""

    def groups_from(frame: lfr.LexFrame, start: int) -> Iterator[Group]:
        if source.input is None:
            return iter([([getattr(frame, operation)(prompts[0], **options)], {})])
        results = frame.stream(
            operation, prompts, start=start, skip_bad=source.skip_bad_rows, **options
        )
        return (([result], {}) for result in results)

    return groups_from
