"""A run over one prompt or a file of them, which can be resumed, shared out and summarised."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias

from typer import Option

import lexframe_remote as lfr
from lexframe_remote.errors import InputError, LexFrameError
from lexframe_remote.support.launcher import launched

from .input_options import InputOptions
from .journal import Journal
from .options import ChatOptions, ModelOptions
from .output import Group, Output
from .summary_options import SummaryOptions

if TYPE_CHECKING:
    from lexframe_remote.edits.base import Edit
    from lexframe_remote.results.base import Result

    from .team import Team

WHOLE = (0, 1)


class Portion(NamedTuple):
    """The groups of results of one shard, from its number ``start`` on."""

    start: int
    shard: tuple[int, int]


GroupsFrom: TypeAlias = Callable[["lfr.LexFrame", Portion], Iterator[Group]]


@dataclass
class ExperimentOptions(SummaryOptions):
    resume: Annotated[bool, Option("--resume", help="Go on from where this run was stopped.")] = (
        False
    )
    shard: Annotated[
        str | None, Option(help="Do one part, such as 2/8, counted from 0. See `lexframe merge`.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.part = WHOLE if self.shard is None else _parse_shard(self.shard)
        if self.summary and self.part != WHOLE:
            raise InputError(
                "A shard's summary would not be the data set's. Save the shards, and give the "
                "summary's options to `lexframe merge`."
            )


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
        self, prompts: list[Any], groups_from: GroupsFrom, top_k: int = 1, groups_each: int = 1
    ) -> None:
        options = self.options
        if self.source.input is None and (options.summary or options.resume or options.shard):
            raise InputError(
                "--summary, --resume and --shard are for many prompts. Give --input FILE."
            )
        options.require_fit(self.output, prompts)
        is_single = len(prompts) == 1 and not (groups_each > 1 and self.source.input)
        team = None if is_single or options.shard else self._team(prompts)
        if team is not None and team.process.rank > 0:  # the first speaks for all
            self.where = replace(self.where, quiet=True)
        frame = self._open()
        self.source.warn_of_numbers(prompts, frame)
        checked = groups_from(frame, Portion(0, WHOLE))  # every row, before the weights are loaded
        if is_single and not options.shard:
            options.write(self.output, checked, groups_each > 1, top_k)
        elif team is not None:
            self._run_in_team(team, frame, prompts, groups_from, top_k)
        else:
            self._run_alone(frame, prompts, groups_from, top_k)
        self.chatting.tell_of_template(frame, prompts, self.where.quiet)

    def _open(self) -> lfr.LexFrame:
        return self.where.open()

    def _run_alone(
        self, frame: lfr.LexFrame, prompts: list[Any], groups_from: GroupsFrom, top_k: int
    ) -> None:
        """A shard's file is written only once it is whole. Until then the journal has its part."""
        from lexframe_remote.support.records import save_result

        options, output, made_with = self.options, self.output, self._made_with(frame, prompts)
        with self._journal(made_with, options.part, options.resume) as journal:
            groups = journal.continued(lambda at: groups_from(frame, Portion(at, options.part)))
            if options.shard and output.save:
                shard = lfr.Shard(*options.part, made_with, top_k, list(groups))
                save_result(shard, output.save)
                output, groups = replace(output, save=None), iter(shard.groups)
            options.write(output, groups, True, top_k)

    def _run_in_team(
        self,
        team: Team,
        frame: lfr.LexFrame,
        prompts: list[Any],
        groups_from: GroupsFrom,
        top_k: int,
    ) -> None:
        """Each share stays in its journal, from which the last process to finish writes all."""
        from .texts import read_texts, write_texts

        options, output = self.options, self.output
        process, made_with = team.process, self._made_with(frame, prompts)
        own, resumes = (process.rank, process.total), options.resume or process.is_restarted
        form = [made_with, output.as_json, options.summary]
        places = [team.place_of_texts(rank, form) for rank in range(process.total)]
        with self._journal(made_with, own, resumes, stays=True) as journal:
            groups = journal.continued(lambda at: groups_from(frame, Portion(at, own)))
            texts = (output.texts_of(group, top_k, options.summary) for group in groups)
            done = write_texts(places[process.rank], texts)
        with team.finishing(done) as counts:
            if counts is None:
                return
            journals = [
                self._journal(made_with, (rank, len(counts))) for rank in range(len(counts))
            ]
            for rank, count in enumerate(counts):
                _require_share(journals[rank].stored(), count, rank)
                _require_share(read_texts(places[rank]), count, rank)
            every = chain.from_iterable(journal.stored() for journal in journals)
            options.write(output, every, True, top_k, chain.from_iterable(map(read_texts, places)))
            for journal in journals:
                journal.discard()

    def _team(self, prompts: list[Any]) -> Team | None:
        if (process := launched()) is None:
            return None
        from lexframe_remote.support.progress import Reporter

        from .team import Team

        command = [self._name(), self.where.model, self._asked(prompts)]
        team = Team(process, command, Reporter(not self.where.quiet))
        return team if team.gathers() else None

    def _journal(
        self,
        made_with: dict[str, str],
        shard: tuple[int, int],
        resumes: bool = False,
        stays: bool = False,
    ) -> Journal:
        name = self._name() + ([] if shard == WHOLE else [repr(shard)])
        return Journal(name, [made_with, shard], resumes, self.where.quiet, stays)

    def _name(self) -> list[str]:
        """A run is known by its operation and the files that it writes, or else reads."""
        paths = [*self.output.files(), *filter(None, [self.options.summary_csv])]
        known = paths or [self.source.input or Path()]
        return [self.operation, *sorted(str(path.expanduser().resolve()) for path in known)]

    def _asked(self, prompts: list[Any]) -> dict[str, str]:
        """Digests of what the command line asks for. The device and its memory do not count."""
        from lexframe_remote.support.records import spelt_out
        from lexframe_remote.support.storage import digest

        where = self.where
        of_model = (where.remote, where.rank, where.upload_budget, where.route, where.structure)
        options = (self.settings, self.chatting, replace(self.source, input=Path()), of_model)
        rows = [replace(p, origin=None) if isinstance(p, lfr.Prompt) else p for p in prompts]
        asked = {"command": self.operation, "options": options, "prompts": rows}
        return {name: digest(spelt_out(value)) for name, value in asked.items()}

    def _made_with(self, frame: lfr.LexFrame, prompts: list[Any]) -> dict[str, str]:
        """All that decides the results."""
        of_frame = made_by(frame, self.where.dtype, self.where.calibration)
        return self._asked(prompts) | of_frame | {"release": lfr.__version__}


def made_by(frame: lfr.LexFrame, dtype: str | None, calibration: Path | None) -> dict[str, str]:
    """What a frame, which was opened with these two options, decides of its results."""
    lenses = [frame.lens(kind).fingerprint for kind in sorted(frame._supplier.lenses)]
    return {
        "model": frame.fingerprint,
        "dtype": str(getattr(frame._backend, "dtype", dtype)),
        "calibration": frame.calibration.fingerprint if calibration else "",
        "lenses": " ".join(lenses),
    }


def _require_share(stored: Iterator[object], count: int, rank: int) -> None:
    if (found := sum(1 for _ in stored)) != count:
        raise LexFrameError(
            f"The cache holds {found:,} of the {count:,} results of process {rank}: it ran "
            "with other weights, options, dtype or release, or the cache is full. Mend that, and "
            "run again with --resume."
        )


def _parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or int(found[1]) >= int(found[2]):
        raise InputError(
            f"Cannot read {text!r} as a shard. Write its number and their count. Shards count "
            "from 0, so eight are 0/8 to 7/8."
        )
    return int(found[1]), int(found[2])


def each_alone(
    operation: str, source: InputOptions, prompts: list[Any], /, **options: Any
) -> GroupsFrom:
    """For an operation with one result a prompt."""

    def groups_from(frame: lfr.LexFrame, portion: Portion) -> Iterator[Group]:
        if source.input is None:
            return iter([Group([getattr(frame, operation)(prompts[0], **options)])])
        results = frame.stream(
            operation, prompts, skip_bad=source.skip_bad_rows, **portion._asdict(), **options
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
) -> GroupsFrom:
    """Each prompt without the edits and with them. A bad row is skipped for both."""

    def paired(plain: Group, edited: Group) -> Group:
        (before,), (after,) = plain.results, edited.results
        return with_its_before(before, after) if shows_before else Group([after], before=before)

    def groups_from(frame: lfr.LexFrame, portion: Portion) -> Iterator[Group]:
        usable = prompts
        if source.skip_bad_rows:
            from lexframe_remote.operations.streams import Prompts

            edited = frame._operation(operation, {**options, "edits": edits})
            usable = Prompts(edited, prompts, skips=True).usable()
        after = each_alone(operation, source, usable, edits=edits, **options)(frame, portion)
        return map(paired, each_alone(operation, source, usable, **options)(frame, portion), after)

    return groups_from
