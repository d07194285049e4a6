"""The options of a summary, and how results are written with one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from typer import Option

from lexframe_remote.datasets.fields import cell_of
from lexframe_remote.errors import InputError

from .output import Group, Output

if TYPE_CHECKING:
    from .texts import Texts


@dataclass
class SummaryOptions:
    HEADING: ClassVar = "Summaries of a file"

    summary: Annotated[
        bool, Option("--summary", help="Means and 95% intervals over the prompts.")
    ] = False
    group_by: Annotated[str | None, Option(help="Also summarise each value of this column.")] = None
    only_correct: Annotated[
        bool, Option("--only-correct", help="Only those that the unedited model gets right.")
    ] = False
    summary_csv: Annotated[Path | None, Option(help="Write the summary as a tidy table.")] = None

    def __post_init__(self) -> None:
        self.summary = bool(self.summary or self.group_by or self.only_correct or self.summary_csv)

    def require_fit(self, output: Output, prompts: list[Any]) -> None:
        """Refuse a summary that these prompts or this output cannot have, before any work."""
        for number, prompt in enumerate(prompts if self.group_by is not None else (), start=1):
            origin = getattr(prompt, "origin", f"prompt {number}")
            cell_of(prompt.columns, str(self.group_by), f"--group-by: {origin}")
        if self.summary and getattr(output, "plot_kind", None):
            raise InputError("A summary has one picture. Leave --plot-kind out.")

    def write(
        self,
        output: Output,
        groups: Iterable[Group],
        several: bool,
        top_k: int,
        ready: Iterable[Texts] = (),
    ) -> None:
        from lexframe_remote.results.summarising import Summariser

        summariser = Summariser(self.group_by, self.only_correct) if self.summary else None
        output.stream(groups, several, top_k, summariser, ready)
        if summariser:
            output.show_summary(summariser.summary(), self.summary_csv)
